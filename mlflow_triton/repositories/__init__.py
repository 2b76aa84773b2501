"""Model repositories."""

from __future__ import annotations

from ..errors import InvalidInput
from .local import LocalRepository
from .protocol import Repository


def open_repository(address: str) -> Repository:
    if "://" in address.removeprefix("file://"):
        raise InvalidInput(f"The model repository must be a path, not {address.partition('://')[0]}://.")
    return LocalRepository(address.removeprefix("file://"))
