"""The encoding of a column that pandas keeps in Arrow's memory, as an Arrow IPC stream."""

from __future__ import annotations

import base64
import struct
from typing import Any

import numpy as np
import pyarrow as pa

from .. import DataError
from . import zones
from .limits import POINTER_BYTES, Budget

# Fields of the tables in Arrow's Message.fbs.
_MESSAGE_HEADER = 2
_DICTIONARY_DATA, _DICTIONARY_IS_DELTA = 1, 2
_BATCH_COMPRESSION = 3
_REPEATING = ("run_end_encoded", "list_view", "large_list_view", "dense_union", "sparse_union")


def dumps(array: Any) -> str:
    table = pa.table({"": pa.array(array)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return base64.b64encode(sink.getvalue()).decode()


def loads(text: str, budget: Budget) -> Any:
    stream = base64.b64decode(text)
    for message in pa.ipc.MessageReader.open_stream(stream):
        _check_message(message.type, message.metadata.to_pybytes())
    column = pa.ipc.open_stream(stream).read_all().column(0)
    _check_type(column.type)
    column.validate()
    for chunk in column.chunks:
        _spend(chunk, budget)
    column.validate(full=True)
    return column


def _check_message(kind: str, metadata: bytes) -> None:
    """pyarrow would decompress, concatenate or unpickle these before we could look at the result."""
    if kind == "schema":
        if b"arrow.py_extension_type" in metadata:  # pyarrow before 14.0.1 unpickles it
            raise DataError("An Arrow column may not have a pickled type.")
        return
    header = _table(metadata, _field(metadata, _table(metadata, 0), _MESSAGE_HEADER))
    if kind == "dictionary":
        is_delta = _field(metadata, header, _DICTIONARY_IS_DELTA)
        if is_delta and metadata[is_delta]:
            raise DataError("An Arrow column may not have dictionary deltas.")
        header = _table(metadata, _field(metadata, header, _DICTIONARY_DATA))
    if _field(metadata, header, _BATCH_COMPRESSION):
        raise DataError("An Arrow column may not be compressed. Compress the request instead.")


def _table(flatbuffer: bytes, reference: int) -> int:
    return reference + struct.unpack_from("<I", flatbuffer, reference)[0]


def _field(flatbuffer: bytes, table: int, number: int) -> int:
    """Where a field of a FlatBuffers table lies, or 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", flatbuffer, table)[0]
    entry = 4 + 2 * number
    if entry >= struct.unpack_from("<H", flatbuffer, vtable)[0]:
        return 0
    offset = struct.unpack_from("<H", flatbuffer, vtable + entry)[0]
    return table + offset if offset else 0


def _check_type(kind: Any) -> None:
    while isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    is_dictionary = pa.types.is_dictionary(kind)
    if str(kind).startswith(_REPEATING) or (is_dictionary and kind.value_type.num_fields):
        raise DataError(f"An Arrow column of the type {str(kind)[:80]} cannot be sent. Cast it to a plain type.")
    if pa.types.is_timestamp(kind) and kind.tz:
        zones.checked(kind.tz)
    for child in [kind.value_type] if is_dictionary else [kind.field(n).type for n in range(kind.num_fields)]:
        _check_type(child)


def _spend(array: Any, budget: Budget) -> None:
    """Nulls take no room in a stream, and its arrays and string views can all point at the same bytes."""
    while isinstance(array.type, pa.BaseExtensionType):
        array = array.storage
    kind = array.type
    size = len(array) * (1 if pa.types.is_boolean(kind) else POINTER_BYTES)
    children = []
    if pa.types.is_struct(kind):
        children = [array.field(n) for n in range(kind.num_fields)]
    elif pa.types.is_dictionary(kind):
        children = [array.dictionary]
    elif kind.num_fields:
        children = [array.values]
    elif str(kind).endswith("_view") and len(array):
        lengths = np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array))[::4]
        size += int(lengths.sum(dtype=np.int64))
    else:
        size += sum(buffer.size for buffer in array.buffers() if buffer)
    budget.spend(size, "its Arrow column")
    for child in children:
        _spend(child, budget)
