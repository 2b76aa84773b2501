"""Reading the records of a repository."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..record import OUR_FILES, RECORD, Record
from .protocol import Repository

T = TypeVar("T")

READS_AT_ONCE = 16


def record(repository: Repository, name: str) -> Record | None:
    data = repository.read(name, RECORD)
    if data is None:
        return None
    found = Record.loads(data, f"{repository.location(name)}/{RECORD}")
    # The folder may have been copied or mounted elsewhere since.
    return found.model_copy(update={"name": name, "triton_model_path": repository.location(name)})


def for_each(repository: Repository, read: Callable[[str], T]) -> dict[str, T]:
    """What `read` gives for each folder that may be a deployment."""
    names = [name for name in repository.names() if not name.startswith(OUR_FILES)]
    with ThreadPoolExecutor(1 if repository.shares_disk else READS_AT_ONCE) as pool:
        return dict(zip(names, pool.map(read, names)))


def records(repository: Repository) -> list[Record]:
    return list(filter(None, for_each(repository, lambda name: record(repository, name)).values()))
