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

from botocore.exceptions import ClientError

from ..errors import Denied, NotFound
from ..record import FAILURES, JOURNAL, OUR_FILES, RECORD, Files, Journal
from ..settings import Settings
from ..sources import scratch_folder
from . import s3_lease
from .protocol import MAX_READ_BYTES, LockLost, is_bookkeeping, size_of
from .s3_bucket import Bucket

_DELETES_PER_CALL = 1000


class S3Repository:
    shares_disk = False

    def __init__(self, address: str, settings: Settings) -> None:
        self._place = Bucket(address, settings)
        self._s3, self._errors, self._list = self._place.client, self._place.errors, self._place.listing
        self._address, self._bucket, self._root = self._place.address, self._place.name, self._place.root
        self._leases: dict[str, s3_lease.Lease] = {}

    @classmethod
    def prepare(cls, address: str, settings: Settings) -> str:
        cls(address, settings).keep_root()
        return address

    def location(self, name: str = "") -> str:
        return f"{self._address}/{name}".rstrip("/")

    def _key(self, name: str, path: str = "") -> str:
        return f"{self._root}{name}/{path}"

    def _aside(self, name: str, suffix: str = "") -> str:
        return f"{self._root}{OUR_FILES}{name}.{suffix}"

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

    def check_lock(self, name: str) -> None:
        with self._errors():
            if name in self._leases:
                self._leases[name].confirm()
        self._check_lease(name)

    def _check_lease(self, name: str) -> None:
        if name in self._leases and not self._leases[name].held():
            raise LockLost(f"The lock on {name!r} ran out, so this change stops here. Run the command again.")

    def files(self, name: str) -> dict[str, int]:
        sizes = {item["Key"][len(self._key(name)) :]: item["Size"] for item in self._list(self._key(name))}
        return {path: size for path, size in sizes.items() if path and not is_bookkeeping(path)}

    def read(self, name: str, path: str) -> bytes | None:
        return self._get(self._key(name, path))

    def read_failures(self, name: str) -> bytes | None:
        return self._get(self._aside(name, FAILURES))

    def put_failures(self, name: str, content: bytes | None) -> None:
        if content is None:
            self._delete(name, [self._aside(name, FAILURES)])
        else:
            self._upload(name, {self._aside(name, FAILURES): content})

    def _get(self, key: str) -> bytes | None:
        with self._errors():
            try:
                return self._s3.get_object(Bucket=self._bucket, Key=key)["Body"].read(MAX_READ_BYTES)
            except self._s3.exceptions.NoSuchKey:
                return None

    def put(self, name: str, files: Files) -> None:
        self._upload(name, {self._key(name, path): b"" if path.endswith("/") else file for path, file in files.items()})

    def _upload(self, name: str, objects: Files) -> None:
        self._check_lease(name)
        self._place.upload(name, objects)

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

    def begin_delete(self, name: str) -> None:
        self.put(name, {JOURNAL: Journal().dumps()})
        self.remove(name, [RECORD])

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
            (packed,) = self._place.download([key], folder)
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
            yield dict(zip(paths, self._place.download((self._key(name, path) for path in paths), folder)))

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
