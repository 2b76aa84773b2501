"""What a model repository offers. Paths are relative to one model's folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

from .. import progress
from ..errors import Unavailable
from ..record import ARCHIVE, JOURNAL, RECORD, Files
from ..settings import Settings

MAX_READ_BYTES = 64 << 20
_REPORT_FROM_BYTES = 16 << 20


class Busy(Exception):
    """Another process holds the lock."""


class LockLost(Unavailable):
    """Someone else may be changing the deployment now, so not even tidying up is safe."""


class Bookkeeping(NamedTuple):
    record: bytes | None
    has_journal: bool


class Repository(Protocol):
    shares_disk: bool
    """Whether the server reads the files in place, and does not download them."""

    def __init__(self, address: str, settings: Settings) -> None: ...

    @classmethod
    def prepare(cls, address: str, settings: Settings) -> str:
        """Create what Triton needs in order to start on the repository. Returns the address to give to Triton."""

    def close(self) -> None:
        """Release the connections. A later call opens new ones."""

    def location(self, name: str = "") -> str:
        """The address of a model's folder, or without a name that of the repository."""

    def names(self) -> list[str]:
        """Every folder at the root, ours or not, in sorted order."""

    def survey(self) -> dict[str, Bookkeeping]:
        """For each of those names, in that order. It is quicker than reading each."""

    def lock(self, name: str, wait_s: float) -> AbstractContextManager[None]:
        """Hold a name against other threads and processes, or raise Busy. A dead holder's lock frees itself."""

    def check_lock(self, name: str) -> None:
        """Raise LockLost if we held the name's lock, and hold it no longer."""

    def files(self, name: str) -> dict[str, int]:
        """The size of each file that Triton may use, which leaves out the record, journal and archive."""

    def stamps(self, name: str) -> dict[str, str]:
        """For each of those, a text that changes when the file is written."""

    def read(self, name: str, path: str) -> bytes | None:
        """None if the path is missing or is a folder."""

    def put(self, name: str, files: Files) -> None:
        """Write durably. Each file appears whole or not at all. A path that ends in "/" is an empty folder."""

    def remove(self, name: str, paths: Iterable[str]) -> None: ...

    def read_failures(self, name: str) -> bytes | None:
        """What `put_failures` was last given."""

    def put_failures(self, name: str, content: bytes | None) -> None:
        """Replace the list of failed attempts, under the lock. It lies outside the model's folder. None removes it."""

    def begin_delete(self, name: str) -> None:
        """Replace the record with a journal, which commits the delete. This must work on a full disk."""

    def destroy(self, name: str) -> None:
        """Remove the model's folder and archive, the journal last."""

    def add_side(self, side: str, files: Files) -> None:
        """Make the folder of a rollout's side. It appears whole, or else with the files in their order."""

    def remove_side(self, side: str, last: Files) -> None:
        """Remove that folder. It goes in one step, or else it holds no config and `last` until the end."""

    def archive(self, name: str, release: str, files: Files) -> Files:
        """Keep a release or its weights for rollback. Returns the cheapest sources from which to `put` it."""

    def archived(self, name: str, release: str) -> AbstractContextManager[Files]:
        """A kept release, as sources for `put`. Raises NotFound if it is gone."""

    def is_archived(self, name: str, release: str) -> bool: ...

    def archive_present(self, name: str, release: str, paths: Iterable[str]) -> None:
        """Like `archive`, for files of the model's folder. Large ones do not pass through this machine."""

    def present(self, name: str, paths: Iterable[str] | None = None) -> AbstractContextManager[Files]:
        """What `files` lists, or these of it, as sources for `archive`."""

    def prune(self, name: str, keep: Iterable[str]) -> None:
        """Drop every other release from the archive, and what interrupted writes left."""


def is_bookkeeping(path: str) -> bool:
    return path in (RECORD, JOURNAL) or path.startswith(f"{ARCHIVE}/")


def size_of(path: str, source: Path | bytes) -> int:
    if path.endswith("/"):
        return 0
    return len(source) if isinstance(source, bytes) else source.stat().st_size


@contextmanager
def copy_progress(what: str, files: Files) -> Iterator[Callable[[int], None]]:
    """Report a large copy. Yields the function to call, from any thread, with each number of bytes copied."""
    total = sum(size_of(path, source) for path, source in files.items())
    copied: list[int] = []

    def detail() -> str:
        return f"copied {sum(copied) / 1e6:,.0f} of {total / 1e6:,.0f} MB"

    with progress.step(what, detail) if total >= _REPORT_FROM_BYTES else nullcontext():
        yield copied.append
