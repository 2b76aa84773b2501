"""JSON Lines, and JSON files that hold a list of records."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from ..inference import documents
from ..runtime import BadInput, rows
from . import cells, columns, text
from .pieces import Piece, Reading, Rows, too_large

_SPACE = re.compile(r"\s*")
Record = tuple[int, str]
"""Its line and its text."""


def lines(file: BinaryIO, reading: Reading) -> Iterator[Piece]:
    def parse(line: int, block: bytes) -> Rows:
        numbered = enumerate(text.as_utf8(block, line).decode().split("\n"), line)
        return from_records([(f"line {number}", each) for number, each in numbered if each.strip()], reading)

    for line, block in text.blocks(text.chunks(file, reading.max_bytes), reading.max_bytes, text.last_line_end):
        yield functools.partial(parse, line, block)


def document(file: BinaryIO, reading: Reading) -> Iterator[Piece]:
    """A list streams. Any other document, such as {"inputs": ...}, is read whole."""
    blocks = _text_blocks(file, reading.max_bytes)
    held = next(blocks, "")
    if not held.lstrip().startswith("["):
        for block in blocks:
            held += block
            if len(held) > documents.MAX_FILE_BYTES:
                raise BadInput("A JSON object is read whole, and this one is too large. Use JSON Lines.")
        if held.strip():
            yield from _whole(held, reading)
        return
    records: list[tuple[str, str]] = []
    size = 0
    for line, record in _items(held, blocks, reading.max_bytes):
        if records and size + len(record) > reading.max_bytes:
            yield functools.partial(from_records, records, reading)
            records, size = [], 0
        records.append((f"line {line}", record))
        size += len(record)
    yield functools.partial(from_records, records, reading)


def _text_blocks(file: BinaryIO, size: int) -> Iterator[str]:
    held = b""
    for data in text.chunks(file, size):
        held += data
        end = len(held.rstrip(bytes(range(128, 256))))  # not within a character
        yield text.as_utf8(held[:end]).decode()
        held = held[end:]
    yield text.as_utf8(held).decode()


def _items(held: str, blocks: Iterator[str], max_bytes: int) -> Iterator[Record]:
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
            more = next(blocks, None) if len(held) - start <= max_bytes else None
            if more is not None:
                held, position = held[position:] + more, 0
                continue
            line += held.count("\n", position, start)
            if len(held) - start > max_bytes and getattr(error, "pos", len(held)) > start + max_bytes // 2:
                raise too_large(f"line {line}", max_bytes) from error
            raise BadInput(f"The record at line {line} is not valid JSON: {getattr(error, 'msg', error)}.") from error
        if end > start:
            yield line + held.count("\n", position, start), held[start:end]
        line += held.count("\n", position, after)
        position, first = after + 1, False
        if held[after] == "]":
            if held[position:].strip() or any(map(str.strip, blocks)):
                raise BadInput(f"More follows the list that ends at line {line}. For JSON Lines, name the file .jsonl.")
            return


def _whole(content: str, reading: Reading) -> Iterator[Piece]:
    try:
        loaded = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"It is not valid JSON: {error}. For JSON Lines, name the file .jsonl.") from error
    listed = [
        loaded[key] for key in ("dataframe_records", "instances") if isinstance(loaded, dict) and list(loaded) == [key]
    ]
    if listed and isinstance(listed[0], list):
        records = [(f"record {number}", json.dumps(each)) for number, each in enumerate(listed[0], 1)]
        yield functools.partial(from_records, records, reading)
        return
    data, params = documents.interpret(loaded, reading.model)
    if params or reading.keep:
        raise BadInput("--keep needs a list of records, and params are given with --params.")
    yield lambda: Rows(rows.count(data) or 1, data, lambda row: (f"record {row + 1}", ""))


def from_records(records: list[tuple[str, str]], reading: Reading) -> Rows:
    """`records` are the place and the JSON text of each."""
    wanted, style = columns.of(reading.model), cells.Style(date_format=reading.date_format)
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
                raise BadInput("--keep needs records with named fields.")
            good.append(value)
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
    record: dict[str, Any], wanted: columns.Columns, matched: Any, style: cells.Style, reading: Reading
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
                value = cells.read(value, column.kind, style)
            except ValueError as error:
                raise BadInput(f"The field {list(record)[place]!r} holds {value[:80]!r}: {error}.") from error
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
