"""Counting, joining, cutting and comparing the rows of a model's inputs and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from . import DataError, casts
from .codec import subclasses
from .codec.frames import column_types, is_numeric_block

_CONTAINERS = (dict, list, np.ndarray, pd.DataFrame, pd.Series)


def count(value: Any) -> int | None:
    """The number of rows, or None if the value is not made of rows."""
    if isinstance(value, dict):
        counts = {count(item) for item in value.values()}
        return counts.pop() if len(counts) == 1 else None
    if isinstance(value, (pd.DataFrame, pd.Series, list)) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value)
    return None


def is_plain(value: Any) -> bool:
    """Whether the value is nothing but its rows. A subclass, a mask or `attrs` belongs to one caller."""
    if type(value) is dict:
        return all(map(is_plain, value.values()))
    if type(value) in (pd.DataFrame, pd.Series):
        return not value.attrs and value.flags.allows_duplicate_labels
    return type(value) in (list, np.ndarray)


def structure(value: Any) -> Any:
    """A key: plain values with equal keys can be joined without changing a type."""
    if isinstance(value, dict):
        return tuple((type(key), key, structure(item)) for key, item in value.items())
    if isinstance(value, pd.DataFrame):
        labels = (tuple(np.asarray(value.columns).tolist()), value.columns.dtype, value.columns.name)
        return labels, tuple(map(_type_key, column_types(value))), _index_key(value)
    if isinstance(value, pd.Series):
        return value.name, _type_key(value.dtype), _index_key(value)
    return (value.dtype, value.shape[1:]) if isinstance(value, np.ndarray) else list


def _index_key(value: Any) -> Any:
    index = value.index
    dtypes = index.dtypes if isinstance(index, pd.MultiIndex) else [index.dtype]
    return has_own_index(value), tuple(index.names), tuple(map(_type_key, dtypes))


def _type_key(dtype: Any) -> Any:
    # pandas calls two category types equal even if their codes differ.
    return (dtype, tuple(dtype.categories)) if isinstance(dtype, pd.CategoricalDtype) else dtype


def join(values: Sequence[Any], keep_index: bool = False) -> Any:
    """The rows of all the values, in order. Raises DataError if the values differ in more than their rows."""
    first = values[0]
    if any(type(value) is not type(first) for value in values):
        raise _cannot_join("are of different types")
    if isinstance(first, np.ma.MaskedArray):
        joined = np.ma.concatenate(values)
        joined._fill_value = first._fill_value  # type: ignore[attr-defined]  # fill_value would set a default
        return joined.harden_mask() if first.hardmask else joined
    if type(first) not in _CONTAINERS:
        return _join_subclass(values, keep_index)
    if isinstance(first, dict):
        if any(value.keys() != first.keys() for value in values):
            raise _cannot_join("have different keys")
        return {key: join([value[key] for value in values], keep_index) for key in first}
    if isinstance(first, (pd.DataFrame, pd.Series)):
        return _join_pandas(values, keep_index)
    if isinstance(first, np.ndarray):
        return np.concatenate(values)
    return [item for value in values for item in value]


def _cannot_join(reason: str) -> DataError:
    return DataError(f"The rows were sent in pieces, whose results {reason} and cannot be joined. Send fewer rows.")


def _join_subclass(values: Sequence[Any], keep_index: bool) -> Any:
    base = subclasses.base_of(values[0])
    if base is None or not issubclass(base, _CONTAINERS):
        raise _cannot_join(f"are each a {type(values[0]).__name__}")
    plains, states, _ = zip(*(subclasses.split(value, base) for value in values))
    if not all(agree(state, states[0]) for state in states):
        raise _cannot_join("have different attributes")
    return subclasses.with_content(values[0], join(plains, keep_index))


def _join_pandas(values: Sequence[Any], keep_index: bool) -> Any:
    first = values[0]
    if any(value.attrs for value in values) and not all(agree(value.attrs, first.attrs) for value in values):
        raise _cannot_join("have different attrs")
    is_frame = isinstance(first, pd.DataFrame)
    if is_frame and all(is_numeric_block(frame) and frame.columns.equals(first.columns) for frame in values):
        index = first.index.append([value.index for value in values[1:]]) if keep_index else None
        joined = pd.DataFrame(np.concatenate([value.to_numpy() for value in values]), index, first.columns)
    else:
        joined = pd.concat(values, ignore_index=not keep_index)
    joined.attrs = first.attrs
    return joined


def cut(value: Any, start: int, stop: int, keep_index: bool = False) -> Any:
    if isinstance(value, _CONTAINERS) and type(value) not in _CONTAINERS and not isinstance(value, np.ma.MaskedArray):
        plain = subclasses.split(value, subclasses.base_of(value))[0]
        return subclasses.with_content(value, cut(plain, start, stop, keep_index))
    if isinstance(value, dict):
        return {key: cut(item, start, stop, keep_index) for key, item in value.items()}
    if isinstance(value, (pd.DataFrame, pd.Series)):
        part = value.iloc[start:stop]
        return part if keep_index else part.reset_index(drop=True)
    return value[start:stop]


def has_own_index(value: Any) -> bool:
    """Whether the value holds a pandas index other than 0, 1, 2, ..."""
    if isinstance(value, dict):
        return any(map(has_own_index, value.values()))
    if isinstance(value, (pd.DataFrame, pd.Series)):
        index = value.index
        if isinstance(index, pd.RangeIndex):
            return range(index.start, index.stop, index.step) != range(len(index))
        return not index.equals(pd.RangeIndex(len(index)))
    return False


def is_labelled(value: Any) -> bool:
    """Whether the value holds a pandas index at all."""
    if isinstance(value, dict):
        return any(map(is_labelled, value.values()))
    return isinstance(value, (pd.DataFrame, pd.Series))


def agree(left: Any, right: Any) -> bool:
    """Equal, but for the last digits of floats, which BLAS rounds differently for each batch size."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(agree(left[key], right[key]) for key in left)
    if isinstance(left, pd.DataFrame) and isinstance(right, pd.DataFrame):
        pairs = zip(left.items(), right.items())
        return left.columns.equals(right.columns) and all(agree(a, b) for (_, a), (_, b) in pairs)
    if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        return len(left) == len(right) and all(map(agree, left, right))
    if casts.has_masked(left) or casts.has_masked(right):
        return agree(np.ma.asarray(left).tolist(), np.ma.asarray(right).tolist())  # None where masked
    if not hasattr(left, "__array__") and not isinstance(left, float):
        return left is right or (type(left) is type(right) and bool(left == right))
    a, b = np.asarray(left), np.asarray(right)
    if a.shape != b.shape or a.dtype.kind != b.dtype.kind:
        return False
    if a.dtype.kind == "f":
        tolerance = {2: 2e-3, 4: 1e-5}.get(a.dtype.itemsize, 1e-11)
        scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
        return bool(np.allclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True))
    return agree(a.tolist(), b.tolist()) if a.ndim else bool(a == b)
