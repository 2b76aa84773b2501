"""What every reader gives: pieces of a file, which can be parsed side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from ..inference.spec import ModelSpec
from ..runtime import BadInput


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read the files of one job."""

    model: ModelSpec
    max_bytes: int = 6 << 20
    keep: Sequence[str] = ()
    header: bool | None = None
    date_format: str | None = None
    scaling: str = "none"


@dataclasses.dataclass
class Rows:
    count: int
    """Of all records, the bad ones too."""
    data: Any
    """The model's input for the good ones."""
    locate: Callable[[int], tuple[str, str]]
    """A record's place ("line 7") and its text."""
    bad: dict[int, str] = dataclasses.field(default_factory=dict)
    kept: pa.Table | None = None
    dialect: Any = None
    """How a delimited file was written, so that its output can follow."""


Piece = Callable[[], Rows]


def too_large(place: str, max_bytes: int) -> BadInput:
    return BadInput(f"The record at {place} is larger than {max_bytes / 2**20:g} MB. Raise --max-payload-mb.")
