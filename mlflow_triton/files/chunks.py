"""What every reader takes and gives. A file is read in chunks, which can be parsed side by side."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from ..inference.spec import ModelSpec
from ..runtime import DataError
from . import dates

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_RATIO = 100
SMALL_TEXT_BYTES = 16 << 20
SMALL_ARRAY_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read a file for one model."""

    model: ModelSpec
    max_bytes: int = 6 << 20
    keep: Sequence[str] = ()
    header: bool | None = None
    date_format: str | None = None
    scaling: str = "none"
    encoding: str | None = None
    max_records: int = 200_000
    """The most records in a chunk. Tiny records take far more memory than their bytes."""
    warn: Callable[[str], object] = log.warning
    model_takes: Callable[[Any], bool] = lambda data: True
    """Tries an input on the model itself. A signature does not say whether a row may have no values."""
    date_order: dates.Order | None = None
    packed_bytes: int | None = None
    """The size on disk of a gzipped file."""


@dataclasses.dataclass
class Rows:
    """A parsed chunk."""

    count: int
    """The number of records, including the bad ones."""
    data: Any
    """The model's input for the good records."""
    locate: Callable[[int], tuple[str, str]]
    """Gives a record's location, such as "line 7", and its text."""
    bad: dict[int, str] = dataclasses.field(default_factory=dict)
    """The reason for each bad record, by its row."""
    kept: pa.Table | None = None
    has_header: bool = True
    empty_lines: int = 0
    """Lines without values that were skipped, and are not in `count`."""
    unpacked_bytes: int = 0
    """Set for formats whose records can be far larger than what the file stores."""


Chunk = Callable[[], Rows]
"""A part of a file that has been read. Calling it parses it."""


def grouped(items: Iterable[T], size_of: Callable[[T], int], max_bytes: int, max_count: int) -> Iterator[list[T]]:
    """Group consecutive items within both limits. If there are no items, there is one empty group."""
    group: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and (total + size > max_bytes or len(group) == max_count):
            yield group
            group = []
            total = 0
        group.append(item)
        total += size
    yield group


def skipped_empty_lines(count: int) -> str:
    return f"Skipped {count:,} {'line' if count == 1 else 'lines'} without values. No result stands for such a line."


def check_unpacked(size: int, packed: int, always_allowed: int) -> None:
    """Refuse a packed file that has to be in memory all at once, and unpacks to too much."""
    if size > max(always_allowed, MAX_RATIO * packed):
        raise DataError(
            f"It has to be read whole, and it unpacks to over {MAX_RATIO} times its size. Save it unpacked, or "
            "give its records to `mlflow-triton transform` as CSV, JSON Lines, a JSON list or Parquet."
        )


def too_large(location: str, max_bytes: int) -> DataError:
    return DataError(f"The record at {location} is larger than {max_bytes / 2**20:g} MB. Raise --max-payload-mb.")
