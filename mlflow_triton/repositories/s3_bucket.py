"""A prefix in an S3 bucket, with boto3's errors as ours."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import boto3
from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from ..errors import Denied, InvalidInput, InvalidState, Unavailable
from ..record import Files
from ..settings import Settings
from .protocol import progress

_ADDRESS = re.compile(
    r"s3://(?:(?P<scheme>https?://)?(?P<host>[^/:@]+:[0-9]+)/)?(?P<bucket>[\w.-]+)(?:/(?P<prefix>.*))?"
)
_TRANSFERS = TransferConfig(max_concurrency=8, preferred_transfer_client="classic")


def _add_md5(request: Any, **_: Any) -> None:
    """From 1.36, boto3 sends a CRC32 instead, which older MinIO and other S3 servers do not accept here."""
    if "Content-MD5" not in request.headers:
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()


class Bucket:
    def __init__(self, address: str, settings: Settings) -> None:
        found = _ADDRESS.fullmatch(address)
        if not found:
            raise InvalidInput(
                "An S3 address is s3://bucket/prefix or s3://[http(s)://]host:port/bucket/prefix. "
                "Credentials go in the usual AWS places."
            )
        self.address, self.name = address.rstrip("/"), found["bucket"]
        self.root = "".join(f"{part}/" for part in (found["prefix"] or "").split("/") if part)
        endpoint = found["host"] and f"{found['scheme'] or 'http://'}{found['host']}"
        config = Config(max_pool_connections=20, connect_timeout=10, retries={"mode": "standard"})
        with self.errors():
            self.client = boto3.session.Session(**settings.aws_session()).client(
                "s3", endpoint_url=endpoint, config=config
            )
        self.client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except NoCredentialsError as error:
            raise Denied(
                f"There are no AWS credentials for {self.address}. Set them as for the aws command."
            ) from error
        except BotoCoreError as error:
            raise Unavailable(f"Cannot reach {self.address}: {error}") from error
        except ClientError as error:
            status = error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
            kind = Denied if status in (401, 403) else Unavailable if status >= 500 else InvalidState
            raise kind(f"{self.address}: {error}. Check that address and the AWS settings.") from error

    def upload(self, what: str, objects: Files) -> None:
        with (
            self.errors(),
            progress(f"Uploading {what}", objects) as bar,
            create_transfer_manager(self.client, _TRANSFERS) as manager,
        ):
            uploads = [
                manager.upload(
                    io.BytesIO(source) if isinstance(source, bytes) else str(source),
                    self.name,
                    key,
                    subscribers=[ProgressCallbackInvoker(bar.update)],
                )
                for key, source in objects.items()
            ]
            for upload in uploads:
                upload.result()

    def download(self, keys: Iterable[str], folder: Path) -> list[Path]:
        """Into numbered files, so that no key can name a path of ours."""
        targets = {key: folder / str(number) for number, key in enumerate(keys)}
        with self.errors(), create_transfer_manager(self.client, _TRANSFERS) as manager:
            for download in [manager.download(self.name, key, str(path)) for key, path in targets.items()]:
                download.result()
        return list(targets.values())

    def listing(self, prefix: str, part: str = "Contents", **options: str) -> list[dict[str, Any]]:
        with self.errors():
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix, **options)
            return [item for page in pages for item in page.get(part, ())]
