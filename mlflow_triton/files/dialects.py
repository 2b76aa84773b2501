"""Working out how a CSV file was written: its delimiter, title, header and decimal mark."""

from __future__ import annotations

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator

from ..runtime import DataError
from . import cells, columns
from .chunks import ReadOptions
from .columns import Column, Columns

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


def records(text: str, delimiter: str, spaced: bool = False, first_line: int = 1) -> Iterator[Record]:
    """All but blank lines. `first_line` is for errors."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 1))
    reader = csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter, skipinitialspace=spaced)
    last = 0
    try:
        for row in reader:
            if row:
                yield last + 1, reader.line_num, row
            last = reader.line_num
    except csv.Error as error:
        line = first_line + reader.line_num - 1
        raise DataError(f"Line {line} has a carriage return outside quotes, or a NUL. Quote such cells.") from error


def is_empty(row: list[str]) -> bool:
    """Whether it holds only delimiters and spaces. pandas writes a lone missing value as "", which is a value."""
    return row != [""] and not any(map(str.strip, row))


def _filled(sample: str, delimiter: str, spaced: bool = False) -> list[Record]:
    filled = (each for each in records(sample, delimiter, spaced) if not is_empty(each[2]))
    return list(itertools.islice(filled, SAMPLE_ROWS))


def _usual_width(rows: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    counts = collections.Counter(len(row) for *_, row in rows)
    return max(counts.items(), key=lambda item: item[::-1])


def _names_in(row: list[str], wanted: Columns) -> int:
    return sum(bool(columns.places_of(each.name, row)) for each in wanted.each) if wanted.named else 0


def _as_header(row: list[str], line: int, wanted: Columns) -> tuple[int, int, int]:
    """How well a row does as the header. Names match whatever their punctuation, which a wrong delimiter leaves in."""
    names = _names_in(row, wanted)
    if not names:
        return 0, 0, 0
    spelt_so = {cell.strip(" ").casefold() for cell in row} & {str(each.name).casefold() for each in wanted.each}
    return names, len(spelt_so), -line


def _takes_any_line(wanted: Columns) -> bool:
    return [each.kind for each in wanted.each] == ["text"]


def _after_gaps(rows: list[Record]) -> list[Record]:
    return [row for above, row in itertools.pairwise(rows) if row[0] > above[1] + 1]


def _is_value(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return (
            cells.is_missing(text)
            or text.strip().lower() in ("true", "false")
            or bool(cells.number_text(text.replace(",", "."), False))
        )
    return bool(re.match(r"\s*[+-]?[0-9][0-9.,/: T-]*$", text))


def detect(sample: str, wanted: Columns, reading: ReadOptions, preferred: str) -> Dialect | None:
    """None if the file has no records."""
    readings = {each: _filled(sample, each) for each in dict.fromkeys([preferred, ",", ";", "\t", "|"])}
    if not all(readings.values()):
        return None

    def merit(delimiter: str) -> tuple[object, ...]:
        rows = readings[delimiter]
        width, count = _usual_width(rows)
        headers = rows[:MAX_TITLE_ROWS]
        if _takes_any_line(wanted) and delimiter != preferred:  # a record such as "plain;text" is no header
            headers = headers[:1] + [each for each in headers[1:2] + _after_gaps(headers) if len(each[2]) == width]
        names = max(_as_header(row, line, wanted) for line, _, row in headers)
        has_index = len(rows[0][2]) == width and not rows[0][2][0]  # pandas gives it no name
        fits = len(wanted.each) in (width, width - len(reading.keep), width - has_index)
        # Decimal commas split a row evenly too, so the rarer delimiter wins a tie.
        return names, fits, width > 1, count, width > 1 and delimiter != ","

    delimiter = max(readings, key=merit)
    rows = readings[delimiter]
    position, has_header = _first_row(rows, wanted, reading, sample)
    spaced = len(rows[position][2]) > 1 and all(cell.startswith(" ") for cell in rows[position][2][1:])
    rows = _filled(sample, delimiter, spaced) if spaced else rows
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
    style = cells.Style(_has_decimal_commas(numbers, delimiter), reading.date_format, reading.date_order)
    if not (wanted.each or wanted.kind):
        reading.warn("The model has no signature, so the columns' types are guessed from the first rows.")
        for place, column in places.items():
            places[place] = Column(column.name, cells.guess([each[place] for each in body if place < len(each)], style))
    skipped_lines = last if has_header else first - 1 if position else 0
    return Dialect(delimiter, skipped_lines, has_header, len(row), places, kept, style, spaced)


def _first_row(rows: list[Record], wanted: Columns, reading: ReadOptions, sample: str) -> tuple[int, bool]:
    """Which row comes after the title, and whether it is a header."""
    top = [row for *_, row in rows[:MAX_TITLE_ROWS]]
    names = [_names_in(row, wanted) for row in top]
    if reading.header is None and len(top[0]) == 1 and names[0] and _as_header(top[0], 1, wanted)[1] == 0:
        reading.warn(f"Its first row, {top[0]}, was taken for the header. If that is wrong, give --no-header.")
    if reading.header is not False and max(names):
        return _named_header(rows, names.index(max(names)), wanted, reading, sample), True
    width = _usual_width(rows)[0]

    def is_title(row: list[str]) -> bool:
        filled = [cell for cell in row if cell.strip()]
        return width > 1 and not any(map(_is_value, filled[:1])) and (len(filled) == 1 or len(row) * 2 <= width)

    position = 0 if reading.header is False else len(list(itertools.takewhile(is_title, top[:-1])))
    row, below = top[position], top[position + 1 :]
    if position and any(_is_value(cell) for cell in row if cell.strip()):
        # With no header under it, it was no title: a record with gaps, or a header such as pandas' ",a".
        is_index_header = len(top[0]) == width == 2 and not top[0][0] and len(wanted.each) == 1
        return 0 if len(top[0]) == width else position, bool(reading.header) or is_index_header
    if reading.header is not None:
        return position, reading.header
    if row == [""]:
        return position, False
    if row == [str(number) for number in range(len(row))]:  # pandas' header for unnamed columns
        has_header = any("." in cell for each in below for cell in each)
        role, flag = ("the header", "--no-header") if has_header else ("a record", "--header")
        reading.warn(f"Its first row, {row[:5]}, was taken for {role}. If that is wrong, give {flag}.")
        if has_header:
            return position, True
    kinds = {each.kind for each in wanted.each} or {wanted.kind or ""}
    if kinds <= {"text", "binary", "json"} and not any(columns.find(name, row) is not None for name in reading.keep):
        if row[0].lstrip().startswith(("[", "{")):
            return position, False
        raise DataError(f"Its first row, {row[:5]}, could be a header or data. Say which with --header or --no-header.")
    return position, not any(_is_value(cell) for cell in row if cell.strip())


def _named_header(rows: list[Record], position: int, wanted: Columns, reading: ReadOptions, sample: str) -> int:
    """The row at `position` names the model's columns. Below rows that could be records, it may be one itself."""
    line, _, header = rows[position]
    places = {place: each for each in wanted.each if (place := columns.find(each.name, header)) is not None}
    above = [row for *_, row in rows[:position] if _could_be_record(row, len(header), places)]
    if not above:
        return position
    is_spelt_so = all(header[place].strip().casefold() == str(each.name).casefold() for place, each in places.items())
    if reading.header and not is_spelt_so:
        return 0
    follows_gap = line > rows[position - 1][1] + 1 or rows[position - 1][2] == [""]
    if len(header) == 1 and len([row for row in above if row != [""]]) > 1:  # then "" and " " are records among others
        follows_gap = not sample.split("\n", line)[line - 2]
    are_labels = is_spelt_so and len(places) > 1 and not any(_is_value(row[0]) for row in above)
    are_comments = all(row[0].startswith(("# ", "sep=")) for row in above)
    if are_labels or are_comments or (follows_gap and (is_spelt_so or len(places) > 1)):
        reading.warn(f"The header is on line {line}, so the lines above it were skipped as a title.")
        return position
    raise DataError(
        f"Line {line}, {header[:5]}, could be the header, but the lines above it could be records. If they are a "
        "title, remove them. If not, put the model's column names in the first line, or give --no-header."
    )


def _could_be_record(row: list[str], width: int, places: dict[int, Column]) -> bool:
    filled = [cell for cell in row if cell.strip()]
    is_index_header = width == 2 and not row[0]  # as pandas writes it over one column
    is_padded_title = width > 1 and len(filled) == 1 and not _is_value(filled[0]) and not is_index_header
    if len(row) != width or is_padded_title:
        return False
    return all(each.kind in ("text", "json", "binary") or _is_value(row[place]) for place, each in places.items())


def _has_decimal_commas(numbers: list[str], delimiter: str) -> bool:
    def shows(mark: str) -> bool:
        """Whether a number has the mark where no thousands mark could stand."""
        sure = re.compile(rf".*[0-9][{mark}]([0-9]{{1,2}}|[0-9]{{4,}})([eE].*)?|[+-]?(0|[0-9]{{4,}})[{mark}][0-9]+")
        return any(map(sure.fullmatch, numbers))

    return not shows(".") and (shows(",") or delimiter == ";")
