"""Arrays as the bytes that Triton reads and writes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..schema import DTYPES
from . import strings

_COPY_UP_TO_BYTES = 1 << 14  # that is quicker than making a view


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
    if array.nbytes <= _COPY_UP_TO_BYTES:
        return Tensor(name, datatype, array.shape, [array.tobytes()])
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
