"""Parquet files."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ..inference.results import jsonable
from ..runtime import BadInput
from . import columns
from .pieces import Piece, Reading, Rows


def pieces(file: BinaryIO, reading: Reading) -> Iterator[Piece]:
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
        first, step = 0, _rows_per_piece(parquet.metadata, reading.max_bytes)
        for batch in parquet.iter_batches(
            step, columns=list({**used, **dict.fromkeys(keep.values())}), use_threads=False
        ):
            yield functools.partial(_rows, batch, first, used, keep, wanted)
            first += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"It is not a readable Parquet file: {error}") from error


def _rows_per_piece(metadata: Any, max_bytes: int) -> int:
    stored = sum(metadata.row_group(number).total_byte_size for number in range(metadata.num_row_groups))
    return max(1, int(max_bytes / max(stored / max(metadata.num_rows, 1), 8 * metadata.num_columns)))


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
    batch: Any, first: int, used: dict[str, columns.Column], keep: dict[str, str], wanted: columns.Columns
) -> Rows:
    def locate(row: int) -> tuple[str, str]:
        return f"row {first + row + 1}", json.dumps(jsonable(batch.slice(row, 1).to_pylist()[0]))

    frame = to_frame([batch[name] for name in used], list(used.values()))
    kept = pa.table({name: batch[stored] for name, stored in keep.items()}) if keep else None
    return Rows(len(batch), wanted.shaped(frame), locate, kept=kept)
