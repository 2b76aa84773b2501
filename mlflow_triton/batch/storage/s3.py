"""An S3 prefix, or one object, as a transform's storage."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ...errors import InvalidInput, InvalidState
from ...repositories.s3_bucket import Bucket
from ...repositories.s3_lease import hold
from ...settings import Settings
from ...sources import scratch_folder
from ...text import one_line
from .protocol import LOCK, File


class S3Storage:
    """Objects pass through a temporary file: readers can then seek, and memory stays flat."""

    def __init__(self, address: str, settings: Settings, is_input: bool) -> None:
        self._bucket = Bucket(address, settings)
        self._address = self._bucket.address
        self._root = self._bucket.root
        self._single_file = ""
        self._holds_lock: Callable[[], bool] = lambda: True  # an engine's task relies on its driver's lease
        key = self._root.removesuffix("/")
        if is_input and key and not address.endswith("/") and self._size(key) is not None:
            self._address, _, self._single_file = self._address.rpartition("/")
            self._root = key.removesuffix(self._single_file)

    def close(self) -> None:
        self._bucket.client.close()

    def address(self, path: str = "") -> str:
        return f"{self._address}/{path}".rstrip("/")

    def files(self) -> list[File]:
        files = []
        for item in self._bucket.listing(self._root + self._single_file):
            path = item["Key"].removeprefix(self._root)
            if not path or path.endswith("/"):
                continue
            if path.startswith("/") or ".." in path.split("/"):
                raise InvalidInput(f"The key {self.address(path)} would lead out of the output folder.")
            if self._single_file in ("", path):
                files.append(File(path, item["Size"], item["ETag"]))
        return files

    def _size(self, key: str) -> int | None:
        with self._bucket.errors():
            first = self._bucket.client.list_objects_v2(Bucket=self._bucket.name, Prefix=key, MaxKeys=1)
        return next((item["Size"] for item in first.get("Contents", ()) if item["Key"] == key), None)

    def size(self, path: str) -> int | None:
        return self._size(self._root + path)

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[BinaryIO]:
        with scratch_folder() as folder:
            (local,) = self._bucket.download([self._root + path], folder)
            with local.open("rb") as file:
                yield file

    def remove(self, path: str) -> None:
        with self._bucket.errors():
            self._bucket.client.delete_object(Bucket=self._bucket.name, Key=self._root + path)

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[BinaryIO]:
        with scratch_folder() as folder:
            with (folder / "file").open("w+b") as file:
                yield file
            if not self._holds_lock():
                raise InvalidState(f"This run has lost its lock on {self._address}. Run it again.")
            self._bucket.upload(one_line(path), {self._root + path: folder / "file"})

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with self._bucket.errors(), hold(self._bucket.client, self._bucket.name, self._root + LOCK, 0) as lease:
            self._holds_lock = lease.held
            yield
