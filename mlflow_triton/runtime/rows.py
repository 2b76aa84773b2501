"""Counting, joining, cutting and comparing the rows of a model's inputs and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .frames import column_types, is_numeric_block


def count(value: Any) -> int | None:
    """The number of rows, or None if the value is not made of rows."""
    if isinstance(value, dict):
        counts = {count(item) for item in value.values()}
        return counts.pop() if len(counts) == 1 else None
    if isinstance(value, (pd.DataFrame, pd.Series, list)) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value)
    return None


def structure(value: Any) -> Any:
    """A hashable key: values with equal keys can be joined without changing a type."""
    if isinstance(value, dict):
        return tuple((key, structure(item)) for key, item in value.items())
    if isinstance(value, pd.DataFrame):
        return tuple(np.asarray(value.columns).tolist()), tuple(map(_type_key, column_types(value)))
    if isinstance(value, pd.Series):
        return value.name, _type_key(value.dtype)
    return (value.dtype, value.shape[1:]) if isinstance(value, np.ndarray) else list


def _type_key(dtype: Any) -> Any:
    # pandas calls two category types equal even if their codes differ.
    return (dtype, tuple(dtype.categories)) if isinstance(dtype, pd.CategoricalDtype) else dtype


def join(values: Sequence[Any], keep_index: bool = False) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: join([value[key] for value in values], keep_index) for key in first}
    if isinstance(first, pd.DataFrame) and not keep_index and all(map(is_numeric_block, values)):
        return pd.DataFrame(np.concatenate([value.to_numpy() for value in values]), columns=first.columns)
    if isinstance(first, (pd.DataFrame, pd.Series)):
        return pd.concat(values, ignore_index=not keep_index)
    if isinstance(first, np.ndarray):
        return np.concatenate(values)
    return [item for value in values for item in value]


def cut(value: Any, start: int, stop: int, keep_index: bool = False) -> Any:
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
        return not value.index.equals(pd.RangeIndex(len(value)))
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
    if not hasattr(left, "__array__") and not isinstance(left, float):
        return left is right or (type(left) is type(right) and bool(left == right))
    a, b = np.asarray(left), np.asarray(right)
    if a.shape != b.shape or a.dtype.kind != b.dtype.kind:
        return False
    if a.dtype.kind == "f":
        slack = {2: 2e-3, 4: 1e-5}.get(a.dtype.itemsize, 1e-11)
        scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
        return bool(np.allclose(a, b, rtol=slack, atol=slack * scale, equal_nan=True))
    return agree(a.tolist(), b.tolist()) if a.ndim else bool(a == b)
