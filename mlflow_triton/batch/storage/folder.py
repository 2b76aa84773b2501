"""A folder, or one file, as a transform's storage."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ...errors import InvalidInput
from ...repositories.local import file_lock
from .protocol import LOCK, STATE_FOLDER, File


class FolderStorage:
    def __init__(self, root: str) -> None:
        given = Path(root).expanduser().absolute()
        self._single_file = given.name if given.is_file() else None
        self._root = (given.parent if self._single_file else given).resolve()

    def close(self) -> None:
        """It holds nothing open."""

    def address(self, path: str = "") -> str:
        return str(self._root / path)

    def files(self) -> list[File]:
        paths = [self._root / self._single_file] if self._single_file else sorted(self._root.rglob("*"))
        return [self._file(path) for path in paths if path.is_file()]

    def _file(self, path: Path) -> File:
        status = path.stat()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return File(path.relative_to(self._root).as_posix(), status.st_size, stamp)

    def size(self, path: str) -> int | None:
        return (self._root / path).stat().st_size if (self._root / path).is_file() else None

    def reading(self, path: str) -> BinaryIO:
        return (self._root / path).open("rb")

    def remove(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[BinaryIO]:
        target = self._root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        # In a folder of its own, so that what a killed run left is found without listing all outputs.
        partials = self._root / STATE_FOLDER / f"{path.removeprefix(f'{STATE_FOLDER}/')}.partial"
        shutil.rmtree(partials, ignore_errors=True)
        partials.mkdir(parents=True)
        try:
            with (partials / f"{os.getpid()}-{time.monotonic_ns()}").open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, target)
        finally:
            shutil.rmtree(partials, ignore_errors=True)

    def lock(self) -> contextlib.AbstractContextManager[None]:
        if self._single_file:
            raise InvalidInput(f"The output {self._root / self._single_file} must be a folder, not a file.")
        (self._root / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        return file_lock(self._root / LOCK, 0)
