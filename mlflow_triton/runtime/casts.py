"""Casts that keep the meaning of every value, or name the first row that would lose it."""

from __future__ import annotations

import decimal
import itertools
import numbers
from typing import Any, NoReturn

import numpy as np

from . import DataError

_NUMBERS: Any = (numbers.Real, np.bool_, decimal.Decimal)
_PLAIN_NUMBERS = {int, float, bool}


def has_masked(value: Any) -> bool:
    """Whether it is a masked array that hides a value. `np.asarray` would show what lies under the mask."""
    # The mask of a structured array is structured too, and has no any().
    return isinstance(value, np.ma.MaskedArray) and b"\1" in np.asarray(value.mask).tobytes()


def unmasked(value: Any, name: Any) -> Any:
    """For an input that has no room for a mask: the value as it is, unless a mask hides a part of it."""
    if has_masked(value):
        raise DataError(f"Input {name!r} has masked values, and can take none. Fill them with .filled(value).")
    return value


def to_numbers(array: np.ndarray, dtype: np.dtype, name: Any, type_name: str | None = None) -> np.ndarray:
    """Cast to a bool, integer or float type. Floats may round; nothing may overflow or be cut."""
    if array.dtype == dtype:
        return array
    if isinstance(array, np.ma.MaskedArray):  # what lies under the mask need not fit
        data = to_numbers(array.filled(0), dtype, name, type_name)
        return np.ma.MaskedArray(data, array.mask, hard_mask=array.hardmask)
    wanted = type_name or dtype.name
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind == "O":
        array = _unbox(array, dtype, name, wanted)
    elif array.dtype.kind not in "biuf":
        refuse(array, np.ones(array.shape, bool), name, wanted)
    with np.errstate(all="ignore"):
        if dtype.kind in "biu":
            refuse(array, _does_not_fit(array, dtype), name, wanted)
            return array.astype(dtype)
        result = array.astype(dtype)
        if array.dtype.itemsize > dtype.itemsize or array.dtype.kind != "f" or dtype.itemsize == 2:
            infinite = np.isinf(result)
            if infinite.any():
                refuse(array, infinite & ~np.isinf(array), name, wanted)
        return result


def _does_not_fit(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Marks the values that are not whole numbers in the range of `dtype`."""
    low, high = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    if array.dtype.kind == "f":
        wide = array.astype(np.float64, copy=False)
        # high + 1 is a power of two, which a float holds exactly; high itself may not be.
        return ~((wide >= float(low)) & (wide < float(high + 1)) & (wide == np.floor(wide)))
    if array.dtype.kind == "O":
        return np.asarray((array < low) | (array > high), bool)
    if array.dtype.kind == "b":
        return np.zeros(array.shape, bool)
    own = np.iinfo(array.dtype)
    return (array < array.dtype.type(max(low, own.min))) | (array > array.dtype.type(min(high, own.max)))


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
            if whole and (abs(value) > 2**64 or int(value) != value):  # int() of 1e999999 takes seconds
                raise ValueError
            values.append(int(value) if whole else float(value))
        except (TypeError, ValueError, ArithmeticError):
            refuse_at(array, position, name, wanted)
    return np.array(values, object if whole else np.float64).reshape(array.shape)


def from_python(values: Any, name: Any) -> np.ndarray:
    """Lists or a scalar as an array, without the silent conversions of `np.array`."""
    # NumPy turns numbers among text into text, each as wide as the widest, and drops trailing NULs.
    dtype = object if _holds_text(values, name) else None
    try:
        array = np.array(values, dtype)
    except ValueError:
        raise DataError(f"Input {name!r} has rows of different lengths.") from None
    if array.dtype.kind == "f" and (np.abs(array) >= 2.0**53).any():  # it rounds large integers
        return np.array(values, object)
    return array


def _holds_text(values: Any, name: Any) -> bool:
    """Looks through nested lists, a level at a time, and refuses masked values among them."""
    rows: list[Any] = [[values]]
    for _ in range(65):  # an array has no more dimensions, and a list may hold itself
        kinds = set(map(type, itertools.chain.from_iterable(rows)))
        if kinds <= _PLAIN_NUMBERS:
            break
        if any(issubclass(kind, (str, bytes)) for kind in kinds):
            return True
        items = list(itertools.chain.from_iterable(rows))
        arrays = [unmasked(item, name) for item in items if isinstance(item, np.ndarray)]
        if any(array.dtype.kind in "US" for array in arrays):
            return True
        rows = [item for item in items if isinstance(item, (list, tuple))]
    return False


def refuse(array: np.ndarray, bad: np.ndarray, name: Any, wanted: str) -> None:
    if bad.any():
        refuse_at(array, int(bad.argmax()), name, wanted)


def refuse_at(array: np.ndarray, position: int, name: Any, wanted: str) -> NoReturn:
    value = array.flat[position]
    row = position // (array.size // len(array)) if array.ndim else 0
    shown = repr(value.item() if isinstance(value, np.generic) else value)[:80]
    raise DataError(f"Input {name!r} takes {wanted}, but row {row} holds {shown}.")
