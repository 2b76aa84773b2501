"""A prefix in an S3 bucket, with boto3's errors as ours."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import boto3
from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from .. import progress
from ..errors import Denied, InvalidInput, InvalidState, Unavailable
from ..record import Files
from ..runtime.addresses import S3_ADDRESS, s3_endpoint
from ..settings import Settings
from .protocol import MAX_READ_BYTES, copy_progress

_TRANSFERS = TransferConfig(max_concurrency=8, preferred_transfer_client="classic")
_COPIES = TransferConfig(
    256 << 20, max_concurrency=8, multipart_chunksize=256 << 20, preferred_transfer_client="classic"
)


def _add_md5(request: Any, **_: Any) -> None:
    """From 1.36, boto3 sends a CRC32 instead, which older MinIO and other S3 servers do not accept here."""
    if "Content-MD5" not in request.headers:
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()


class Bucket:
    def __init__(self, address: str, settings: Settings) -> None:
        found = S3_ADDRESS.fullmatch(address)
        if not found:
            raise InvalidInput(
                "An S3 address is s3://bucket/prefix or s3://[http(s)://]host:port/bucket/prefix. "
                "Credentials go in the usual AWS places."
            )
        self.address = address.rstrip("/")
        self.name = found["bucket"]
        self.root = "".join(f"{part}/" for part in (found["prefix"] or "").split("/") if part)
        config = Config(max_pool_connections=20, connect_timeout=10, retries={"mode": "standard"})
        with self.errors():
            session = boto3.session.Session(**settings.aws_session())
            self.client = session.client("s3", endpoint_url=s3_endpoint(found), config=config)
        self.client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except NoCredentialsError as error:
            message = f"There are no AWS credentials for {self.address}. Set them as for the aws command."
            raise Denied(message) from error
        except BotoCoreError as error:
            raise Unavailable(
                f"Cannot reach {self.address}: {error}. Check that address and the AWS settings."
            ) from error
        except ClientError as error:
            status = error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
            message = f"{self.address}: {error}. Check that address and the AWS settings."
            if status in (401, 403):
                raise Denied(message) from error
            if status >= 500:
                raise Unavailable(message) from error
            raise InvalidState(message) from error

    def read(self, key: str) -> bytes | None:
        return self.read_with_etag(key)[0]

    def read_with_etag(self, key: str) -> tuple[bytes | None, str]:
        with self.errors():
            try:
                found = self.client.get_object(Bucket=self.name, Key=key)
            except self.client.exceptions.NoSuchKey:
                return None, ""
            return found["Body"].read(MAX_READ_BYTES), found.get("ETag", "")

    def upload(self, what: str, objects: Files) -> None:
        with (
            self.errors(),
            copy_progress(f"Uploading {what}", objects) as advance,
            create_transfer_manager(self.client, _TRANSFERS) as manager,
        ):
            uploads = []
            for key, source in objects.items():
                body = io.BytesIO(source) if isinstance(source, bytes) else str(source)
                uploads.append(manager.upload(body, self.name, key, subscribers=[ProgressCallbackInvoker(advance)]))
            for upload in uploads:
                upload.result()

    def copy(self, what: str, sources: dict[str, str], total_bytes: int) -> None:
        """Within the bucket. `sources` has the key from which to copy each key."""
        with (
            self.errors(),
            progress.step(f"Copying {what}, {total_bytes / 1e6:,.0f} MB, within the bucket"),
            create_transfer_manager(self.client, _COPIES) as manager,
        ):
            for copy in [
                manager.copy({"Bucket": self.name, "Key": old}, self.name, new) for new, old in sources.items()
            ]:
                copy.result()

    def holds(self, prefix: str) -> bool:
        with self.errors():
            return bool(self.client.list_objects_v2(Bucket=self.name, Prefix=prefix, MaxKeys=1).get("Contents"))

    def abort_uploads(self, prefix: str, is_stale: Callable[[str], bool] = lambda key: True) -> None:
        """Drop the parts of interrupted uploads."""
        with self.errors(), contextlib.suppress(ClientError):  # the right to list uploads is optional
            for upload in self.client.list_multipart_uploads(Bucket=self.name, Prefix=prefix).get("Uploads", ()):
                if upload["Key"].startswith(prefix) and is_stale(upload["Key"]):
                    self.client.abort_multipart_upload(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])

    def download(self, keys: Iterable[str], folder: Path) -> list[Path]:
        """Into numbered files, so that no key can name a path of ours."""
        targets = {key: folder / str(number) for number, key in enumerate(keys)}
        with self.errors(), create_transfer_manager(self.client, _TRANSFERS) as manager:
            for download in [manager.download(self.name, key, str(path)) for key, path in targets.items()]:
                download.result()
        return list(targets.values())

    def page(self, after: str) -> tuple[list[dict[str, Any]], bool]:
        """Some of the objects under the root whose keys follow `after`, and whether there are more."""
        with self.errors():
            found = self.client.list_objects_v2(Bucket=self.name, Prefix=self.root, StartAfter=after)
        return found.get("Contents", []), found["IsTruncated"]

    def listing(self, prefix: str, part: str = "Contents", **options: str) -> list[dict[str, Any]]:
        with self.errors():
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix, **options)
            return [item for page in pages for item in page.get(part, ())]
