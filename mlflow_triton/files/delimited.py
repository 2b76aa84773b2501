"""CSV and TSV. pyarrow parses a tidy block; any other is read cell by cell, to the same values."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ..runtime import DataError
from ..text import SAMPLE_BYTES
from . import cells, columns, dates, dialects, lines
from .chunks import Chunk, ReadOptions, Rows
from .dialects import Dialect

MAX_EMPTY_BYTES = 64 << 20
_MISSING = sorted({form for word in cells.MISSING for form in (word, word.upper(), word.title())} | {"NaN"})
_ARROW_TYPES = {"text": pa.string(), "datetime": pa.timestamp("ns")}

Parsed = tuple[pd.DataFrame, dict[str, Any], dict[int, str]]
"""The values of the good records, the kept columns, and the reason for each bad record."""


def read_chunks(file: BinaryIO, options: ReadOptions, delimiter: str = ",") -> Iterator[Chunk]:
    source = lines.normalised(file, options)
    start = next(source, b"")
    while start.count(b"\n") < 3 and len(start) <= options.max_bytes and (more := next(source, b"")):
        start += more
    sample = start[: lines.last_line_end(start)] if len(start) >= SAMPLE_BYTES // 4 else start
    wanted = columns.of(options.model)
    dialect = dialects.detect((sample or start).decode(), wanted, options, delimiter)
    if dialect is None:
        return

    @functools.cache
    def takes_empty() -> bool:
        values, _, bad = _cell_by_cell([[""] * dialect.width], dialect)
        return not bad and options.model_takes(_model_input(values, dialect, wanted))

    body = b"".join(start.split(b"\n", dialect.skipped_lines)[dialect.skipped_lines :])
    last_end = functools.partial(_last_record_end, dialect=dialect)
    blocks = lines.blocks(itertools.chain([body], source), options, last_end, dialect.skipped_lines + 1)
    for line, block, is_padding in _with_padding_apart(blocks, dialect):
        yield functools.partial(_parse, block, line, dialect, wanted, None if is_padding else takes_empty)


def _with_padding_apart(blocks: Iterator[lines.Block], dialect: Dialect) -> Iterator[tuple[int, bytes, bool]]:
    """Spreadsheets end a file with lines of delimiters. Such lines wait here until it is known what follows."""
    first = next(blocks, (1, b""))  # a file with only a header gives one empty chunk
    waiting: list[lines.Block] = []
    for number, (line, block) in enumerate(itertools.chain([first], blocks)):
        end = len(block.rstrip(f"{dialect.delimiter} \t\n".encode()))
        if end:
            end = block.find(b"\n", end) + 1 or len(block)
            yield from ((*each, False) for each in waiting)
            waiting = []
        if end or number == 0:
            yield line, block[:end], False
        if block[end:].strip(b"\n"):
            waiting.append((line + block.count(b"\n", 0, end), block[end:]))
        if sum(len(each) for _, each in waiting) > MAX_EMPTY_BYTES:
            raise DataError(f"From line {waiting[0][0]}, over {MAX_EMPTY_BYTES >> 20} MB of lines have no values.")
    yield from ((*each, True) for each in waiting)


def _quoted_cells(block: bytes, end: int, dialect: Dialect) -> Iterator[re.Match[bytes]]:
    """The group `closing` is empty for a cell that is still open at `end`."""
    before_cell = f"{dialect.delimiter} " if dialect.spaced else dialect.delimiter
    quoted = re.compile(rb'"(?<![^\n%b]")[^"]*(?:""[^"]*)*(?P<closing>"|\Z)' % re.escape(before_cell.encode()))
    return quoted.finditer(block, 0, end if b'"' in block else 0)


def _last_record_end(block: bytes, dialect: Dialect) -> int:
    end = lines.last_line_end(block)
    while True:
        last = collections.deque(_quoted_cells(block, end, dialect), maxlen=1)
        if not last or last[0]["closing"]:
            return end
        end = block.rfind(b"\n", 0, last[0].start()) + 1


def _check_quotes(block: bytes, line: int, dialect: Dialect) -> None:
    """A stray quote takes in the records up to the next one, which then does not end a cell."""
    cell_ends = f"{dialect.delimiter} \n".encode()
    for cell in _quoted_cells(block, len(block), dialect):
        following = block[cell.end() : cell.end() + 1]
        if not cell["closing"] or (following not in cell_ends and b"\n" in cell[0]):
            line += block.count(b"\n", 0, cell.start())
            how = "closes in the middle of a cell on a later line" if cell["closing"] else "never closes"
            raise DataError(f"The quote that opens at line {line} {how}.")


def _parse(
    block: bytes, line: int, dialect: Dialect, wanted: columns.Columns, takes_empty: Callable[[], bool] | None
) -> Rows:
    """A line without values is a record if `takes_empty` is given and says so."""
    _check_quotes(block, line, dialect)

    def is_record(row: list[str]) -> bool:
        if not dialects.is_empty(row):
            return True
        is_blank = dialect.width == 1 and any(column.type != "text" for column in dialect.used.values())
        return len(row) == dialect.width and not is_blank and takes_empty is not None and takes_empty()

    # These are slow, and a tidy block without bad records needs none of them.
    all_rows = functools.cache(lambda: list(dialects.records(block.decode(), dialect.delimiter, dialect.spaced, line)))
    records = functools.cache(lambda: [record for record in all_rows() if is_record(record.row)])
    text_lines = functools.cache(lambda: block.decode().split("\n"))

    def locate(row: int) -> tuple[str, str]:
        first, last, _ = records()[row]
        return f"line {line + first - 1}", "\n".join(text_lines()[first - 1 : last])

    empty_lines = 0
    parsed = _with_arrow(block, dialect) if _suits_arrow(block, dialect) else None
    if parsed is None:
        parsed = _cell_by_cell([record.row for record in records()], dialect)
        empty_lines = len(all_rows()) - len(records())
    if dialect.width == 1 and b"\n\n" in b"\n" + block:  # which is how a spreadsheet writes an empty cell
        filled_lines = sum(record.last_line - record.first_line + 1 for record in all_rows())
        empty_lines += block.rstrip(b"\n").count(b"\n") + 1 - filled_lines
    values, kept, bad = parsed
    data = _model_input(values, dialect, wanted)
    kept_table = pa.table(kept) if kept else None
    return Rows(len(values) + len(bad), data, locate, bad, kept_table, dialect.has_header, empty_lines)


def _model_input(values: pd.DataFrame, dialect: Dialect, wanted: columns.Columns) -> Any:
    return wanted.model_input(values.set_axis(columns.labels(dialect.used.values()), axis=1))


def _suits_arrow(block: bytes, dialect: Dialect) -> bool:
    """Whether pyarrow, if it takes the block at all, can be trusted to read it as `cells.read` does."""
    types = {column.type for column in dialect.used.values()}
    if not block.strip() or types & {"json", "binary"} or ("datetime" in types and dialect.style.date_format):
        return False
    if dialect.spaced and (dialect.kept or "text" in types):  # it trims only numbers
        return False
    if dialect.width == 1 and b"\r" in block:  # it would make two records of one
        return False
    has_integers = any("int" in cell_type for cell_type in types)
    return not (has_integers and b"x" in block and re.search(rb"\b0[xX]", block))  # it takes hexadecimal


def _with_arrow(block: bytes, dialect: Dialect) -> Parsed | None:
    """None if the block has to be read cell by cell."""
    names = [str(position) for position in range(dialect.width)]
    types = {names[position]: column.type for position, column in dialect.used.items()}

    def read(arrow_types: dict[str, Any]) -> Any:
        return pyarrow.csv.read_csv(
            pa.py_buffer(block),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=arrow_types,
                include_columns=list(arrow_types),
                null_values=_MISSING,
                decimal_point="," if dialect.style.decimal_comma else ".",
            ),
        )

    typed = {name: _ARROW_TYPES.get(each) or pa.from_numpy_dtype(np.dtype(each)) for name, each in types.items()}
    as_text = {names[position]: pa.string() for position in dialect.kept.values()}
    non_text = [name for name in types if types[name] != "text"]
    try:
        table = read({**as_text, **typed})
        as_written = read(as_text) if as_text.keys() & non_text else table
    except pa.ArrowInvalid:
        return None
    if any(table[name].null_count for name in types if types[name].startswith(cells.NEVER_MISSING)):
        return None
    empty_line = rb'(?m)^[ \t"%b]+$' % re.escape(dialect.delimiter.encode())
    if all(table[name].null_count for name in non_text) and re.search(empty_line, block):
        return None  # a line without values may be no record, and pyarrow has given it missing values
    if non_text and len(set(types.values())) == 1:
        frame = pd.DataFrame(np.stack([table[name].to_numpy() for name in types]).T, copy=False)
    else:
        frame = table.select(list(types)).to_pandas()
        for name in types.keys() - non_text:
            frame[name] = frame[name].mask(frame[name] == "")
    if "float32" in types.values() and np.isinf(frame.select_dtypes("float32").to_numpy()).any():
        return None  # it may have overflowed
    return frame, {name: as_written[names[position]] for name, position in dialect.kept.items()}, {}


def _cell_by_cell(rows: list[list[str]], dialect: Dialect) -> Parsed:
    good = []
    bad = {}
    needed = max([*dialect.used, *dialect.kept.values()]) + 1
    for number, row in enumerate(rows):
        if len(row) < needed or any(map(str.strip, row[dialect.width :])):
            bad[number] = f"It has {len(row)} cells, not {dialect.width}."
            continue
        values = []
        for position, column in dialect.used.items():
            try:
                values.append(cells.read(row[position], column.type, dialect.style, column.label(position + 1)))
            except dates.MixedOrder:
                raise
            except (ValueError, ArithmeticError, RecursionError) as error:
                name = f"Column {position + 1}" if column.name is None else f"The column {column.name!r}"
                bad[number] = f"{name} holds {row[position][:80]!r}: {error}."
                break
        else:
            good.append(values)
    types = [column.type for column in dialect.used.values()]
    frame = pd.DataFrame({n: cells.to_series([values[n] for values in good], types[n]) for n in range(len(types))})
    kept = {
        name: pa.array([row[position] if position < len(row) else None for row in rows], pa.string())
        for name, position in dialect.kept.items()
    }
    return frame, kept, bad
