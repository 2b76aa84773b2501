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

_MISSING = sorted({form for word in cells.MISSING for form in (word, word.upper(), word.title())} | {"NaN"})
MAX_EMPTY_BYTES = 64 << 20


def pieces(file: BinaryIO, reading: ReadOptions, delimiter: str = ",") -> Iterator[Chunk]:
    source, wanted = lines.chunks(file, reading), columns.of(reading.model)
    start = next(source, b"")
    while start.count(b"\n") < 3 and len(start) <= reading.max_bytes and (more := next(source, b"")):
        start += more
    sample = start[: lines.last_line_end(start)] if len(start) >= SAMPLE_BYTES // 4 else start
    dialect = dialects.detect((sample or start).decode(), wanted, reading, delimiter)
    if dialect is None:
        return
    rest = b"".join(start.split(b"\n", dialect.skipped_lines)[dialect.skipped_lines :])
    last_end = functools.partial(_last_record_end, delimiter=dialect.delimiter + " " * dialect.spaced)
    found = lines.blocks(itertools.chain([rest], source), reading, last_end, dialect.skipped_lines + 1)

    @functools.cache
    def takes_empty() -> bool:
        values, _, bad = _cell_by_cell([[""] * dialect.width], dialect)
        return not bad and reading.model_takes(_for_model(values, dialect, wanted))

    for line, block, is_end in _with_empty_end_apart(itertools.chain([next(found, (1, b""))], found), dialect):
        yield functools.partial(_parse, block, line, dialect, wanted, (lambda: False) if is_end else takes_empty)


def _with_empty_end_apart(blocks: Iterator[lines.Block], dialect: Dialect) -> Iterator[tuple[int, bytes, bool]]:
    """Spreadsheets end a file with lines of delimiters. Such lines wait here until it is known what follows."""
    waiting: list[lines.Block] = []
    is_first = True
    for line, block in blocks:
        end = len(block.rstrip(f"{dialect.delimiter} \t\n".encode()))
        end = (block.find(b"\n", end) + 1 or len(block)) if end else 0
        if end:
            yield from ((*each, False) for each in waiting)
            waiting = []
        if end or is_first:
            yield line, block[:end], False
        if block[end:].strip(b"\n"):
            waiting.append((line + block.count(b"\n", 0, end), block[end:]))
        if sum(len(each) for _, each in waiting) > MAX_EMPTY_BYTES:
            raise DataError(f"From line {waiting[0][0]}, over {MAX_EMPTY_BYTES >> 20} MB of lines have no values.")
        is_first = False
    yield from ((*each, True) for each in waiting)


def _quoted_cells(block: bytes, end: int, delimiter: str) -> Iterator[re.Match[bytes]]:
    """Group 1 is the closing quote, which is empty for a cell that is still open at `end`."""
    quoted = re.compile(rb'"(?<![^\n%b]")[^"]*(?:""[^"]*)*("|\Z)' % re.escape(delimiter.encode()))
    return quoted.finditer(block, 0, end if b'"' in block else 0)


def _open_quote(block: bytes, end: int, delimiter: str) -> int | None:
    """Where the quoted cell starts that is still open at `end`."""
    last = collections.deque(_quoted_cells(block, end, delimiter), 1)
    return last[0].start() if last and not last[0][1] else None


def _check_quotes(block: bytes, line: int, delimiter: str) -> None:
    """A stray quote takes in the records up to the next one, which then does not end a cell."""
    cell_ends = f"{delimiter} \n".encode()
    for cell in _quoted_cells(block, len(block), delimiter):
        end = cell.end()
        if not cell[1] or (block[end : end + 1] not in cell_ends and b"\n" in cell[0]):
            line += block.count(b"\n", 0, cell.start())
            how = "closes in the middle of a cell on a later line" if cell[1] else "never closes"
            raise DataError(f"The quote that opens at line {line} {how}.")


def _last_record_end(block: bytes, delimiter: str) -> int:
    end = lines.last_line_end(block)
    while (opened := _open_quote(block, end, delimiter)) is not None:
        end = block.rfind(b"\n", 0, opened) + 1
    return end


def _parse(block: bytes, line: int, dialect: Dialect, wanted: columns.Columns, takes_empty: Callable[[], bool]) -> Rows:
    _check_quotes(block, line, dialect.delimiter + " " * dialect.spaced)

    def is_record(row: list[str]) -> bool:
        if not dialects.is_empty(row):
            return True
        is_blank = dialect.width == 1 and any(each.kind != "text" for each in dialect.places.values())
        return len(row) == dialect.width and not is_blank and takes_empty()

    @functools.cache
    def slowly() -> tuple[list[dialects.Record], int]:
        """The records, and how many lines without values were left out."""
        found = list(dialects.records(block.decode(), dialect.delimiter, dialect.spaced, line))
        records = [each for each in found if is_record(each[2])]
        return records, len(found) - len(records)

    texts = functools.cache(lambda: block.decode().split("\n"))

    def locate(row: int) -> tuple[str, str]:
        first, last, _ = slowly()[0][row]
        return f"line {line + first - 1}", "\n".join(texts()[first - 1 : last])

    parsed, empty_lines = _with_arrow(block, dialect), 0
    if parsed is None:
        records, empty_lines = slowly()
        parsed = _cell_by_cell([row for *_, row in records], dialect)
    if dialect.width == 1 and b"\n\n" in b"\n" + block:  # which is how a spreadsheet writes an empty cell
        found = dialects.records(block.decode(), dialect.delimiter, dialect.spaced, line)
        empty_lines += block.rstrip(b"\n").count(b"\n") + 1 - sum(last - first + 1 for first, last, _ in found)
    values, kept, bad = parsed
    data = _for_model(values, dialect, wanted)
    return Rows(len(values) + len(bad), data, locate, bad, pa.table(kept) if kept else None, dialect, empty_lines)


def _for_model(values: pd.DataFrame, dialect: Dialect, wanted: columns.Columns) -> Any:
    names = [position if each.name is None else each.name for position, each in enumerate(dialect.places.values())]
    return wanted.shaped(values.set_axis(names, axis=1))


Parsed = tuple[pd.DataFrame, dict[str, Any], dict[int, str]]


def _with_arrow(block: bytes, dialect: Dialect) -> Parsed | None:
    kinds = {place: column.kind for place, column in dialect.places.items()}
    if (
        not block.strip()
        or {"json", "binary"} & set(kinds.values())
        or ("datetime" in kinds.values() and dialect.style.date_format)
    ):
        return None
    if dialect.spaced and (dialect.kept or "text" in kinds.values()):  # pyarrow trims only numbers
        return None
    if dialect.width == 1 and b"\r" in block:  # pyarrow would make two records of one
        return None
    special = {"text": pa.string(), "datetime": pa.timestamp("ns")}
    types = {str(place): special.get(kind) or pa.from_numpy_dtype(np.dtype(kind)) for place, kind in kinds.items()}
    shared = {place for place in dialect.kept.values() if kinds.get(place, "text") != "text"}

    def read(types: dict[str, Any]) -> Any:
        return pyarrow.csv.read_csv(
            pa.py_buffer(block),
            pyarrow.csv.ReadOptions(
                column_names=[*map(str, range(dialect.width))], use_threads=False, block_size=len(block) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=_MISSING,
                decimal_point="," if dialect.style.decimal_comma else ".",
            ),
        )

    as_text = dict.fromkeys(map(str, dialect.kept.values()), pa.string())
    try:
        table = read({**as_text, **types})
        originals = read(as_text) if shared else table
    except pa.ArrowInvalid:
        return None
    arrays = [table[str(place)] for place in kinds]
    whole = (array for array, kind in zip(arrays, kinds.values()) if kind.startswith(("int", "uint", "bool")))
    numbers = [array for array, kind in zip(arrays, kinds.values()) if kind != "text"]
    # A line without values may be no record, and pyarrow would give it missing values.
    may_be_empty = all(array.null_count for array in numbers) and re.search(
        rb'(?m)^[ \t"%b]+$' % re.escape(dialect.delimiter.encode()), block
    )
    if (
        any(array.null_count for array in whole)
        or may_be_empty
        or (b"x" in block and any("int" in kind for kind in kinds.values()) and re.search(rb"\b0[xX]", block))
    ):
        return None
    if len(numbers) == len(arrays) and len(set(kinds.values())) == 1:
        frame = pd.DataFrame(np.stack([array.to_numpy() for array in arrays]).T, copy=False)
    else:
        frame = pa.table(arrays, names=[*map(str, kinds)]).to_pandas()
        for label in (str(place) for place, kind in kinds.items() if kind == "text"):
            frame[label] = frame[label].mask(frame[label] == "")
    if "float32" in kinds.values() and np.isinf(frame.select_dtypes("float32").to_numpy()).any():
        return None  # it may have overflowed
    return frame, {name: originals[str(place)] for name, place in dialect.kept.items()}, {}


def _cell_by_cell(records: list[list[str]], dialect: Dialect) -> Parsed:
    good, bad = [], {}
    needed = max([*dialect.places, *dialect.kept.values()]) + 1
    for number, record in enumerate(records):
        if len(record) < needed or any(map(str.strip, record[dialect.width :])):
            bad[number] = f"It has {len(record)} cells, not {dialect.width}."
            continue
        values = []
        for place, column in dialect.places.items():
            try:
                label = place + 1 if column.name is None else column.name
                values.append(cells.read(record[place], column.kind, dialect.style, label))
            except dates.MixedOrder:
                raise
            except (ValueError, ArithmeticError, RecursionError) as error:
                name = f"Column {place + 1}" if column.name is None else f"The column {column.name!r}"
                bad[number] = f"{name} holds {record[place][:80]!r}: {error}."
                break
        else:
            good.append(values)
    kinds = [column.kind for column in dialect.places.values()]
    frame = pd.DataFrame({n: cells.column([values[n] for values in good], kind) for n, kind in enumerate(kinds)})
    kept = {
        name: pa.array([record[place] if place < len(record) else None for record in records], pa.string())
        for name, place in dialect.kept.items()
    }
    return frame, kept, bad
