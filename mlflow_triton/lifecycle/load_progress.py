"""Telling the user how far a load has come."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from .. import progress


def reporting(what: str, log_file: Path | None) -> AbstractContextManager[None]:
    """`log_file` is the server's log, if we can read it."""
    return progress.step(what)
