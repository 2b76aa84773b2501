"""Reading the records of a repository."""

from __future__ import annotations

from ..record import RECORD, Record
from .protocol import Repository


def record(repository: Repository, name: str) -> Record | None:
    return parsed(repository, name, repository.read(name, RECORD))


def parsed(repository: Repository, name: str, data: bytes | None) -> Record | None:
    if data is None:
        return None
    found = Record.loads(data, f"{repository.location(name)}/{RECORD}")
    # The folder may have been copied or mounted elsewhere since.
    return found.model_copy(update={"name": name, "triton_model_path": repository.location(name)})


def records(repository: Repository) -> list[Record]:
    return list(filter(None, (parsed(repository, name, each.record) for name, each in repository.survey().items())))
