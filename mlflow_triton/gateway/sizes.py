"""Refusing a small body that would fill the memory once it is read."""

from __future__ import annotations

import codecs
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from ..errors import TooLarge
from ..runtime.codec.limits import POINTER_BYTES, check_table

MAX_UNPACKED_BYTES = 2 << 30
_COLUMN_BYTES = 1024  # pandas reads each column of a CSV file into an array of its own
_QUOTED_CELL = re.compile(rb'(?<![^,\r\n])(?:"[^"]*")+')
_LINE = re.compile(rb"[^ \t\r\n][^\r\n]*")


def check(size: float, what: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise TooLarge(f"{what} would take more than {MAX_UNPACKED_BYTES >> 30} GiB. Send fewer rows.")


def check_csv(body: bytes) -> None:
    """pandas takes the width from the header and the first row, and fills out the short rows."""
    bare = _QUOTED_CELL.sub(b"q", body.removeprefix(codecs.BOM_UTF8))
    width = 1 + max((line[0].count(b",") for line in itertools.islice(_LINE.finditer(bare), 2)), default=0)
    rows = bare.count(b"\n") + bare.count(b"\r") - bare.count(b"\r\n")
    check(width * (_COLUMN_BYTES + POINTER_BYTES * rows), "The table")


def check_json(form: str, data: Any) -> None:
    """pandas fills out short rows, and NumPy gives each text the room of the longest."""
    if form == "dataframe_split" and isinstance(data, dict):
        check_table(data.get("data"))
        labels = [len(data[key]) for key in ("index", "columns") if isinstance(data.get(key), list)]
        check(POINTER_BYTES * math.prod(labels), "The table")
        return
    check_table(data)
    if form != "dataframe_records":
        cells = list(_cells(data))
        longest = max((len(cell) for cell in cells if type(cell) is str), default=0)
        check(4 * longest * len(cells), "The array of text")


def _cells(value: Any) -> Iterator[Any]:
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(each, (dict, list)):
            yield from _cells(each)
        else:
            yield each
