"""A model repository in an S3 bucket.

Triton downloads a model's whole prefix at each load and takes every folder at the root for a model.
So each kept release is one tar file at the root, beside the locks.
"""

from __future__ import annotations

import contextlib
import io
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import boto3
from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from ..errors import Denied, InvalidInput, InvalidState, NotFound, Unavailable
from ..record import JOURNAL, Files
from ..sources import scratch_folder
from . import s3_lease
from .protocol import MAX_READ_BYTES, is_bookkeeping, progress, size_of

_ADDRESS = re.compile(
    r"s3://(?:(?P<scheme>https?://)?(?P<host>[^/:@]+:[0-9]+)/)?(?P<bucket>[\w.-]+)(?:/(?P<prefix>.*))?"
)
_TRANSFERS = TransferConfig(max_concurrency=8, preferred_transfer_client="classic")
_DELETES_PER_CALL = 1000


class S3Repository:
    shares_disk = False

    def __init__(self, address: str) -> None:
        found = _ADDRESS.fullmatch(address)
        if not found:
            raise InvalidInput(
                "An S3 repository is s3://bucket/prefix or s3://[http(s)://]host:port/bucket/prefix. "
                "Credentials go in the usual AWS places."
            )
        self._address, self._bucket = address.rstrip("/"), found["bucket"]
        self._root = "".join(f"{part}/" for part in (found["prefix"] or "").split("/") if part)
        endpoint = found["host"] and f"{found['scheme'] or 'http://'}{found['host']}"
        config = Config(max_pool_connections=20, connect_timeout=10, retries={"mode": "standard"})
        with self._errors():
            self._s3 = boto3.session.Session().client("s3", endpoint_url=endpoint, config=config)
        self._leases: dict[str, s3_lease.Lease] = {}

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except NoCredentialsError as error:
            raise Denied(
                f"There are no AWS credentials for {self._address}. Set them up as for the aws command."
            ) from error
        except BotoCoreError as error:
            raise Unavailable(f"Cannot reach {self._address}: {error}") from error
        except ClientError as error:
            status = error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
            kind = Denied if status in (401, 403) else Unavailable if status >= 500 else InvalidState
            raise kind(f"{self._address}: {error}. Check TRITON_MODEL_REPO and the AWS settings.") from error

    def location(self, name: str = "") -> str:
        return f"{self._address}/{name}".rstrip("/")

    def _key(self, name: str, path: str = "") -> str:
        return f"{self._root}{name}/{path}"

    def _aside(self, name: str, suffix: str = "") -> str:
        return f"{self._root}.mlflow-triton.{name}.{suffix}"

    def _list(self, prefix: str, part: str = "Contents", **options: str) -> list[dict[str, Any]]:
        with self._errors():
            pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, **options)
            return [item for page in pages for item in page.get(part, ())]

    def names(self) -> list[str]:
        folders = self._list(self._root, "CommonPrefixes", Delimiter="/")
        return sorted(filter(None, (folder["Prefix"][len(self._root) : -1] for folder in folders)))

    def keep_root(self) -> None:
        """Triton does not start on a prefix that holds nothing."""
        if self._root and not self.names():
            with self._errors():
                self._s3.put_object(Bucket=self._bucket, Key=self._root, Body=b"")

    @contextlib.contextmanager
    def lock(self, name: str, wait_s: float) -> Iterator[None]:
        with self._errors(), s3_lease.hold(self._s3, self._bucket, self._aside(name, "lock"), wait_s) as lease:
            self._leases[name] = lease
            try:
                yield
            finally:
                del self._leases[name]

    def _check_lease(self, name: str) -> None:
        if name in self._leases and not self._leases[name].held():
            raise Unavailable(f"The lock on {name!r} ran out, so this change stops here. Run the command again.")

    def files(self, name: str) -> dict[str, int]:
        sizes = {item["Key"][len(self._key(name)) :]: item["Size"] for item in self._list(self._key(name))}
        return {path: size for path, size in sizes.items() if path and not is_bookkeeping(path)}

    def read(self, name: str, path: str) -> bytes | None:
        with self._errors():
            try:
                return self._s3.get_object(Bucket=self._bucket, Key=self._key(name, path))["Body"].read(MAX_READ_BYTES)
            except self._s3.exceptions.NoSuchKey:
                return None

    def put(self, name: str, files: Files) -> None:
        self._upload(name, {self._key(name, path): b"" if path.endswith("/") else file for path, file in files.items()})

    def _upload(self, name: str, objects: Files) -> None:
        self._check_lease(name)
        with (
            self._errors(),
            progress(f"Uploading {name}", objects) as bar,
            create_transfer_manager(self._s3, _TRANSFERS) as manager,
        ):
            uploads = [
                manager.upload(
                    io.BytesIO(source) if isinstance(source, bytes) else str(source),
                    self._bucket,
                    key,
                    subscribers=[ProgressCallbackInvoker(bar.update)],
                )
                for key, source in objects.items()
            ]
            for upload in uploads:
                upload.result()

    def _download(self, keys: Iterable[str], folder: Path) -> list[Path]:
        """Into numbered files, so that no key can name a path of ours."""
        targets = {key: folder / str(number) for number, key in enumerate(keys)}
        with self._errors(), create_transfer_manager(self._s3, _TRANSFERS) as manager:
            for download in [manager.download(self._bucket, key, str(path)) for key, path in targets.items()]:
                download.result()
        return list(targets.values())

    def _delete(self, name: str, keys: list[str]) -> None:
        for start in range(0, len(keys), _DELETES_PER_CALL):
            self._check_lease(name)
            batch = {"Objects": [{"Key": key} for key in keys[start : start + _DELETES_PER_CALL]], "Quiet": True}
            with self._errors():
                refused = self._s3.delete_objects(Bucket=self._bucket, Delete=batch).get("Errors")
            if refused:
                raise Denied(f"{self._address} did not delete {refused[0]['Key']}: {refused[0].get('Message')}")

    def remove(self, name: str, paths: Iterable[str]) -> None:
        self._delete(name, [self._key(name, path) for path in paths])

    def destroy(self, name: str) -> None:
        self.prune(name, [])
        keys = [item["Key"] for item in self._list(self._key(name))]
        self._delete(name, [key for key in keys if key != self._key(name, JOURNAL)])
        self.remove(name, [JOURNAL])
        self.keep_root()

    def archive(self, name: str, release: str, files: Files) -> Files:
        with scratch_folder() as folder:
            with tarfile.open(folder / "release.tar", "w") as tar:
                for path, source in files.items():
                    entry = tarfile.TarInfo(path.rstrip("/"))
                    entry.size, entry.type = (
                        size_of(path, source),
                        tarfile.DIRTYPE if path.endswith("/") else tarfile.REGTYPE,
                    )
                    if entry.isdir():
                        tar.addfile(entry)
                        continue
                    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as reader:
                        tar.addfile(entry, reader)
            self._upload(name, {self._aside(name, f"{release}.tar"): folder / "release.tar"})
        return files

    @contextlib.contextmanager
    def archived(self, name: str, release: str) -> Iterator[Files]:
        key = self._aside(name, f"{release}.tar")
        if not self._list(key):
            raise NotFound(f"The files of release {release} are gone from {self._address}. Deploy its model again.")
        with scratch_folder() as folder:
            (packed,) = self._download([key], folder)
            files: Files = {}
            with tarfile.open(packed, "r:") as tar:
                for number, entry in enumerate(tar):
                    if entry.isdir():
                        files[f"{entry.name}/"] = b""
                    elif entry.isfile():
                        files[entry.name], entry.name = folder / f"file{number}", f"file{number}"
                        tar.makefile(entry, str(folder / entry.name))
            packed.unlink()
            yield files

    @contextlib.contextmanager
    def present(self, name: str) -> Iterator[Files]:
        paths = list(self.files(name))
        with scratch_folder() as folder:
            yield dict(zip(paths, self._download((self._key(name, path) for path in paths), folder)))

    def prune(self, name: str, keep: Iterable[str]) -> None:
        aside, kept = self._aside(name), {f"{release}.tar" for release in keep}

        def is_stale(key: str) -> bool:  # the prefix alone would also match the name NAME.more
            return bool(re.fullmatch(r"r[0-9]+-\w+\.tar", key[len(aside) :])) and key[len(aside) :] not in kept

        self._delete(name, [item["Key"] for item in self._list(aside) if is_stale(item["Key"])])
        with contextlib.suppress(ClientError):  # the right to list uploads is optional
            for prefix in (aside, self._key(name)):
                for upload in self._s3.list_multipart_uploads(Bucket=self._bucket, Prefix=prefix).get("Uploads", ()):
                    if upload["Key"].startswith(prefix) and (prefix != aside or is_stale(upload["Key"])):
                        self._s3.abort_multipart_upload(
                            Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                        )
