"""What every reader gives: pieces of a file, which can be parsed side by side."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from ..inference.spec import ModelSpec
from ..runtime import DataError
from . import dates

log = logging.getLogger(__name__)

MAX_RATIO = 100
SMALL_TEXT_BYTES = 16 << 20
SMALL_ARRAY_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read the files of one job."""

    model: ModelSpec
    max_bytes: int = 6 << 20
    keep: Sequence[str] = ()
    header: bool | None = None
    date_format: str | None = None
    scaling: str = "none"
    encoding: str | None = None
    max_records: int = 200_000
    """In a piece. Tiny records take far more memory than their bytes."""
    warn: Callable[[str], object] = log.warning
    model_takes: Callable[[Any], bool] = lambda data: True
    """Tries an input on the model itself. A signature does not say whether a row may have no values."""
    date_order: dates.Order | None = None
    packed_bytes: int | None = None
    """The size on disk of a gzipped file."""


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
    empty_lines: int = 0
    """Lines without values that were skipped, and are not in `count`."""
    unpacked_bytes: int = 0
    """For formats whose records can be far larger than what the file stores."""


Chunk = Callable[[], Rows]


def skipped_empty_lines(count: int) -> str:
    return f"Skipped {count:,} {'line' if count == 1 else 'lines'} without values. No result stands for such a line."


def check_unpacked(size: int, packed: int, always_allowed: int) -> None:
    """For a packed file that has to be in memory all at once."""
    if size > max(always_allowed, MAX_RATIO * packed):
        raise DataError(
            f"It has to be read whole, and it unpacks to over {MAX_RATIO} times its size. Save it unpacked, or "
            "give its records to `mlflow-triton transform` as CSV, JSON Lines, a JSON list or Parquet."
        )


def too_large(place: str, max_bytes: int) -> DataError:
    return DataError(f"The record at {place} is larger than {max_bytes / 2**20:g} MB. Raise --max-payload-mb.")
