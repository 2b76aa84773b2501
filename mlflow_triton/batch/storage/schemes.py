"""The kinds of storage, by the scheme of their addresses.

A new kind is a class that follows `Storage`, a row in SCHEMES, and a case of the fixture in
tests/contracts/test_storage_contract.py.
"""

from __future__ import annotations

from collections.abc import Callable

from ...errors import InvalidInput
from ...settings import Settings
from .folder import FolderStorage
from .protocol import Storage


def _s3(address: str, settings: Settings, is_input: bool) -> Storage:
    from .s3 import S3Storage  # boto3 is slow to import

    return S3Storage(address, settings, is_input)


SCHEMES: dict[str, Callable[[str, Settings, bool], Storage]] = {"s3": _s3}


def open_storage(address: str, settings: Settings, is_input: bool) -> Storage:
    """An address without a scheme is a path. That of an input may name a single file."""
    if "://" not in address:
        return FolderStorage(address)
    scheme = address.partition("://")[0]
    if scheme not in SCHEMES:
        forms = " or ".join(f"{name}://..." for name in SCHEMES)
        raise InvalidInput(f"Inputs and outputs are paths or {forms}, not {scheme}://.")
    return SCHEMES[scheme](address, settings, is_input)
