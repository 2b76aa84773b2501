"""Parquet files."""

from __future__ import annotations

import functools
import itertools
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
from .chunks import MAX_RATIO, SMALL_ARRAY_BYTES, Chunk, ReadOptions, Rows

MAX_LIST_RATIO = 1000
_CAUTIOUS_ROWS = 64


def pieces(file: BinaryIO, reading: ReadOptions) -> Iterator[Chunk]:
    try:
        parquet, wanted = (
            pyarrow.parquet.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False),
            columns.of(reading.model),
        )
        index = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        header = [
            name for name in parquet.schema_arrow.names if wanted.named or name not in index or name in reading.keep
        ]
        features = [name for name in header if name not in reading.keep]
        if len(features) == 1 and pa.types.is_nested(parquet.schema_arrow.field(features[0]).type):
            wanted = wanted.for_lists()
        places, kept = columns.match(wanted, header, reading.keep)
        used = {header[place]: column for place, column in places.items()}
        keep = {name: header[place] for name, place in kept.items()}
        first = 0
        for table, size in _tables(file, parquet, list({**used, **dict.fromkeys(keep.values())}), reading.max_bytes):
            yield functools.partial(_rows, table, size, first, used, keep, wanted)
            first += len(table)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"It is not a readable Parquet file: {error}") from error


def _tables(file: BinaryIO, parquet: Any, names: list[str], max_bytes: int) -> Iterator[tuple[pa.Table, int]]:
    """Batches that are small enough whatever they hold, joined up to `max_bytes`. Each comes with its size."""
    held: list[Any] = []
    size = 0
    for group in range(parquet.num_row_groups):
        row_bytes = _row_bytes(file, parquet.metadata, group, names, max_bytes)
        for batch in parquet.iter_batches(max(1, max_bytes // row_bytes), [group], names, use_threads=False):
            # Categories are small until they are spelt out for the model.
            has_categories = any("dictionary<" in str(kind) for kind in batch.schema.types)
            own = len(batch) * row_bytes if has_categories else max(batch.nbytes, 8 * len(batch) * len(names))
            if held and size + own > max_bytes:
                yield pa.Table.from_batches(held), size
                held, size = [], 0
            held.append(batch)
            size += own
    if held:
        yield pa.Table.from_batches(held), size


def _row_bytes(file: BinaryIO, metadata: Any, group: int, names: list[str], max_bytes: int) -> int:
    """How large a row of this group may be in memory. Its stored size says little: a repeated value is stored once."""
    stored, total = metadata.row_group(group), 0
    wanted = set(names)
    for number in range(stored.num_columns):
        chunk = stored.column(number)
        path = chunk.path_in_schema
        if wanted.isdisjoint(itertools.accumulate(path.split("."), "{}.{}".format)):
            continue
        width = max(8, metadata.schema.column(number).length or 0)
        is_huge = chunk.num_values * width > max(SMALL_ARRAY_BYTES, MAX_LIST_RATIO * chunk.total_compressed_size)
        if is_huge and chunk.num_values > stored.num_rows:  # one row may hold them all
            raise DataError(f"The lists in {path!r} unpack to over {MAX_LIST_RATIO:,} times their size.")
        if chunk.physical_type == "BYTE_ARRAY":
            is_dense = chunk.total_uncompressed_size > max(max_bytes, MAX_RATIO * chunk.total_compressed_size)
            if is_dense or any(each.startswith("DELTA") for each in chunk.encodings):
                width = max(width, min(chunk.total_uncompressed_size, max_bytes // _CAUTIOUS_ROWS))
            elif chunk.has_dictionary_page:
                width = max(width, _longest_in_dictionary(file, metadata, group, path))
        total += max(chunk.num_values * width, chunk.total_uncompressed_size)
    return max(1, total // max(stored.num_rows, 1))


def _longest_in_dictionary(file: BinaryIO, metadata: Any, group: int, path: str) -> int:
    """The first value that is read comes with its whole dictionary."""
    parquet = pyarrow.parquet.ParquetFile(
        file, metadata=metadata, read_dictionary=[path], buffer_size=1 << 18, pre_buffer=False
    )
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
    names = [position if each.name is None else each.name for position, each in enumerate(wanted)]
    if len({array.type for array in arrays}) == 1 and pa.types.is_floating(arrays[0].type):
        return pd.DataFrame(
            np.stack([array.to_numpy(zero_copy_only=False) for array in arrays]).T, columns=names, copy=False
        )
    converted = {}
    for name, array, column in zip(names, arrays, wanted):
        if pa.types.is_dictionary(array.type) and column.kind:
            array = array.cast(array.type.value_type)
        if pa.types.is_timestamp(array.type) and column.kind == "datetime":
            array = array.cast(pa.timestamp(array.type.unit))  # in UTC: MLflow's datetime has no zone
        if pa.types.is_nested(array.type):
            cells = array.to_pylist()
            cells = [cell if cell is None else dict(cell) for cell in cells] if pa.types.is_map(array.type) else cells
            converted[name] = pd.Series(cells, dtype=object)
        else:
            converted[name] = array.to_pandas(date_as_object=False)
    return pd.DataFrame(converted)


def _rows(
    batch: pa.Table,
    size: int,
    first: int,
    used: dict[str, columns.Column],
    keep: dict[str, str],
    wanted: columns.Columns,
) -> Rows:
    def locate(row: int) -> tuple[str, str]:
        return f"row {first + row + 1}", dumps(jsonable(batch.slice(row, 1).to_pylist()[0]))

    frame = to_frame([batch[name] for name in used], list(used.values()))
    kept = pa.table({name: batch[stored] for name, stored in keep.items()}) if keep else None
    return Rows(len(batch), wanted.shaped(frame), locate, kept=kept, unpacked_bytes=size)
