"""JSON Lines, and JSON files that hold a list of records."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from ..inference import json_requests
from ..runtime import DataError, rows
from . import cells, columns, dates, lines
from .chunks import SMALL_TEXT_BYTES, Chunk, ReadOptions, Rows, check_unpacked, grouped, too_large

_NOT_SPACE = re.compile(r"\S")
JsonRecord = tuple[str, str]
"""Its location, such as "line 7", and its text."""


class JsonValues(list[Any]):
    """Parsed records, which are typed only when sent: a bad one is then found like any other bad record."""


def read_lines(file: BinaryIO, options: ReadOptions) -> Iterator[Chunk]:
    def parse(line: int, block: bytes) -> Rows:
        numbered = enumerate(block.decode().split("\n"), line)
        return parse_records([(f"line {number}", text) for number, text in numbered if text.strip()], options)

    for line, block in lines.blocks(lines.normalised(file, options), options, lines.last_line_end):
        yield functools.partial(parse, line, block)


def read_document(file: BinaryIO, options: ReadOptions) -> Iterator[Chunk]:
    """A list is streamed. Any other document, such as {"inputs": ...}, is read whole."""
    source = (data.decode() for data in lines.normalised(file, options))
    start = next(source, "")
    if start.lstrip().startswith("["):
        yield from _in_chunks(_list_items(start, source, options.max_bytes), options)
        return
    content = whole_text(itertools.chain([start], source), options)
    if content.strip():
        yield from _whole_document(content, options)


def whole_text(source: Iterable[str], options: ReadOptions) -> str:
    parts = []
    size = 0
    for part in source:
        parts.append(part)
        size += len(part)
        check_unpacked(size, options.packed_bytes or size, SMALL_TEXT_BYTES)
        if size > json_requests.MAX_FILE_BYTES:
            raise DataError("It has to be read whole, and it is too large for that. Use JSON Lines.")
    return "".join(parts)


def _in_chunks(records: Iterable[JsonRecord], options: ReadOptions) -> Iterator[Chunk]:
    for group in grouped(records, lambda record: len(record[1]), options.max_bytes, options.max_records):
        yield functools.partial(parse_records, group, options)


def _after_spaces(text: str, position: int) -> int:
    found = _NOT_SPACE.search(text, position)
    return found.start() if found else len(text)


def _list_items(held: str, source: Iterator[str], max_bytes: int) -> Iterator[JsonRecord]:
    """The json module parses each item. Unlike ijson, it reads the NaN that Python writes, and gives positions."""
    decode = json.JSONDecoder().raw_decode
    position = held.index("[") + 1
    line = 1 + held.count("\n", 0, position)
    is_first = True
    while True:
        start = _after_spaces(held, position)
        try:
            end = start if is_first and held[start] == "]" else decode(held, start)[1]
            separator = _after_spaces(held, end)
            if held[separator] not in ",]":
                raise ValueError("a comma is missing")
        except (ValueError, IndexError, RecursionError) as error:
            more = next(source, None) if len(held) - start <= max_bytes else None
            if more is not None:  # the item may only have been cut short
                held = held[position:] + more
                position = 0
                continue
            line += held.count("\n", position, start)
            if len(held) - start > max_bytes and getattr(error, "pos", len(held)) > start + max_bytes // 2:
                raise too_large(f"line {line}", max_bytes) from error
            raise DataError(f"The record at line {line} is not valid JSON: {getattr(error, 'msg', error)}.") from error
        line += held.count("\n", position, start)
        if end > start:
            yield f"line {line}", held[start:end]
        line += held.count("\n", start, separator)
        position = separator + 1
        is_first = False
        if held[separator] == "]":
            break
    if held[position:].strip() or any(map(str.strip, source)):
        raise DataError(f"More follows the list that ends at line {line}. For JSON Lines, name the file .jsonl.")


def _whole_document(content: str, options: ReadOptions) -> Iterator[Chunk]:
    try:
        loaded = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"It is not valid JSON: {error}. For JSON Lines, name the file .jsonl.") from error
    match loaded:
        case {"dataframe_records": list(items)} | {"instances": list(items)} if len(loaded) == 1:
            yield from _in_chunks(((f"record {n}", json.dumps(item)) for n, item in enumerate(items, 1)), options)
        case _:
            data, params = json_requests.interpret(loaded, options.model)
            if params or options.keep:
                raise DataError("--keep needs a list of records, and params are given with --params.")
            yield lambda: Rows(rows.count(data) or 1, data, lambda row: (f"record {row + 1}", ""))


def parse_records(records: list[JsonRecord], options: ReadOptions) -> Rows:
    wanted = columns.of(options.model)
    style = cells.Style(date_format=options.date_format, date_order=options.date_order)
    used_columns = functools.cache(lambda keys: columns.match(wanted, keys, options.keep)[0])
    takes_objects = not (wanted.named or wanted.matrix_type) and (
        not wanted.declared or wanted.declared[0].type == "json"
    )

    def features(record: dict[str, Any]) -> Any:
        if wanted.matrix_type and wanted.matrix_name in record:
            return {wanted.matrix_name: record[wanted.matrix_name]}
        if takes_objects:
            return {key: item for key, item in record.items() if columns.find(key, options.keep) is None}
        fields = _typed_fields(record, used_columns(tuple(record)), style)
        if wanted.named:
            return fields
        return fields[0] if len(fields) == 1 and not wanted.matrix_type else list(fields.values())

    good = JsonValues()
    bad = {}
    kept: dict[str, list[Any]] = {name: [None] * len(records) for name in options.keep}
    for number, (_, content) in enumerate(records):
        try:
            value = json.loads(content)
            if isinstance(value, dict):
                for name, key in itertools.product(options.keep, value):
                    if columns.positions_of(name, [key]):
                        kept[name][number] = value[key]
                value = features(value)
            elif options.keep:
                raise DataError("--keep needs records with named fields.")
            good.append(value)
        except dates.MixedOrder:
            raise
        except json.JSONDecodeError as error:
            bad[number] = f"It is not valid JSON: {error.msg}."
            if content.strip() in ("[", "{"):
                bad[number] += " If the file is one JSON document, name it .json."
        except (ValueError, ArithmeticError, RecursionError) as error:
            bad[number] = str(error)
    table = pa.table({name: _kept_column(values) for name, values in kept.items()}) if kept else None
    return Rows(len(records), good, records.__getitem__, bad, table)


def _typed_fields(record: dict[str, Any], used: dict[int, columns.Column], style: cells.Style) -> dict[Any, Any]:
    """The model's fields of a record. A number or a date that is written as a string is read like a CSV cell."""
    values = list(record.values())
    fields = {}
    for number, (position, column) in enumerate(used.items()):
        value = values[position]
        if isinstance(value, str) and column.type not in cells.TEXT_TYPES:
            try:
                value = cells.read(value, column.type, style, column.label(number + 1))
            except dates.MixedOrder:
                raise
            except ValueError as error:
                raise DataError(f"The field {list(record)[position]!r} holds {value[:80]!r}: {error}.") from error
        fields[column.label(number)] = value
    return fields


def _kept_column(values: list[Any]) -> Any:
    """Values that have no one type in Arrow become text."""
    if len({type(value) for value in values if value is not None}) < 2:
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    return pa.array([value if value is None or isinstance(value, str) else json.dumps(value) for value in values])
