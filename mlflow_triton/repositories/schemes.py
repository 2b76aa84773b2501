"""The kinds of repository, by the scheme of their addresses.

A new kind is a class that follows `Repository`, a row in SCHEMES, and a fixture in
tests/contracts/test_repository_contract.py.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import InvalidInput
from ..settings import Settings
from .local import LocalRepository
from .protocol import Repository


@dataclass(frozen=True)
class RepositoryKind:
    form: str
    """How an address is written, for error messages."""
    implementation: Callable[[], type[Repository]]
    """Returns the class. It is a function so that a slow library is imported only when it is needed."""
    server_variables: tuple[str, ...] = ()
    """The environment variables from which Triton takes its credentials. A folder, which is mounted, has none."""


def _s3() -> type[Repository]:
    from .s3 import S3Repository

    return S3Repository


SCHEMES = {
    "file": RepositoryKind("a path", lambda: LocalRepository),
    "s3": RepositoryKind("s3://...", _s3, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION")),
}


def scheme_of(address: str) -> RepositoryKind:
    """The row for an address. One without a scheme is a path."""
    name = address.partition("://")[0] if "://" in address else "file"
    if name not in SCHEMES:
        forms = " or ".join(scheme.form for scheme in SCHEMES.values())
        raise InvalidInput(f"The model repository must be {forms}, not {name}://.")
    return SCHEMES[name]


def open_repository(address: str, settings: Settings) -> Repository:
    return scheme_of(address).implementation()(address, settings)


def prepare(address: str, settings: Settings) -> str:
    """Make a repository fit for Triton to start on, and return the address to give to Triton."""
    return scheme_of(address).implementation().prepare(address, settings)
