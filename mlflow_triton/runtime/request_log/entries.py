"""Reading a finished request, as the host has passed it on."""

from __future__ import annotations

import functools
import json
from collections.abc import Container
from typing import Any

from .. import BY_COLUMNS, ROWS, DataError, codec, wire
from ..codec import replies


class Tensors(dict):
    """A plain client's tensors by their names. They are joined before they are read, which is slow for one row."""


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
    if len(packed) != 1 or ROWS not in packed:
        return _unpacked(packed), params
    matrix = wire.unpack_array(packed[ROWS])
    return matrix.reshape(matrix.shape[::-1]).T if given.get(BY_COLUMNS) is True else matrix, params


def result_of(reply: dict[str, Any]) -> Any:
    if "tensors" in reply:
        return _unpacked(reply["tensors"])
    return replies.loads(bytes(reply["encoded"]))["predictions"]


def _unpacked(packed: dict[str, Any]) -> Tensors:
    return Tensors({name: wire.unpack_array(each) for name, each in packed.items()})


@functools.lru_cache(maxsize=64)
def _parameters(text: str) -> dict[str, Any]:
    return json.loads(text or "{}")
