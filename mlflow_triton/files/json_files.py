"""JSON Lines, and JSON files that hold a list of records."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from ..inference import json_requests
from ..runtime import DataError, rows
from . import cells, columns, dates
from .chunks import SMALL_TEXT_BYTES, Chunk, ReadOptions, Rows, check_unpacked, too_large
from .lines import blocks, chunks, last_line_end

_SPACE = re.compile(r"\s*")
Record = tuple[int, str]
"""Its line and its text."""


def lines(file: BinaryIO, reading: ReadOptions) -> Iterator[Chunk]:
    def parse(line: int, block: bytes) -> Rows:
        numbered = enumerate(block.decode().split("\n"), line)
        return from_records([(f"line {number}", each) for number, each in numbered if each.strip()], reading)

    for line, block in blocks(chunks(file, reading), reading, last_line_end):
        yield functools.partial(parse, line, block)


def document(file: BinaryIO, reading: ReadOptions) -> Iterator[Chunk]:
    """A list streams. Any other document, such as {"inputs": ...}, is read whole."""
    source = (data.decode() for data in chunks(file, reading))
    start = next(source, "")
    if start.lstrip().startswith("["):
        items = _items(start, source, reading.max_bytes)
        yield from _in_pieces(((f"line {line}", record) for line, record in items), reading)
    elif (content := whole_text(itertools.chain([start], source), reading)).strip():
        yield from _whole(content, reading)


def whole_text(source: Iterable[str], reading: ReadOptions) -> str:
    parts, size = [], 0
    for part in source:
        parts.append(part)
        size += len(part)
        check_unpacked(size, reading.packed_bytes or size, SMALL_TEXT_BYTES)
        if size > json_requests.MAX_FILE_BYTES:
            raise DataError("It has to be read whole, and it is too large for that. Use JSON Lines.")
    return "".join(parts)


def _in_pieces(records: Iterable[tuple[str, str]], reading: ReadOptions) -> Iterator[Chunk]:
    group: list[tuple[str, str]] = []
    size = 0
    for place, record in records:
        if group and (size + len(record) > reading.max_bytes or len(group) == reading.max_records):
            yield functools.partial(from_records, group, reading)
            group, size = [], 0
        group.append((place, record))
        size += len(record)
    yield functools.partial(from_records, group, reading)


def _items(held: str, source: Iterator[str], max_bytes: int) -> Iterator[Record]:
    """The json module parses each item. Unlike ijson, it reads the NaN that Python writes, and gives positions."""
    decode, position = json.JSONDecoder().raw_decode, held.index("[") + 1
    line, first = 1 + held.count("\n", 0, position), True
    while True:
        start = _SPACE.match(held, position).end()  # type: ignore[union-attr]
        try:
            if first and held[start] == "]":
                end = after = start
            else:
                end = decode(held, start)[1]
                after = _SPACE.match(held, end).end()  # type: ignore[union-attr]
            if held[after] not in ",]":
                raise ValueError("a comma is missing")
        except (ValueError, IndexError, RecursionError) as error:
            more = next(source, None) if len(held) - start <= max_bytes else None
            if more is not None:
                held, position = held[position:] + more, 0
                continue
            line += held.count("\n", position, start)
            if len(held) - start > max_bytes and getattr(error, "pos", len(held)) > start + max_bytes // 2:
                raise too_large(f"line {line}", max_bytes) from error
            raise DataError(f"The record at line {line} is not valid JSON: {getattr(error, 'msg', error)}.") from error
        if end > start:
            yield line + held.count("\n", position, start), held[start:end]
        line += held.count("\n", position, after)
        position, first = after + 1, False
        if held[after] == "]":
            if held[position:].strip() or any(map(str.strip, source)):
                raise DataError(
                    f"More follows the list that ends at line {line}. For JSON Lines, name the file .jsonl."
                )
            return


def _whole(content: str, reading: ReadOptions) -> Iterator[Chunk]:
    try:
        loaded = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"It is not valid JSON: {error}. For JSON Lines, name the file .jsonl.") from error
    listed = [
        loaded[key] for key in ("dataframe_records", "instances") if isinstance(loaded, dict) and list(loaded) == [key]
    ]
    if listed and isinstance(listed[0], list):
        records = ((f"record {number}", json.dumps(each)) for number, each in enumerate(listed[0], 1))
        yield from _in_pieces(records, reading)
        return
    data, params = json_requests.interpret(loaded, reading.model)
    if params or reading.keep:
        raise DataError("--keep needs a list of records, and params are given with --params.")
    yield lambda: Rows(rows.count(data) or 1, data, lambda row: (f"record {row + 1}", ""))


def from_records(records: list[tuple[str, str]], reading: ReadOptions) -> Rows:
    """`records` are the place and the JSON text of each."""
    wanted, style = columns.of(reading.model), cells.Style(False, reading.date_format, reading.date_order)
    matched = functools.cache(lambda keys: columns.match(wanted, keys, reading.keep))
    good, bad = [], {}
    kept: dict[str, list[Any]] = {name: [] for name in reading.keep}
    for number, (_, content) in enumerate(records):
        ids: dict[str, Any] = {}
        try:
            value = json.loads(content)
            if isinstance(value, dict):
                ids = {name: value[key] for name in reading.keep for key in value if columns.find(name, [key]) == 0}
                value = _features(value, wanted, matched, style, reading)
            elif reading.keep:
                raise DataError("--keep needs records with named fields.")
            good.append(value)
        except dates.MixedOrder:
            raise
        except (ValueError, ArithmeticError, RecursionError) as error:
            bad[number] = (
                f"It is not valid JSON: {error.msg}." if isinstance(error, json.JSONDecodeError) else str(error)
            )
        for name, values in kept.items():
            values.append(ids.get(name))
    table = pa.table({name: _kept_column(values) for name, values in kept.items()}) if kept else None
    return Rows(len(records), Records(good), records.__getitem__, bad, table)


class Records(list[Any]):
    """JSON values, which are typed only when sent: a bad one is then found like any other bad record."""


def _features(
    record: dict[str, Any], wanted: columns.Columns, matched: Any, style: cells.Style, reading: ReadOptions
) -> Any:
    if wanted.matrix and wanted.key in record:
        return {wanted.key: record[wanted.key]}
    if not wanted.named and not wanted.matrix and (not wanted.each or wanted.each[0].kind == "json"):
        return {key: item for key, item in record.items() if columns.find(key, reading.keep) is None}
    values, features = list(record.values()), {}
    for position, (place, column) in enumerate(matched(tuple(record))[0].items()):
        value = values[place]
        if isinstance(value, str) and column.kind not in ("text", "json", "binary"):
            try:
                value = cells.read(value, column.kind, style, position + 1 if column.name is None else column.name)
            except dates.MixedOrder:
                raise
            except ValueError as error:
                raise DataError(f"The field {list(record)[place]!r} holds {value[:80]!r}: {error}.") from error
        features[position if column.name is None else column.name] = value
    if wanted.named:
        return features
    return features[0] if len(features) == 1 and not wanted.matrix else list(features.values())


def _kept_column(values: list[Any]) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    try:
        if len(kinds) < 2:
            return pa.array(values)
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array([each if each is None or isinstance(each, str) else json.dumps(each) for each in values])
