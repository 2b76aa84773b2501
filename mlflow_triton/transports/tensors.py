"""Triton's tensor types, and arrays as the bytes that Triton reads and writes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from . import strings

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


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
        return Tensor(name, datatype, array.shape, [strings.pack(array, name)])
    return Tensor(name, datatype, array.shape, [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data])


def from_message(name: str, parts: list[Any]) -> Tensor:
    """One BYTES element of shape [1, 1], without joining its buffers."""
    return Tensor(name, "BYTES", (1, 1), [strings.LENGTH.pack(sum(map(len, parts))), *parts])


def to_array(datatype: str, shape: Sequence[int], data: Any) -> np.ndarray:
    """A writable array, which shares memory with `data` if that is writable."""
    if datatype == "BYTES":
        return strings.unpack(memoryview(data), math.prod(shape)).reshape(shape)
    array = np.frombuffer(data, DTYPES[datatype]).reshape(shape)
    return array if array.flags.writeable and array.flags.aligned else array.copy()
