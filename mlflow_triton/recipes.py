"""What pyfunc would do around a model that runs on a native backend. The client does it instead.

A recipe, stored in the config, has "inputs" and a "result". Each input is {"tensor", "dtype"} with the
"columns" that it packs, or the "key" that it comes under, and "column" if its values need a second
dimension. Under "refuses", it has the kinds of number that the model does not take, each with the
places of those columns, or None for all. The result has a "style" and, for one output, "output",
"dtype", "flat" and "part".
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .runtime import DataError, casts
from .runtime.codec.frames import is_numeric_block

Recipe = dict[str, Any]

_REFUSABLE: dict[str, Any] = {
    "missing": np.isnan,
    "infinite": np.isinf,
    "fractional": lambda values: values > np.floor(values),
    "negative": lambda values: values < 0,
}


def feed(data: Any, recipe: Recipe) -> dict[str, np.ndarray]:
    inputs = recipe["inputs"]
    if isinstance(data, list) and data and isinstance(data[0], dict):
        data = pd.DataFrame(data)
    elif isinstance(data, dict) and inputs[0].get("columns"):
        data = pd.DataFrame(data if any(map(np.ndim, data.values())) else [data])
    if isinstance(data, (dict, pd.DataFrame)):
        given = list(data) if isinstance(data, dict) else np.asarray(data.columns).tolist()
        needed = inputs[0].get("columns") or [each["key"] for each in inputs if "key" in each]
        if given != needed and needed:
            missing = [name for name in needed if name not in given]
            if missing:
                raise DataError(f"The input does not fit the model's signature. Model is missing inputs {missing}.")
            data = data[needed] if inputs[0].get("columns") else data
    elif len(inputs) > 1:
        raise DataError(f"The model takes the inputs {[each['key'] for each in inputs]}. Name each.")
    named = isinstance(data, (dict, pd.DataFrame))
    arrays = {each["tensor"]: _array(data[each["key"]] if named and "key" in each else data, each) for each in inputs}
    for each in inputs:
        if "refuses" in each:
            _check(np.atleast_2d(arrays[each["tensor"]]), each)
    return arrays


def column_name(entry: dict[str, Any], place: int | None) -> Any:
    """What the caller calls a column of an input, or the whole input."""
    if place is not None and place < len(entry.get("columns", ())):
        return entry["columns"][place]
    return entry.get("key", "input")


def _check(array: np.ndarray, entry: dict[str, Any]) -> None:
    for kind, places in entry["refuses"].items():
        if places and max(places) >= array.shape[-1]:
            continue  # the shape is wrong, which is the better error
        found = _REFUSABLE[kind](array if places is None else array[..., places])
        if found.any():
            first = int(found.argmax()) % found.shape[-1]
            place = first if places is None else places[first]
            casts.refuse(array[..., place], found[..., first], column_name(entry, place), f"no {kind} value")


def _array(value: Any, entry: dict[str, Any]) -> np.ndarray:
    name, dtype = entry.get("key", entry["tensor"]), np.dtype(entry["dtype"])
    if isinstance(value, pd.DataFrame) and dtype.kind != "O" and not is_numeric_block(value):
        return np.stack([casts.to_numbers(column.to_numpy(), dtype, label) for label, column in value.items()], axis=1)
    array = np.asarray(casts.unmasked(value, name)) if hasattr(value, "__array__") else casts.from_python(value, name)
    if array.dtype == object and array.ndim == 1 and len(array) and isinstance(array[0], (list, np.ndarray)):
        array = casts.from_python(array.tolist(), name)
    array = array.astype(object) if dtype.kind == "O" else casts.to_numbers(array, dtype, name)
    return array.reshape(-1, 1) if entry.get("column") else array


def result(outputs: dict[str, np.ndarray], data: Any, recipe: Recipe) -> Any:
    shape = recipe["result"]
    if shape["style"] == "saved_model":  # as MLflow's wrapper of a serving signature
        values = {name: each.ravel() if each.shape[1:2] == (1,) else each.tolist() for name, each in outputs.items()}
        return values if isinstance(data, dict) or not shape["frames"] else pd.DataFrame(values)
    array = outputs[shape["output"]]
    if shape.get("part") is not None:
        array = array[:, shape["part"]]
    if shape.get("flat"):
        array = array.reshape(-1)
    if array.dtype == object:
        texts = [cell.decode() if isinstance(cell, bytes) else cell for cell in array.flat]
        array = np.array(texts, object).reshape(array.shape)
    array = np.ascontiguousarray(array, shape["dtype"])
    if shape["style"] == "frame_for_frame" and isinstance(data, pd.DataFrame):
        return pd.DataFrame(array, data.index)
    return array
