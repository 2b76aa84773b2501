"""Casts that keep the meaning of every value, or name the first row that would lose it."""

from __future__ import annotations

import decimal
import numbers
from typing import Any, NoReturn

import numpy as np

from . import BadInput

_NUMBERS: Any = (numbers.Real, np.bool_, decimal.Decimal)


def to_numbers(array: np.ndarray, dtype: np.dtype, name: Any, type_name: str | None = None) -> np.ndarray:
    """Cast to a bool, integer or float type. Floats may round; nothing may overflow or be cut."""
    if array.dtype == dtype:
        return array
    wanted = type_name or dtype.name
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind == "O":
        array = _unbox(array, dtype, name, wanted)
    elif array.dtype.kind not in "biuf":
        refuse(array, np.ones(array.shape, bool), name, wanted)
    with np.errstate(all="ignore"):
        if dtype.kind in "biu":
            refuse(array, _not_whole(array, dtype), name, wanted)
            return array.astype(dtype)
        result = array.astype(dtype)
        if array.dtype.itemsize > dtype.itemsize or array.dtype.kind != "f" or dtype.itemsize == 2:
            infinite = np.isinf(result)
            if infinite.any():
                refuse(array, infinite & ~np.isinf(array), name, wanted)
        return result


def _not_whole(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    low, high = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    if array.dtype.kind == "f":
        wide = array.astype(np.float64, copy=False)
        # high + 1 is a power of two, which a float holds exactly; high itself may not be.
        return ~((wide >= float(low)) & (wide < float(high + 1)) & (wide == np.floor(wide)))
    if array.dtype.kind == "O":
        return np.asarray((array < low) | (array > high), bool)
    if array.dtype.kind == "b":
        return np.zeros(array.shape, bool)
    own, scalar = np.iinfo(array.dtype), array.dtype.type
    return (array < scalar(max(low, own.min))) | (array > scalar(min(high, own.max)))


def _unbox(array: np.ndarray, dtype: np.dtype, name: Any, wanted: str) -> np.ndarray:
    """Python numbers as floats, or as exact Python integers if an integer type is wanted."""
    whole = dtype.kind in "biu"
    values = []
    for position, value in enumerate(array.flat):
        try:
            if not whole and (value is None or type(value).__name__ == "NAType"):
                value = np.nan
            if not isinstance(value, _NUMBERS):
                raise TypeError
            if whole and int(value) != value:
                raise ValueError
            values.append(int(value) if whole else float(value))
        except (TypeError, ValueError, ArithmeticError):
            refuse_at(array, position, name, wanted)
    return np.array(values, object if whole else np.float64).reshape(array.shape)


def from_python(values: Any, name: Any) -> np.ndarray:
    """Lists or a scalar as an array, without the silent conversions of `np.array`."""
    first = values
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    try:
        array = np.array(values, object if isinstance(first, (str, bytes)) else None)
    except ValueError:
        raise BadInput(f"Input {name!r} has rows of different lengths.") from None
    # NumPy turns numbers among text into text, drops trailing NULs, and rounds large integers.
    if array.dtype.kind in "US" or (array.dtype.kind == "f" and (np.abs(array) >= 2.0**53).any()):
        return np.array(values, object)
    return array


def refuse(array: np.ndarray, bad: np.ndarray, name: Any, wanted: str) -> None:
    if bad.any():
        refuse_at(array, int(bad.argmax()), name, wanted)


def refuse_at(array: np.ndarray, position: int, name: Any, wanted: str) -> NoReturn:
    value = array.flat[position]
    row = position // (array.size // len(array)) if array.ndim else 0
    shown = repr(value.item() if isinstance(value, np.generic) else value)[:80]
    raise BadInput(f"Input {name!r} takes {wanted}, but row {row} holds {shown}.")
