"""A model's inputs or outputs as typed columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from .. import json_values, rows
from ..mlflow_types import NUMBER_DTYPES

_TYPES = {
    **{name: pa.from_numpy_dtype(np.dtype(dtype)) for name, dtype in NUMBER_DTYPES.items()},
    "boolean": pa.bool_(),
    "string": pa.string(),
    "binary": pa.binary(),
    "datetime": pa.timestamp("ns"),
}
_TEXT_TENSORS = {"str": pa.string(), "object": pa.string(), "bytes": pa.binary()}
MISFIT = (ValueError, TypeError, LookupError, OverflowError, RecursionError, pa.ArrowException)
"""What is raised for a value that the fields cannot hold."""


class Field(NamedTuple):
    name: Any
    """None if it goes by its position."""
    type: Any
    """None for objects and maps, which are written as JSON."""
    is_required: bool = True

    @property
    def stored_type(self) -> Any:
        return pa.string() if self.type is None else self.type

    @property
    def is_nested(self) -> bool:
        return self.type is None or pa.types.is_list(self.type)


def from_signature(entries: list[dict[str, Any]]) -> list[Field]:
    return [Field(entry.get("name"), _type_of(entry), entry.get("required", True)) for entry in entries]


def _type_of(entry: dict[str, Any]) -> Any:
    if entry["type"] == "array":
        item = _type_of(entry["items"])
        return None if item is None else pa.list_(item)
    if entry["type"] != "tensor":
        return _TYPES.get(entry["type"])
    dtype = entry["tensor-spec"]["dtype"]
    try:
        kind = _TEXT_TENSORS[dtype] if dtype in _TEXT_TENSORS else _plain(pa.from_numpy_dtype(np.dtype(dtype)))
    except MISFIT:
        return None
    for _ in entry["tensor-spec"]["shape"][1:]:
        kind = pa.list_(kind)
    return kind


def from_value(value: Any) -> list[Field]:
    """For a model without a signature, or whose signature is wrong. `value` is one that `as_rows` gave."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = {name: [each.get(name) for each in value] for name in value[0]}
    columns = value.items() if isinstance(value, (dict, pd.DataFrame)) else [(None, value)]
    return [Field(name, _inferred(column), False) for name, column in columns]


def _inferred(column: Any) -> Any:
    try:
        return _plain(_arrow(column).type)
    except MISFIT:
        return None


def _plain(kind: Any) -> Any:
    """The type that every reader of Parquet has for it, or None."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_list(kind):
        item = _plain(kind.value_type)
        return None if item is None else pa.list_(item)
    if _is_number(kind):
        return pa.float32() if pa.types.is_float16(kind) else kind
    if pa.types.is_timestamp(kind) or kind in (pa.bool_(), pa.binary(), pa.date32()):
        return kind
    return pa.string() if kind in (pa.string(), pa.large_string()) else None


def _is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def as_rows(value: Any, fields: list[Field]) -> Any:
    """A value that `rows` can count and join. As in MLflow, a dict is one record unless it clearly holds columns."""
    if type(value) is np.ndarray and value.ndim:
        return value
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, list):
        return [each.model_dump() if hasattr(each, "model_dump") else each for each in value]
    if rows.count(value) is None:
        return [value]
    if isinstance(value, dict) and any(isinstance(each, (list, dict)) for each in value.values()):
        is_record = any(field.is_nested for field in fields) or any(isinstance(each, dict) for each in value.values())
        return [value] if is_record else value
    return value


def arrays(value: Any, fields: list[Field], is_exact: bool) -> list[Any]:
    """One Arrow array for each field. With `is_exact`, the fields must hold all of the value, to the last digit."""
    count = rows.count(value)
    made = []
    for column, field in zip(_columns(value, fields, is_exact), fields):
        if column is None:
            made.append(pa.nulls(count, field.stored_type))
        elif field.type is None:
            made.append(pa.array([None if cell is None else as_json(cell) for cell in column], pa.string()))
        else:
            made.append(_cast(_arrow(column), field.type, is_exact))
    return made


def as_json(value: Any) -> str:
    """Letters stay as they are, for searches. Only a lone surrogate, which UTF-8 lacks, is escaped."""
    return json_values.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _columns(value: Any, fields: list[Field], is_exact: bool) -> list[Any]:
    if isinstance(value, np.ndarray) and value.shape[1:] == (len(fields),) and not fields[0].is_nested:
        return list(value.T)
    if fields[0].name is None:
        if isinstance(value, dict):
            raise TypeError("It has names.")
        if len(fields) == 1 and not isinstance(value, pd.DataFrame):
            return [value]
        if len(fields) == 1 and value.shape[1] > 1:
            return [value.to_numpy()]
    elif isinstance(value, (dict, pd.DataFrame)) and any(field.name in value for field in fields):
        _check_names(value.keys(), fields, is_exact)
        return [value.get(field.name) for field in fields]
    elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
        _check_names(set().union(*value), fields, is_exact)
        return [[each.get(field.name) for each in value] for field in fields]
    elif len(fields) == 1 and not isinstance(value, (dict, pd.DataFrame)):
        return [value]
    frame = pd.DataFrame(value)
    if frame.shape[1] != len(fields) or (fields[0].name is not None and not isinstance(frame.columns, pd.RangeIndex)):
        raise ValueError("It has other columns.")
    return [column for _, column in frame.items()]


def _check_names(names: Any, fields: list[Field], is_exact: bool) -> None:
    known = {field.name for field in fields}
    is_short = any(field.is_required and field.name not in names for field in fields)
    if is_short or known.isdisjoint(names) or (is_exact and not known.issuperset(names)):
        raise ValueError("It has other columns.")


def _arrow(column: Any) -> Any:
    if isinstance(column, np.ndarray) and column.ndim > 1:
        items = _arrow(column.reshape(len(column) * column.shape[1], *column.shape[2:]))
        return pa.ListArray.from_arrays(np.arange(len(column) + 1, dtype=np.int32) * column.shape[1], items)
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "f":  # NaN stays NaN
        return pa.array(np.asanyarray(column, np.float32 if dtype.itemsize < 4 else dtype))
    array = pa.array(column, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _cast(array: Any, kind: Any, is_exact: bool) -> Any:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if not _can_cast(array.type, kind, is_exact):
        raise TypeError(f"{array.type} is not {kind}.")
    return array.cast(kind)


def _can_cast(given: Any, kind: Any, is_exact: bool) -> bool:
    """Arrow would also parse texts and print numbers. It checks the values of the other casts itself."""
    if pa.types.is_list(given) and pa.types.is_list(kind):
        return _can_cast(given.value_type, kind.value_type, is_exact)
    if _is_number(given) and _is_number(kind):
        is_narrower = pa.types.is_integer(kind) or given.bit_width > kind.bit_width
        return not (is_exact and pa.types.is_floating(given) and is_narrower)
    if pa.types.is_timestamp(kind):
        return pa.types.is_temporal(given) or (_plain(given) == pa.string() and not is_exact)
    return pa.types.is_null(given) or _plain(given) == kind
