"""Reading a finished request, as the host has passed it on."""

from __future__ import annotations

import functools
import json
from collections.abc import Container
from typing import Any

import numpy as np

from .. import BY_COLUMNS, ROWS, DataError, codec, wire
from ..codec import replies


class Tensors:
    """Tensors as they came over the wire. They are joined before they are read, which is slow for one row."""

    __slots__ = ("count", "key", "packed")

    def __init__(self, packed: dict[str, Any]) -> None:
        self.packed = packed
        self.key = tuple([(name, dtype, shape[1:]) for name, (dtype, shape, _) in packed.items()])
        counts = {shape[0] for _, shape, _ in packed.values()}
        self.count = counts.pop() if len(counts) == 1 else None


def joined(values: list[Tensors]) -> dict[str, np.ndarray]:
    """The arrays of tensors that have the same key."""
    arrays = {}
    for name, dtype, row_shape in values[0].key:
        parts = [value.packed[name] for value in values]
        count = sum([shape[0] for _, shape, _ in parts])
        if dtype == "O":
            data: Any = [cell for _, _, cells in parts for cell in cells]
        else:
            data = b"".join([data for _, _, data in parts])
        arrays[name] = wire.unpack_array((dtype, (count, *row_shape), data))
    return arrays


def request_of(message: dict[str, Any], param_names: Container[str]) -> tuple[Any, Any]:
    """The data and the params. A request that cannot be read is given as its bytes."""
    if "encoded" in message:
        encoded = wire.unpack_bytes(message["encoded"])
        try:
            body = codec.loads(encoded, hinted=())
            return body["data"], body.get("params")
        except (DataError, LookupError, TypeError, ValueError, AttributeError):
            return bytes(encoded), None
    given = _parameters(message["parameters"])
    params = {name: value for name, value in given.items() if name in param_names} if param_names else None
    packed = message["tensors"]
    if given.get(BY_COLUMNS) is True and packed.keys() == {ROWS}:
        matrix = wire.unpack_array(packed[ROWS])
        return matrix.reshape(matrix.shape[::-1]).T, params
    return Tensors(packed), params


def result_of(reply: dict[str, Any]) -> Any:
    if "tensors" in reply:
        return Tensors(reply["tensors"])
    return replies.loads(bytes(reply["encoded"]))["predictions"]


@functools.lru_cache(maxsize=64)
def _parameters(text: str) -> dict[str, Any]:
    return json.loads(text or "{}")
