"""Triton's tensor types, and arrays as the bytes that Triton reads and writes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ..runtime import casts

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")


def datatype_of(dtype: np.dtype) -> str | None:
    return "BYTES" if dtype.kind in "OSUT" else _DATATYPES.get(dtype.newbyteorder("="), _DATATYPES.get(dtype))


@dataclass(slots=True)
class Tensor:
    name: str
    datatype: str
    shape: Sequence[int]
    parts: list[Any]
    """Its bytes, in buffers that may share memory with the caller's array."""
    region: dict[str, Any] | None = None
    """Where in shared memory the bytes are instead."""

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


def from_array(name: str, datatype: str, array: np.ndarray) -> Tensor:
    """`array` must already have the tensor's type, unless that is BYTES."""
    if datatype == "BYTES":
        return Tensor(name, datatype, array.shape, [_pack_strings(array, name)])
    return Tensor(name, datatype, array.shape, [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data])


def from_message(name: str, parts: list[Any]) -> Tensor:
    """One BYTES element of shape [1, 1], without joining its buffers."""
    return Tensor(name, "BYTES", (1, 1), [_LENGTH.pack(sum(map(len, parts))), *parts])


def _pack_strings(array: np.ndarray, name: str) -> bytes:
    parts = []
    for position, value in enumerate(array.ravel().tolist()):
        try:
            data = value if isinstance(value, (bytes, bytearray)) else str.encode(value)
        except (TypeError, UnicodeError):
            casts.refuse_at(array, position, name, "BYTES")
        parts += [_LENGTH.pack(len(data)), data]
    return b"".join(parts)


def to_array(datatype: str, shape: Sequence[int], data: Any) -> np.ndarray:
    """A writable array, which shares memory with `data` if that is writable."""
    if datatype == "BYTES":
        return _unpack_strings(memoryview(data)).reshape(shape)
    array = np.frombuffer(data, DTYPES[datatype]).reshape(shape)
    return array if array.flags.writeable and array.flags.aligned else array.copy()


def _unpack_strings(view: memoryview) -> np.ndarray:
    values, position = [], 0
    while position < len(view):
        start = position + 4
        position = start + _LENGTH.unpack_from(view, position)[0]
        values.append(bytes(view[start:position]))
    if position != len(view):
        raise ValueError("a string runs past the end of its tensor")
    return np.fromiter(values, object, len(values))
