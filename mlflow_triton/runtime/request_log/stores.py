"""The folder or the S3 prefix of a request log."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import pyarrow.fs

from ..addresses import S3_ADDRESS, s3_endpoint

_CONNECT_S = 5
_REQUEST_S = 30


class Folder:
    def __init__(self, path: str) -> None:
        self._root = Path(path)

    def check(self) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        if not os.access(self._root, os.W_OK):
            raise PermissionError(f"The server may not write to {self._root}")

    def write(self, path: str, data: Any) -> None:
        """Readers never see half a file, since they skip names that start with a dot."""
        file = self._root / path
        partial = file.with_name(f".{file.stem}")
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            partial.rename(file)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


class Bucket:
    """It has the server's credentials."""

    def __init__(self, address: Any) -> None:
        self._address = address
        self._root = "/".join(filter(None, [address["bucket"], *(address["prefix"] or "").split("/")]))
        self._files: Any = None

    def check(self) -> None:
        try:
            self._files = self._connect()
            found = self._files.get_file_info(self._address["bucket"])
        except OSError as error:
            if "ACCESS_DENIED" not in str(error):  # the server may be allowed only to write
                raise
            return
        if found.type == pyarrow.fs.FileType.NotFound:
            raise FileNotFoundError(f"There is no bucket {self._address['bucket']}.")

    def write(self, path: str, data: Any) -> None:
        self._files = self._files or self._connect()
        with self._files.open_output_stream(f"{self._root}/{path}") as file:
            file.write(data)

    def _connect(self) -> Any:
        address = self._address
        endpoint = s3_endpoint(address) or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        # Unlike boto3, Arrow does not follow a bucket to its region.
        region = None if endpoint else pyarrow.fs.resolve_s3_region(address["bucket"])
        return pyarrow.fs.S3FileSystem(
            endpoint_override=endpoint, region=region, connect_timeout=_CONNECT_S, request_timeout=_REQUEST_S
        )


def open_store(address: str) -> Folder | Bucket:
    on_s3 = S3_ADDRESS.fullmatch(address)
    return Bucket(on_s3) if on_s3 else Folder(address)
