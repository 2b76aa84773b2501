"""Where a transform reads and writes: a folder or an S3 prefix."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Protocol

from ..errors import InvalidInput, InvalidState
from ..repositories.local import file_lock
from ..settings import Settings
from ..sources import scratch_folder
from ..text import one_line

STATE_FOLDER = ".mlflow-triton"
LOCK = f"{STATE_FOLDER}/.lock"


@dataclass(frozen=True)
class File:
    path: str
    """Relative to its place."""
    size: int
    stamp: str
    """Changes when the file does."""


class Storage(Protocol):
    def address(self, path: str = "") -> str: ...
    def files(self) -> list[File]: ...
    def size(self, path: str) -> int | None: ...
    def reading(self, path: str) -> contextlib.AbstractContextManager[BinaryIO]: ...
    def remove(self, path: str) -> None: ...
    def writing(self, path: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """The file appears when the block ends without an error."""

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Hold the place against other transforms, or raise Busy. A dead holder's lock frees itself."""


def _file(path: str, found: os.stat_result) -> File:
    return File(path, found.st_size, f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}")


class Folder:
    def __init__(self, root: str) -> None:
        given = Path(root).expanduser().absolute()
        self._only = given.name if given.is_file() else None
        self._root = (given.parent if self._only else given).resolve()

    def address(self, path: str = "") -> str:
        return str(self._root / path)

    def files(self) -> list[File]:
        paths = [self._root / self._only] if self._only else sorted(self._root.rglob("*"))
        return [_file(path.relative_to(self._root).as_posix(), path.stat()) for path in paths if path.is_file()]

    def size(self, path: str) -> int | None:
        return (self._root / path).stat().st_size if (self._root / path).is_file() else None

    def reading(self, path: str) -> BinaryIO:
        return (self._root / path).open("rb")

    def remove(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[BinaryIO]:
        target, stem = self._root / path, self._root / STATE_FOLDER / path.removeprefix(f"{STATE_FOLDER}/")
        for folder in (target.parent, stem.parent):
            folder.mkdir(parents=True, exist_ok=True)
        # In a folder of its own, so that what a killed run left is found without listing all outputs.
        partials = Path(f"{stem}.partial")
        shutil.rmtree(partials, ignore_errors=True)
        partials.mkdir()
        try:
            with (partials / f"{os.getpid()}-{time.monotonic_ns()}").open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, target)
        finally:
            shutil.rmtree(partials, ignore_errors=True)

    def lock(self) -> contextlib.AbstractContextManager[None]:
        if self._only:
            raise InvalidInput(f"The output {self._root / self._only} must be a folder, not a file.")
        (self._root / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        return file_lock(self._root / LOCK, 0)


class Prefix:
    """Objects pass through a temporary file: readers can then seek, and memory stays flat."""

    def __init__(self, address: str, is_input: bool) -> None:
        from ..repositories.s3_bucket import Bucket

        self._bucket = Bucket(address, Settings())
        self._is_ours: Callable[[], bool] = lambda: True  # an engine's task relies on its driver's lease
        self._address, self._root, self._only = self._bucket.address, self._bucket.root, None
        if is_input and self._root and not address.endswith("/") and self._size(self._root[:-1]) is not None:
            self._only = PurePosixPath(self._root).name
            self._address, self._root = self._address.rpartition("/")[0], self._root[: -len(self._only) - 1]

    def address(self, path: str = "") -> str:
        return f"{self._address}/{path}".rstrip("/")

    def files(self) -> list[File]:
        found = (
            (item["Key"][len(self._root) :], item) for item in self._bucket.listing(self._root + (self._only or ""))
        )
        files = [File(path, item["Size"], item["ETag"]) for path, item in found if path and path[-1] != "/"]
        for file in files:
            if file.path.startswith("/") or ".." in file.path.split("/"):
                raise InvalidInput(f"The key {self.address(file.path)} would lead out of the output folder.")
        return [file for file in files if self._only in (None, file.path)]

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
            if not self._is_ours():
                raise InvalidState(f"This run has lost its lock on {self._address}. Run it again.")
            self._bucket.upload(one_line(path), {self._root + path: folder / "file"})

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        from ..repositories.s3_lease import hold

        with self._bucket.errors(), hold(self._bucket.client, self._bucket.name, self._root + LOCK, 0) as lease:
            self._is_ours = lease.held
            yield


def open_storage(address: str, is_input: bool = False) -> Storage:
    if "://" in address and not address.startswith("s3://"):
        raise InvalidInput(f"Inputs and outputs are paths or s3://..., not {address.partition('://')[0]}://.")
    return Prefix(address, is_input) if address.startswith("s3://") else Folder(address)
