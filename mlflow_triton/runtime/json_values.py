"""Any value as plain JSON, for readers that know nothing of our encoding."""

from __future__ import annotations

import base64
import dataclasses
import enum
import json
import math
from typing import Any

import numpy as np
import pandas as pd

from . import DataError


class NameTwice(DataError):
    """Two keys or columns have the same text."""


def dumps(value: Any, **options: Any) -> str:
    """`json.dumps`, with null for NaN and the infinities, which JSON does not have."""
    try:
        return json.dumps(value, allow_nan=False, default=jsonable, **options)
    except ValueError:
        return json.dumps(_finite(jsonable(value)), **options)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def jsonable(value: Any) -> Any:
    """A value as JSON can hold it. Frames become records, and bytes that are not UTF-8 {"b64": ...}."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, pd.DataFrame):
        columns = [jsonable(column) for _, column in value.items()]
        names = _distinct([*map(str, value.columns)])
        return [dict(zip(names, row)) for row in zip(*columns)]
    if isinstance(value, (pd.Series, pd.Index)):
        plain = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"
        return value.tolist() if plain else jsonable(value.to_numpy(object, na_value=None))
    if isinstance(value, (np.ndarray, np.generic)):
        return _array(value)
    if isinstance(value, dict) and not hasattr(value, "toarray"):  # a sparse matrix can be a dict
        names = _distinct([key if isinstance(key, str) else str(jsonable(key)) for key in value])
        return dict(zip(names, map(jsonable, value.values())))
    if isinstance(value, (list, tuple, set, frozenset)):
        return [jsonable(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}
    return _object(value)


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise NameTwice(f"The result has a name twice among {names[:20]}, so JSON would lose a value.")
    return names


def _array(array: Any) -> Any:
    if array.dtype.names and array.ndim:
        return [_array(record) for record in array]
    if array.dtype.names:
        return jsonable(dict(zip(array.dtype.names, array.item())))
    if array.dtype.kind in "mM":
        return array.astype(str).tolist()
    if array.dtype.char in "gG":  # Python has no such type to give them as
        array = array.astype(float if array.dtype.kind == "f" else complex)
    if array.dtype.kind == "V":
        array = array.astype(np.float32)
    return array.tolist() if array.dtype.kind in "biufU" else jsonable(array.tolist())


def _object(value: Any) -> Any:
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, enum.Enum):
        return jsonable(value.value)
    if isinstance(value, bytearray):
        return jsonable(bytes(value))
    for base in (str, int, float):
        if isinstance(value, base):  # a subclass, whose own __str__ or __int__ may say something else
            return base.__getnewargs__(value)[0]  # type: ignore[arg-type]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return jsonable(dataclasses.asdict(value))
    for method in ("model_dump", "isoformat", "toarray", "tolist"):
        if hasattr(value, method):
            return jsonable(getattr(value, method)())
    return str(value)
