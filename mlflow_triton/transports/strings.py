"""BYTES tensors: each element is its length in four bytes, then its bytes."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..runtime import casts

LENGTH = struct.Struct("<I")
_VECTORISE_FROM = 128


def pack(array: np.ndarray, name: str) -> Any:
    values = array.ravel()
    packed = _pack_with_arrow(values) if len(values) >= _VECTORISE_FROM else None
    if packed is not None:
        return packed
    parts = []
    for position, value in enumerate(values.tolist()):
        try:
            data = value if isinstance(value, (bytes, bytearray)) else str.encode(value)
        except (TypeError, UnicodeError):
            casts.refuse_at(array, position, name, "BYTES")
        parts += [LENGTH.pack(len(data)), data]
    return b"".join(parts)


def _pack_with_arrow(values: np.ndarray) -> Any:
    """None if an element is not text. The plain loop then names it."""
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        texts = pa.array(values, pa.large_binary())
    except (pa.ArrowException, UnicodeError):
        return None
    if texts.null_count or not isinstance(texts, pa.Array):
        return None
    lengths = pa.py_buffer(pc.binary_length(texts).to_numpy().astype("<u4"))
    prefixes = pa.Array.from_buffers(pa.binary(4), len(texts), [None, lengths]).cast(pa.large_binary())
    joined = pc.binary_join_element_wise(prefixes, texts, pa.scalar(b"", pa.large_binary()))
    end = np.frombuffer(joined.buffers()[1], np.int64)[len(joined)]
    return np.frombuffer(joined.buffers()[2], np.uint8, end).data


def unpack(view: memoryview, count: int) -> np.ndarray:
    guessed = _unpack_text(view, count) if count >= _VECTORISE_FROM else None
    if guessed is not None:
        return guessed
    values = []
    position = 0
    while position < len(view):
        start = position + 4
        position = start + LENGTH.unpack_from(view, position)[0]
        values.append(bytes(view[start:position]))
    if position != len(view):
        raise ValueError("a string runs past the end of its tensor")
    return np.fromiter(values, object, len(values))


def _unpack_text(view: memoryview, count: int) -> np.ndarray | None:
    """Unpack without a Python loop, or return None.

    Text has no NULs, and the length of a short text ends in two. So the NULs suggest where the lengths are, and
    that guess is right if each length leads exactly to the next.
    """
    import pyarrow as pa

    data = np.frombuffer(view, np.uint8)
    zero = data == 0
    pairs = zero[2:-1] & zero[3:]
    pairs[:-1] &= ~zero[4:]
    starts = np.flatnonzero(pairs)
    if len(starts) != count or starts[0]:
        return None
    ends = starts + 4 + data[starts] + (data[starts + 1].astype(np.int64) << 8)
    if ends[-1] != len(data) or not np.array_equal(ends[:-1], starts[1:]):
        return None
    # Lengths and texts alternate in one Arrow array, in which the lengths are marked as missing.
    offsets = np.append(np.stack([starts, starts + 4], axis=1).ravel(), len(data))
    valid = np.full((count + 3) // 4, 0b10101010, np.uint8)
    both = pa.Array.from_buffers(pa.large_binary(), 2 * count, [pa.py_buffer(each) for each in (valid, offsets, data)])
    return np.ascontiguousarray(both.to_numpy(zero_copy_only=False)[1::2])
