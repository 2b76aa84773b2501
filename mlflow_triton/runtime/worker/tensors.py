"""Between a plain Triton client's typed tensors and the values that a pyfunc model takes and gives."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd

from .. import PLAIN_TYPES, REQUEST, DataError, casts, codec
from ..codec import limits

Port = dict[str, Any]
"""One column or tensor of the signature, as the manifest stores it.

"tensor" is its name in Triton, and "name" its name in the signature, or None. "kind" is one of MLflow's column types,
"json" or "tensor". It also has "dtype", "shape" and "required".
"""


def label_of(port: Port, position: int) -> Any:
    """Its name in the signature, or else its position there."""
    return position if port["name"] is None else port["name"]


def columns_key(names: list[Any]) -> str:
    """A short name for these columns in this order. An update can reorder them and keep the shape of their matrix."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def to_model_input(tensors: dict[str, np.ndarray], ports: list[Port], takes_list: bool, hinted: Container[type]) -> Any:
    missing = [port["tensor"] for port in ports if port["required"] and port["tensor"] not in tensors]
    if missing or not tensors:
        raise DataError(f"The request lacks the inputs {missing or [REQUEST]}.")
    budget = limits.Budget(sum(map(_size, tensors.values())))  # one for all cells: each could use up its own
    values = {
        label_of(port, position): _read(tensors[port["tensor"]], port, hinted, budget)
        for position, port in enumerate(ports)
        if port["tensor"] in tensors
    }
    if ports[0]["kind"] == "tensor":
        return values[0] if ports[0]["name"] is None else values
    if len({len(column) for column in values.values()}) > 1:
        raise DataError("The inputs have different numbers of rows.")
    if takes_list and ports[0]["name"] is None:
        return values[0].tolist()
    frame = pd.DataFrame(values)
    return frame.to_dict("records") if takes_list else frame


def _size(tensor: np.ndarray) -> int:
    return tensor.nbytes + (sum(map(len, tensor.flat)) if tensor.dtype == object else 0)


def _read(tensor: np.ndarray, port: Port, hinted: Container[type], budget: limits.Budget) -> Any:
    kind = port["kind"]
    if not tensor.size:
        budget.spend_on_empty(tensor.shape)
    array = tensor.reshape(-1) if len(port["shape"]) <= 1 else tensor
    if array.dtype != object or kind == "binary" or port["dtype"] == "bytes":
        return array
    try:
        if kind == "json":
            cells = [codec.loads(cell, hinted=hinted, budget=budget) for cell in array.flat]
        else:
            cells = [cell.decode() for cell in array.flat]
        if kind == "datetime":
            return pd.to_datetime(cells, format="ISO8601")
    except ValueError as error:
        raise DataError(f"Input {port['tensor']!r}: {error}") from error
    array = np.fromiter(cells, object, len(cells)).reshape(array.shape)
    return limits.text_array(array, str) if port["dtype"] == "str" else array


def from_model_result(result: Any, ports: list[Port]) -> dict[str, np.ndarray] | None:
    """The result as the signature's tensors, or None if they cannot hold it exactly."""
    try:
        _refuse_masked(result)
        return {port["tensor"]: _write(part, port) for port, part in zip(ports, _parts(result, ports))} or None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return None


def _refuse_masked(value: Any) -> None:
    """A tensor has no room for a mask, and NumPy would show what lies under it."""
    if casts.has_masked(value):
        raise ValueError
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        if not PLAIN_TYPES.issuperset(map(type, items)):
            for item in items:
                _refuse_masked(item)


def _parts(result: Any, ports: list[Port]) -> list[Any]:
    if ports[0]["name"] is not None:
        table = pd.DataFrame(result) if isinstance(result, list) else result
        if set(table.keys()) != {port["name"] for port in ports}:
            raise ValueError
        return [table[port["name"]] for port in ports]
    if len(ports) == 1:
        return [result]
    table = pd.DataFrame(result)
    if table.shape[1] != len(ports):
        raise ValueError
    return [column for _, column in table.items()]


def _write(value: Any, port: Port) -> np.ndarray:
    """Raises ValueError, or whatever a library raises, if the tensor cannot hold the value exactly."""
    if port["kind"] == "json":
        rows = value if isinstance(value, list) else [value]
        if hasattr(value, "tolist"):
            rows = value.tolist()
        rows = [row.model_dump() if hasattr(row, "model_dump") else row for row in rows]
        array = np.array([codec.dumps(row, binary=False, result=True, for_json=True) for row in rows], object)
    elif port["kind"] == "datetime":
        array = np.array([moment.isoformat().encode() for moment in pd.DatetimeIndex(value).fillna("")], object)
    elif port["dtype"] in ("str", "bytes", "object"):
        texts = np.asarray(value, object)
        cells = [cell if isinstance(cell, bytes) else cell.encode() for cell in texts.flat]
        array = np.array(cells, object).reshape(texts.shape)
    else:
        array = np.asarray(value)
        if array.dtype != port["dtype"]:
            array = _cast_exactly(array, port["dtype"])
    if len(port["shape"]) <= 1 and array.ndim <= 1:
        array = array.reshape(-1, 1)
    expected = wire_shape(port["shape"])
    if array.ndim != len(expected) or any(want not in (-1, got) for want, got in zip(expected, array.shape)):
        raise ValueError
    return np.ascontiguousarray(array)


def _cast_exactly(given: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if not np.array_equal(array, given, equal_nan=True):
        raise ValueError
    return array


def wire_shape(shape: list[int]) -> list[int]:
    """Columns are [rows, 1], which holds with and without Triton's batch dimension."""
    if len(shape) > 1:
        return list(shape)
    return [shape[0] if shape else 1, 1]
