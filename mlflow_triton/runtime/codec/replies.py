"""A worker's reply. Most are one array of numbers, whose JSON is the same each time and need not be made again."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from . import messages

_KEPT = 256
_SMALL_BYTES = 1 << 14
_ARRAY = b'{"predictions":{"$":"ndarray"'
_known: dict[bytes, tuple[np.dtype, tuple[int, ...], str]] = {}


def dumps(result: Any, release: str, binary: bool = True, for_json: bool = False) -> bytes:
    if binary and _is_small_array(result):
        start, padding = _around(result.dtype, result.shape, release)
        return start + result.tobytes() + padding
    return messages.dumps({"predictions": result, "release": release}, binary, result=True, for_json=for_json)


def loads(message: bytes) -> dict[str, Any]:
    if len(message) > 2 * _SMALL_BYTES or not message.startswith(_ARRAY):
        return messages.loads(message)
    text = message.partition(b"\0")[0]
    if known := _known.get(text):
        dtype, shape, release = known
        start = len(text) + messages.ALIGNMENT - len(text) % messages.ALIGNMENT
        return {"predictions": np.ndarray(shape, dtype, message, start).copy(), "release": release}
    reply = messages.loads(message)
    array = reply["predictions"]
    if _is_small_array(array) and "release" in reply and dumps(array, reply["release"]) == message:
        if len(_known) >= _KEPT:
            _known.clear()
        _known[text] = array.dtype, array.shape, reply["release"]
    return reply


def _is_small_array(value: Any) -> bool:
    if type(value) is not np.ndarray or not 0 < value.nbytes <= _SMALL_BYTES:
        return False
    return value.dtype.kind in "biuf" and not value.dtype.metadata and value.flags.c_contiguous


@functools.lru_cache(_KEPT)
def _around(dtype: np.dtype, shape: tuple[int, ...], release: str) -> tuple[bytes, bytes]:
    start, _, padding = messages.encode({"predictions": np.empty(shape, dtype), "release": release})
    return start, padding
