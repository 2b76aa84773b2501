"""What a message may expand to. docs/encoding.md states each limit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from .. import DataError

FREE_BYTES = 64 << 20
EXPANSION = 32
MAX_EQUAL_HASHES = 64
POINTER_BYTES = 8


class Budget:
    """The memory that one message may ask for by naming a size instead of sending the bytes."""

    def __init__(self, message_bytes: float) -> None:
        self._limit = self._left = FREE_BYTES + EXPANSION * message_bytes

    def spend(self, size: int, what: str) -> None:
        self._left -= max(size, 0)
        if self._left < 0:
            raise DataError(
                f"The message is too small for {what}. It may expand to {self._limit / 2**20:,.0f} MiB, which is "
                f"{FREE_BYTES >> 20} MiB and {EXPANSION} times its size."
            )

    def spend_on_empty(self, shape: Sequence[int]) -> None:
        """An empty array has no bytes, but a loop over its rows or its columns is as long as they are."""
        leading = math.prod(itertools.takewhile(bool, shape))
        self.spend(POINTER_BYTES * max([leading, *shape]), f"an empty array of shape {tuple(shape)}")


def text_array(values: Any, dtype: Any, budget: Budget | None = None) -> np.ndarray:
    """An array of fixed-width text, in which each cell takes as much room as the widest."""
    dtype = np.dtype(dtype)
    cells = np.array(values, object)
    lengths = [len(cell if isinstance(cell, (str, bytes)) else str(cell)) for cell in cells.flat]
    character = 4 if dtype.kind == "U" else 1
    widest = character * max(lengths, default=0)
    if 0 < dtype.itemsize < widest:
        raise DataError(f"The type {dtype.str} is too narrow for a text of {max(lengths)} characters.")
    budget = budget or Budget(character * (sum(lengths) + len(lengths)))
    budget.spend(max(cells.size, 1) * (dtype.itemsize or widest), "its array of fixed-width text")
    return np.array(values, dtype)


def check_table(data: Any) -> None:
    """pandas fills out short rows and repeats scalars, so a table can take the square of its values' room."""
    if not isinstance(data, (list, dict)):
        return
    parts = list(data.values()) if isinstance(data, dict) else data
    sizes = [_length(part) for part in parts]
    labels = list(itertools.chain.from_iterable(part.keys() for part in parts if hasattr(part, "keys")))
    check_keys(labels)
    width = max([len(set(labels)), *sizes])
    table = f"a table of {len(parts):,} by {width:,} cells"
    Budget(POINTER_BYTES * sum(sizes)).spend(POINTER_BYTES * len(parts) * width, table)


def _length(value: Any) -> int:
    if isinstance(value, (list, tuple, dict, set, frozenset)):
        return len(value)
    shape = getattr(value, "shape", ())
    return shape[0] if shape else 1


def check_keys(keys: Collection[Any]) -> None:
    """Numbers can be chosen to have one hash, and a table of such keys takes the square of their count to fill."""
    if len(keys) <= MAX_EQUAL_HASHES or set(map(type, keys)) == {str}:
        return
    if _most_equal_hashes(keys) > MAX_EQUAL_HASHES:
        distinct = {repr(key): key for key in keys}.values()  # equal keys do no harm, so they count once
        if _most_equal_hashes(distinct) > MAX_EQUAL_HASHES:
            raise DataError(f"More than {MAX_EQUAL_HASHES} keys of the message have the same hash.")


def _most_equal_hashes(keys: Collection[Any]) -> int:
    hashes = np.array([hash(key) for key in keys if isinstance(key, Hashable)], np.int64)
    return int(np.unique(hashes, return_counts=True)[1].max(initial=0))
