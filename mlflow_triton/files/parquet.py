"""Parquet files."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ..inference.results import dumps, jsonable
from ..runtime import DataError
from . import columns
from .chunks import MAX_RATIO, SMALL_ARRAY_BYTES, Chunk, ReadOptions, Rows, grouped

MAX_LIST_RATIO = 1000
_CAUTIOUS_ROWS = 64
_STREAMING = {"buffer_size": 1 << 18, "pre_buffer": False}


def read_chunks(file: BinaryIO, options: ReadOptions) -> Iterator[Chunk]:
    wanted = columns.of(options.model)

    def parse(table: pa.Table, size: int, first_row: int) -> Rows:
        def locate(row: int) -> tuple[str, str]:
            return f"row {first_row + row}", dumps(jsonable(table.slice(row, 1).to_pylist()[0]))

        frame = to_frame([table[header[position]] for position in used], list(used.values()))
        kept_table = pa.table({name: table[header[position]] for name, position in kept.items()}) if kept else None
        return Rows(len(table), wanted.model_input(frame), locate, kept=kept_table, unpacked_bytes=size)

    try:
        parquet = pyarrow.parquet.ParquetFile(file, **_STREAMING)
        schema = parquet.schema_arrow
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        header = [name for name in schema.names if wanted.named or name not in index or name in options.keep]
        features = [name for name in header if name not in options.keep]
        if len(features) == 1 and pa.types.is_nested(schema.field(features[0]).type):
            wanted = wanted.for_lists()
        used, kept = columns.match(wanted, header, options.keep)
        names = list(dict.fromkeys(header[position] for position in [*used, *kept.values()]))
        batches = _small_batches(file, parquet, names, options.max_bytes)
        first_row = 1
        for group in filter(None, grouped(batches, lambda sized: sized[1], options.max_bytes, sys.maxsize)):
            table = pa.Table.from_batches([batch for batch, _ in group])
            yield functools.partial(parse, table, sum(size for _, size in group), first_row)
            first_row += len(table)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"It is not a readable Parquet file: {error}") from error


def size_in_memory(file: BinaryIO) -> int:
    """An upper bound for the whole file, from its metadata and its dictionaries."""
    parquet = pyarrow.parquet.ParquetFile(file, **_STREAMING)
    metadata, names = parquet.metadata, parquet.schema_arrow.names
    return sum(
        metadata.row_group(group).num_rows * _row_bytes(file, metadata, group, names, SMALL_ARRAY_BYTES)
        for group in range(parquet.num_row_groups)
    )


def _small_batches(file: BinaryIO, parquet: Any, names: list[str], max_bytes: int) -> Iterator[tuple[Any, int]]:
    """Batches that fit a chunk whatever they hold, each with its size in memory."""
    for group in range(parquet.num_row_groups):
        row_bytes = _row_bytes(file, parquet.metadata, group, names, max_bytes)
        for batch in parquet.iter_batches(max(1, max_bytes // row_bytes), [group], names, use_threads=False):
            # Categories are small until they are spelt out for the model.
            has_categories = any("dictionary<" in str(arrow_type) for arrow_type in batch.schema.types)
            yield batch, len(batch) * row_bytes if has_categories else max(batch.nbytes, 8 * len(batch) * len(names))


def _row_bytes(file: BinaryIO, metadata: Any, group: int, names: list[str], max_bytes: int) -> int:
    """How large a row of this group may be in memory. Its stored size says little: a repeated value is stored once."""
    stored = metadata.row_group(group)
    total = 0
    wanted = set(names)
    for number in range(stored.num_columns):
        column = stored.column(number)
        path = column.path_in_schema
        if wanted.isdisjoint(itertools.accumulate(path.split("."), "{}.{}".format)):
            continue
        width = max(8, metadata.schema.column(number).length or 0)
        is_huge = column.num_values * width > max(SMALL_ARRAY_BYTES, MAX_LIST_RATIO * column.total_compressed_size)
        if is_huge and column.num_values > stored.num_rows:  # one row may hold them all
            raise DataError(f"The lists in {path!r} unpack to over {MAX_LIST_RATIO:,} times their size.")
        if column.physical_type == "BYTE_ARRAY":
            is_dense = column.total_uncompressed_size > max(max_bytes, MAX_RATIO * column.total_compressed_size)
            if is_dense or any(each.startswith("DELTA") for each in column.encodings):
                width = max(width, min(column.total_uncompressed_size, max_bytes // _CAUTIOUS_ROWS))
            elif column.has_dictionary_page:
                width = max(width, _longest_in_dictionary(file, metadata, group, path))
        total += max(column.num_values * width, column.total_uncompressed_size)
    return max(1, total // max(stored.num_rows, 1))


def _longest_in_dictionary(file: BinaryIO, metadata: Any, group: int, path: str) -> int:
    """The first value that is read comes with its whole dictionary."""
    parquet = pyarrow.parquet.ParquetFile(file, metadata=metadata, read_dictionary=[path], **_STREAMING)
    for batch in parquet.iter_batches(_CAUTIOUS_ROWS, [group], [path], use_threads=False):
        values = batch[0]
        while pa.types.is_nested(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        if not pa.types.is_dictionary(values.type):  # decimals, for one
            return 0
        if len(values.dictionary):
            return pc.max(pc.binary_length(values.dictionary)).as_py()
    return 0


def to_frame(arrays: list[Any], wanted: list[columns.Column]) -> pd.DataFrame:
    """Arrow columns as the frame that the model takes."""
    names = columns.labels(wanted)
    if len({array.type for array in arrays}) == 1 and pa.types.is_floating(arrays[0].type):
        matrix = np.stack([array.to_numpy(zero_copy_only=False) for array in arrays]).T
        return pd.DataFrame(matrix, columns=names, copy=False)
    converted = {}
    for name, array, column in zip(names, arrays, wanted):
        if pa.types.is_dictionary(array.type) and column.type:
            array = array.cast(array.type.value_type)
        if pa.types.is_timestamp(array.type) and column.type == "datetime":
            array = array.cast(pa.timestamp(array.type.unit))  # in UTC: MLflow's datetime has no zone
        if pa.types.is_map(array.type):
            converted[name] = pd.Series([None if row is None else dict(row) for row in array.to_pylist()], dtype=object)
        elif pa.types.is_nested(array.type):
            converted[name] = pd.Series(array.to_pylist(), dtype=object)
        else:
            converted[name] = array.to_pandas(date_as_object=False)
    return pd.DataFrame(converted)
