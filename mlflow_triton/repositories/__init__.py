"""Model repositories."""

from __future__ import annotations

from ..errors import InvalidInput
from ..settings import Settings
from .local import LocalRepository
from .protocol import Repository


def open_repository(address: str, settings: Settings) -> Repository:
    if address.startswith("s3://"):
        from .s3 import S3Repository

        return S3Repository(address, settings)
    if "://" in address.removeprefix("file://"):
        raise InvalidInput(f"The model repository must be a path or s3://..., not {address.partition('://')[0]}://.")
    return LocalRepository(address.removeprefix("file://"))
