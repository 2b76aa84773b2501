"""Working out how a CSV file was written: its delimiter, title, header and decimal mark."""

from __future__ import annotations

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import logging
import re

from ..runtime import BadInput
from . import cells, columns
from .columns import Column, Columns
from .pieces import Reading

log = logging.getLogger(__name__)

MAX_TITLE_ROWS = 50
SAMPLE_ROWS = 1000
Record = tuple[int, int, list[str]]
"""Its first and last line, counted from 1, and its cells."""


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    skipped_lines: int
    has_header: bool
    width: int
    places: dict[int, Column]
    kept: dict[str, int]
    style: cells.Style
    spaced: bool
    """Whether a space follows each delimiter."""


def records(text: str, delimiter: str, spaced: bool = False) -> list[Record]:
    """Those that are not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 1))
    reader = csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter, skipinitialspace=spaced)
    found, last = [], 0
    try:
        for row in reader:
            if any(map(str.strip, row)) or (row == [""]):  # pandas writes a lone missing value as ""
                found.append((last + 1, reader.line_num, row))
            last = reader.line_num
    except csv.Error as error:
        raise BadInput(f"It is not valid CSV: {error}") from error
    return found


def _usual_width(rows: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    counts = collections.Counter(len(row) for *_, row in rows)
    return max(counts.items(), key=lambda item: item[::-1])


def _names_in(row: list[str], wanted: Columns) -> int:
    return sum(columns.find(each.name, row) is not None for each in wanted.each) if wanted.named else 0


def _is_value(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return (
            cells.is_missing(text)
            or text.strip().lower() in ("true", "false")
            or bool(cells.number_text(text.replace(",", "."), False))
        )
    return bool(re.match(r"\s*[+-]?[0-9][0-9.,/: T-]*$", text))


def detect(sample: str, wanted: Columns, reading: Reading, preferred: str) -> Dialect | None:
    """None if the file has no records."""
    readings = {each: records(sample, each)[:SAMPLE_ROWS] for each in dict.fromkeys([preferred, ",", ";", "\t", "|"])}
    if not all(readings.values()):
        return None

    def merit(delimiter: str) -> tuple[object, ...]:
        rows = readings[delimiter]
        (width, count), names = _usual_width(rows), max(_names_in(row, wanted) for *_, row in rows[:MAX_TITLE_ROWS])
        fits = width - len(reading.keep) == len(wanted.each) or width == len(wanted.each)
        # Decimal commas split a row evenly too, so the rarer delimiter wins a tie.
        return names, fits, width > 1, count, width > 1 and delimiter != ","

    delimiter = max(readings, key=merit)
    rows = readings[delimiter]
    position, has_header = _first_row(rows, wanted, reading)
    spaced = len(rows[position][2]) > 1 and all(cell.startswith(" ") for cell in rows[position][2][1:])
    rows = records(sample, delimiter, spaced)[:SAMPLE_ROWS] if spaced else rows
    first, last, row = rows[position]
    body = [each for *_, each in rows[position + has_header :]]
    if has_header:
        places, kept = columns.match(wanted, row, reading.keep)
    else:
        unnamed = dataclasses.replace(wanted, each=tuple(dataclasses.replace(each, name=None) for each in wanted.each))
        places, kept = columns.match(unnamed, list(range(1, len(row) + 1)), reading.keep)
        places = dict(zip(places, wanted.each or [Column(None, each.kind) for each in places.values()]))
    numbers = [
        each[place].strip()
        for place, column in places.items()
        for each in body
        if place < len(each) and column.kind[:3] in ("flo", "int", "uin", "")
    ]
    style = cells.Style(_has_decimal_commas(numbers, delimiter), reading.date_format)
    if not (wanted.each or wanted.kind):
        log.warning("The model has no signature, so the columns' types are guessed from the first rows.")
        for place, column in places.items():
            places[place] = Column(column.name, cells.guess([each[place] for each in body if place < len(each)], style))
    return Dialect(delimiter, last if has_header else first - 1, has_header, len(row), places, kept, style, spaced)


def _first_row(rows: list[Record], wanted: Columns, reading: Reading) -> tuple[int, bool]:
    """Which row comes after the title, and whether it is a header."""
    top = [row for *_, row in rows[:MAX_TITLE_ROWS]]
    names = [_names_in(row, wanted) for row in top]
    if reading.header is not False and max(names):
        return names.index(max(names)), True
    width = _usual_width(rows)[0]

    def is_title(row: list[str]) -> bool:
        filled = [cell for cell in row if cell.strip()]
        return width > 1 and not any(map(_is_value, filled[:1])) and (len(filled) == 1 or len(row) * 2 <= width)

    position = 0 if reading.header is False else len(list(itertools.takewhile(is_title, top[:-1])))
    if reading.header is not None:
        return position, reading.header
    row, below = top[position], top[position + 1 :]
    if position and any(_is_value(cell) for cell in row if cell.strip()):
        position = 0 if len(top[0]) == width else position  # with no header under it, it was a bad record
        return position, False
    if row == [str(number) for number in range(len(row))] and any("." in cell for each in below for cell in each):
        return position, True  # pandas' header for unnamed columns
    kinds = {each.kind for each in wanted.each} or {wanted.kind or ""}
    if kinds <= {"text", "binary", "json"} and not any(columns.find(name, row) is not None for name in reading.keep):
        if row[0].lstrip().startswith(("[", "{")):
            return position, False
        raise BadInput(f"Its first row, {row[:5]}, could be a header or data. Say which with --header or --no-header.")
    return position, not any(_is_value(cell) for cell in row if cell.strip())


def _has_decimal_commas(numbers: list[str], delimiter: str) -> bool:
    def shows(mark: str) -> bool:
        """Whether a number has the mark where no thousands mark could stand."""
        sure = re.compile(rf".*[0-9][{mark}]([0-9]{{1,2}}|[0-9]{{4,}})([eE].*)?|[+-]?(0|[0-9]{{4,}})[{mark}][0-9]+")
        return any(map(sure.fullmatch, numbers))

    return not shows(".") and (shows(",") or delimiter == ";")
