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
from typing import NamedTuple

from ..runtime import DataError
from . import cells, columns
from .cells import TEXT_TYPES
from .chunks import ReadOptions
from .columns import Column, Columns, without_case

MAX_TITLE_ROWS = 50
SAMPLE_ROWS = 1000
_COMMAS_THEN_POINT = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+\.[0-9]+")
_POINTS_THEN_COMMA = re.compile(r"[+-]?[1-9][0-9]{0,2}(\.[0-9]{3})+,[0-9]+")


class CsvRecord(NamedTuple):
    first_line: int
    last_line: int
    row: list[str]


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter."""
    skipped_lines: int
    has_header: bool
    width: int
    used: dict[int, Column]
    """The model's columns, by their positions in the file."""
    kept: dict[str, int]
    style: cells.Style


def records(text: str, delimiter: str, spaced: bool = False, first_line: int = 1) -> Iterator[CsvRecord]:
    """Parse all but the blank lines. Records count their lines from 1, and errors from `first_line`."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 1))
    reader = csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter, skipinitialspace=spaced)
    last = 0
    try:
        for row in reader:
            if row:
                yield CsvRecord(last + 1, reader.line_num, row)
            last = reader.line_num
    except csv.Error as error:
        line = first_line + reader.line_num - 1
        raise DataError(f"Line {line} has a carriage return outside quotes, or a NUL. Quote such cells.") from error


def is_empty(row: list[str]) -> bool:
    """Whether it holds only delimiters and spaces. pandas writes a lone missing value as "", which is a value."""
    return row != [""] and not any(map(str.strip, row))


def detect(sample: str, wanted: Columns, options: ReadOptions, preferred: str) -> Dialect | None:
    """Return the dialect of a file that starts with `sample`, or None if it has no records."""
    parsed = {each: _first_records(sample, each) for each in dict.fromkeys([preferred, ",", ";", "\t", "|"])}
    if not all(parsed.values()):
        return None
    delimiter = max(parsed, key=lambda each: _merit(each, parsed[each], wanted, options, preferred))
    found = parsed[delimiter]
    start, has_header = _first_row(found, wanted, options, sample)
    spaced = len(found[start].row) > 1 and all(cell.startswith(" ") for cell in found[start].row[1:])
    if spaced:
        found = _first_records(sample, delimiter, spaced)
    first = found[start]
    width = len(first.row)
    if has_header:
        used, kept = columns.match(wanted, first.row, options.keep)
        skipped_lines = first.last_line
    else:
        if _ends_with_delimiter(found[start:], wanted, options):
            options.warn(f"Its lines end with a delimiter, so the empty column {width} was left out.")
            width -= 1
        used, kept = _match_by_position(wanted, width, options)
        skipped_lines = first.first_line - 1 if start else 0

    body = [record.row for record in found if record.first_line > skipped_lines]
    texts = {position: [row[position] for row in body if position < len(row)] for position in used}
    numeric = [position for position in used if used[position].type not in {*TEXT_TYPES, "datetime", "bool"}]
    numbers = [text.strip() for position in numeric for text in texts[position]]
    style = _style(numbers, delimiter, options)
    if not wanted.declared and not wanted.matrix_type:
        options.warn("The model has no signature, so the columns' types are guessed from the first rows.")
        for position, column in used.items():
            used[position] = Column(column.name, cells.guess_type(texts[position], style))
    return Dialect(delimiter, spaced, skipped_lines, has_header, width, used, kept, style)


def _first_records(sample: str, delimiter: str, spaced: bool = False) -> list[CsvRecord]:
    filled = (record for record in records(sample, delimiter, spaced) if not is_empty(record.row))
    return list(itertools.islice(filled, SAMPLE_ROWS))


def _ends_with_delimiter(found: list[CsvRecord], wanted: Columns, options: ReadOptions) -> bool:
    """Whether a file without a header has one column too many, which is the last one and is empty."""
    needed = len(wanted.declared) + len(options.keep)
    return bool(wanted.declared) and all(record.row[needed:] == [""] for record in found)


def _match_by_position(wanted: Columns, width: int, options: ReadOptions) -> tuple[dict[int, Column], dict[str, int]]:
    """Without a header, --keep names columns by their numbers."""
    unnamed = dataclasses.replace(wanted, declared=tuple(Column(None, column.type) for column in wanted.declared))
    used, kept = columns.match(unnamed, range(1, width + 1), options.keep)
    return dict(zip(used, wanted.declared or [Column(None, wanted.matrix_type)] * len(used))), kept


def _merit(delimiter: str, found: list[CsvRecord], wanted: Columns, options: ReadOptions, preferred: str) -> tuple:
    """Rank a delimiter by the records that it gives. The strongest evidence comes first."""
    width, count = _usual_width(found)
    headers = found[:MAX_TITLE_ROWS]
    takes_any_line = [column.type for column in wanted.declared] == ["text"]
    if takes_any_line and delimiter != preferred:  # a record such as "plain;text" is no header
        after_gaps = [record for above, record in itertools.pairwise(headers) if _is_gap(above, record)]
        headers = headers[:1] + [record for record in headers[1:2] + after_gaps if len(record.row) == width]
    best_header = max(_header_merit(record, wanted) for record in headers)
    has_index = len(found[0].row) == width and not found[0].row[0]  # pandas gives it no name
    needed = len(wanted.declared)
    fits = needed > 0 and needed in (width, width - len(options.keep), width - int(has_index))
    # Decimal commas split a row evenly too, so the rarer delimiter wins a tie.
    return best_header, fits, width > 1, count, width > 1 and delimiter != ","


def _header_merit(record: CsvRecord, wanted: Columns) -> tuple[int, int, int]:
    """Names match whatever their punctuation, which a wrong delimiter leaves in, so exact ones count apart."""
    names = _names_in(record.row, wanted)
    return (names, _exact_names_in(record.row, wanted), -record.first_line) if names else (0, 0, 0)


def _names_in(row: list[str], wanted: Columns) -> int:
    return sum(bool(columns.positions_of(column.name, row)) for column in wanted.declared) if wanted.named else 0


def _exact_names_in(row: list[str], wanted: Columns) -> int:
    names = {str(column.name).casefold() for column in wanted.declared}
    return len(names & {cell.strip(" ").casefold() for cell in row})


def _usual_width(found: list[CsvRecord]) -> tuple[int, int]:
    """The commonest number of cells, and how many records have it."""
    counts = collections.Counter(len(record.row) for record in found)
    width = max(counts, key=lambda width: (counts[width], width))
    return width, counts[width]


def _is_gap(above: CsvRecord, below: CsvRecord) -> bool:
    return below.first_line > above.last_line + 1


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]


def _is_value(text: str) -> bool:
    """Whether a cell looks like data, and not like a column's name."""
    if cells.is_missing(text) or cells.is_true_or_false(text):
        return True
    with contextlib.suppress(ValueError):
        return bool(cells.number_text(text.replace(",", "."), cells.Style()))
    return bool(re.match(r"\s*[+-]?[0-9][0-9.,/: T-]*$", text))


def _first_row(found: list[CsvRecord], wanted: Columns, options: ReadOptions, sample: str) -> tuple[int, bool]:
    """Which record comes after the title, and whether it is a header."""
    top = [record.row for record in found[:MAX_TITLE_ROWS]]
    names = [_names_in(row, wanted) for row in top]
    if options.header is None and len(top[0]) == 1 and names[0] and not _exact_names_in(top[0], wanted):
        options.warn(f"Its first row, {top[0]}, was taken for the header. If that is wrong, give --no-header.")
    if options.header is not False and max(names):
        return _named_header(found, names.index(max(names)), wanted, options, sample), True
    width, _ = _usual_width(found)

    def is_title(row: list[str]) -> bool:
        filled = _filled(row)
        return width > 1 and not any(map(_is_value, filled[:1])) and (len(filled) == 1 or len(row) * 2 <= width)

    start = 0 if options.header is False else len(list(itertools.takewhile(is_title, top[:-1])))
    if start and any(map(_is_value, _filled(top[start]))):
        # With no header under it, it was no title: a record with gaps, or a header such as pandas' ",a".
        is_index_header = len(top[0]) == width == 2 and not top[0][0] and len(wanted.declared) == 1
        return (0 if len(top[0]) == width else start), bool(options.header) or is_index_header
    if options.header is not None:
        return start, options.header
    return start, _is_header(top[start], top[start + 1 :], wanted, options)


def _is_header(row: list[str], below: list[list[str]], wanted: Columns, options: ReadOptions) -> bool:
    """Judge a first row that has none of the model's names."""
    if row == [""]:
        return False
    if row == [str(number) for number in range(len(row))]:  # pandas' header for unnamed columns
        if any("." in cell for cell in itertools.chain(*below)):
            options.warn(f"Its first row, {row[:5]}, was taken for the header. If that is wrong, give --no-header.")
            return True
        options.warn(f"Its first row, {row[:5]}, was taken for a record. If that is wrong, give --header.")
    types = {column.type for column in wanted.declared} or {wanted.matrix_type}
    if types <= TEXT_TYPES and all(columns.find(name, row) is None for name in options.keep):
        if row[0].lstrip().startswith(("[", "{")):
            return False
        raise DataError(f"Its first row, {row[:5]}, could be a header or data. Say which with --header or --no-header.")
    return not any(map(_is_value, _filled(row)))


def _named_header(found: list[CsvRecord], start: int, wanted: Columns, options: ReadOptions, sample: str) -> int:
    """The record at `start` names the model's columns. Below rows that could be records, it may be one itself."""
    line, _, header = found[start]
    positions = {columns.find(column.name, header): column for column in wanted.declared}
    named = {position: column for position, column in positions.items() if position is not None}
    above = [record.row for record in found[:start] if _could_be_record(record.row, len(header), named)]
    if not above:
        return start
    is_exact = all(without_case(header[position]) == str(column.name).casefold() for position, column in named.items())
    if options.header and not is_exact:
        return 0
    follows_gap = _is_gap(found[start - 1], found[start]) or found[start - 1].row == [""]
    if len(header) == 1 and sum(row != [""] for row in above) > 1:  # then "" and " " are records among others
        follows_gap = not sample.split("\n", line)[line - 2]
    are_labels = is_exact and len(named) > 1 and not any(_is_value(row[0]) for row in above)
    are_comments = all(row[0].startswith(("# ", "sep=")) for row in above)
    if are_labels or are_comments or (follows_gap and (is_exact or len(named) > 1)):
        options.warn(f"The header is on line {line}, so the lines above it were skipped as a title.")
        return start
    raise DataError(
        f"Line {line}, {header[:5]}, could be the header, but the lines above it could be records. If they are a "
        "title, remove them. If not, put the model's column names in the first line, or give --no-header."
    )


def _could_be_record(row: list[str], width: int, named: dict[int, Column]) -> bool:
    filled = _filled(row)
    is_index_header = width == 2 and not row[0]  # as pandas writes it over one column
    is_padded_title = width > 1 and len(filled) == 1 and not _is_value(filled[0]) and not is_index_header
    if len(row) != width or is_padded_title:
        return False
    return all(column.type in TEXT_TYPES or _is_value(row[position]) for position, column in named.items())


def _style(numbers: list[str], delimiter: str, options: ReadOptions) -> cells.Style:
    def shows(mark: str) -> bool:
        """Whether a number has the mark where no thousands mark could stand."""
        sure = re.compile(rf".*[0-9][{mark}]([0-9]{{1,2}}|[0-9]{{4,}})([eE].*)?|[+-]?(0|[0-9]{{4,}})[{mark}][0-9]+")
        return any(map(sure.fullmatch, numbers))

    decimal_comma = not shows(".") and (shows(",") or delimiter == ";")
    with_both_marks = _POINTS_THEN_COMMA if decimal_comma else _COMMAS_THEN_POINT
    has_thousands_marks = any(map(with_both_marks.fullmatch, numbers))
    return cells.Style(decimal_comma, has_thousands_marks, options.date_format, options.date_order)
