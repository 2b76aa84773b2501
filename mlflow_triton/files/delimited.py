"""CSV and TSV. pyarrow parses a tidy block; any other is read cell by cell, to the same values."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from ..runtime import BadInput
from . import cells, columns, dialects, text
from .dialects import Dialect
from .pieces import Piece, Reading, Rows

_MISSING = sorted({form for word in cells.MISSING for form in (word, word.upper(), word.title())} | {"NaN"})


def pieces(file: BinaryIO, reading: Reading, delimiter: str = ",") -> Iterator[Piece]:
    source, wanted = text.chunks(file, reading.max_bytes), columns.of(reading.model)
    start = next(source, b"")
    while start.count(b"\n") < 3 and len(start) <= reading.max_bytes and (more := next(source, b"")):
        start += more
    whole_lines = start[: text.last_line_end(start)] if len(start) >= text.SAMPLE_BYTES // 4 else start
    dialect = dialects.detect(text.as_utf8(whole_lines or start).decode(), wanted, reading, delimiter)
    if dialect is None:
        return
    rest = b"".join(start.split(b"\n", dialect.skipped_lines)[dialect.skipped_lines :])
    last_end = functools.partial(_last_record_end, delimiter=dialect.delimiter + " " * dialect.spaced)
    found = text.blocks(itertools.chain([rest], source), reading.max_bytes, last_end, dialect.skipped_lines + 1)
    for line, block in itertools.chain([next(found, (1, b""))], found):
        yield functools.partial(_parse, block, line, dialect, wanted)


def _open_quote(block: bytes, end: int, delimiter: str) -> int | None:
    """Where the quoted cell starts that is still open at `end`."""
    quoted = re.compile(rb'"(?<![^\n%b]")[^"]*(?:""[^"]*)*("|\Z)' % re.escape(delimiter.encode()))
    last = None
    for last in quoted.finditer(block, 0, end) if b'"' in block else ():  # noqa: B007
        pass
    return last.start() if last and not last[1] else None


def _last_record_end(block: bytes, delimiter: str) -> int:
    end = text.last_line_end(block)
    while (opened := _open_quote(block, end, delimiter)) is not None:
        end = block.rfind(b"\n", 0, opened) + 1
    return end


def _parse(block: bytes, line: int, dialect: Dialect, wanted: columns.Columns) -> Rows:
    block = text.as_utf8(block, line)
    opened = _open_quote(block, len(block), dialect.delimiter + " " * dialect.spaced)
    if opened is not None:
        line += block.count(b"\n", 0, opened)
        raise BadInput(f"The quote that opens at line {line} never closes.")

    @functools.cache
    def slowly() -> tuple[list[dialects.Record], list[str]]:
        return dialects.records(block.decode(), dialect.delimiter, dialect.spaced), block.decode().split("\n")

    def locate(row: int) -> tuple[str, str]:
        (first, last, _), lines = slowly()[0][row], slowly()[1]
        return f"line {line + first - 1}", "\n".join(lines[first - 1 : last])

    values, kept, bad = _with_arrow(block, dialect) or _cell_by_cell([row for *_, row in slowly()[0]], dialect)
    names = [position if each.name is None else each.name for position, each in enumerate(dialect.places.values())]
    frame = values.set_axis(names, axis=1)
    return Rows(len(frame) + len(bad), wanted.shaped(frame), locate, bad, pa.table(kept) if kept else None, dialect)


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
                decimal_point=".,"[dialect.style.decimal_comma],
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
    # An empty row is no record, and pyarrow would give it missing values.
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
                values.append(cells.read(record[place], column.kind, dialect.style))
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
