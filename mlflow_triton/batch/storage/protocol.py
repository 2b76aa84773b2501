"""What a transform needs of a storage. pyarrow.fs gives neither a lock, nor the ETag or ctime of a `stamp`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, Protocol

STATE_FOLDER = ".mlflow-triton"
LOCK = f"{STATE_FOLDER}/.lock"


@dataclass(frozen=True)
class File:
    path: str
    """Relative to its storage."""
    size: int
    stamp: str
    """It changes when the file does. A transform's state holds it."""


class Storage(Protocol):
    def address(self, path: str = "") -> str: ...
    def files(self) -> list[File]: ...
    def size(self, path: str) -> int | None: ...
    def remove(self, path: str) -> None: ...
    def close(self) -> None: ...
    def reading(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A file on disk, so that readers can seek in it and open it again by its name."""

    def writing(self, path: str) -> AbstractContextManager[BinaryIO]:
        """The file appears when the block ends without an error."""

    def lock(self) -> AbstractContextManager[None]:
        """Keep other transforms out, or raise Busy. A dead holder's lock frees itself."""
