"""What pyfunc would do around a model that runs on a native backend. The client does it instead, by a recipe.

A recipe is a stored format: it is JSON in the model's config. The converter and a worker use it too.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

import numpy as np
import pandas as pd

from . import DataError, casts
from .codec.frames import is_numeric_block


class InputRecipe(TypedDict, total=False):
    """How to make one input tensor. It always has `tensor` and `dtype`."""

    tensor: str
    dtype: str
    columns: list[Any]
    """The columns that it packs side by side."""
    key: Any
    """Or else the one column or named array that it holds."""
    column: bool
    """Whether its values need a second dimension."""
    refuses: dict[str, list[int] | None]
    """The kinds of number that the model does not take, each with the positions of those columns, or None for all."""


class ResultRecipe(TypedDict, total=False):
    """How to make pyfunc's answer from the output tensors. It always has `style`."""

    style: Literal["array", "frame_for_frame", "saved_model"]
    frames: bool
    """For `saved_model`: whether the answer is a DataFrame, unless the input was a dict."""
    output: str
    """For the other styles: the tensor that holds the answer."""
    dtype: str
    flat: bool
    """Whether the answer has one dimension."""
    part: int | None
    """The one column of the tensor that is the answer."""


class Recipe(TypedDict, total=False):
    """A stored recipe has both parts. `feed` needs only the first."""

    inputs: list[InputRecipe]
    result: ResultRecipe


_REFUSABLE: dict[str, Any] = {
    "missing": np.isnan,
    "infinite": np.isinf,
    "fractional": lambda values: values > np.floor(values),
    "negative": lambda values: values < 0,
}


def feed(data: Any, recipe: Recipe) -> dict[str, np.ndarray]:
    """The input tensors for what a caller passed to `predict`."""
    inputs = recipe["inputs"]
    columns = inputs[0].get("columns")
    keys = [entry["key"] for entry in inputs if "key" in entry]
    if isinstance(data, list) and data and isinstance(data[0], dict):
        data = pd.DataFrame(data)
    elif isinstance(data, dict) and columns:
        is_one_row = not any(map(np.ndim, data.values()))
        data = pd.DataFrame([data] if is_one_row else data)
    is_named = isinstance(data, (dict, pd.DataFrame))
    if is_named:
        given = list(data) if isinstance(data, dict) else np.asarray(data.columns).tolist()
        needed = columns or keys
        if given != needed:
            missing = [name for name in needed if name not in given]
            if missing:
                raise DataError(f"The input does not fit the model's signature. Model is missing inputs {missing}.")
            data = data[columns] if columns else data
    elif len(inputs) > 1:
        raise DataError(f"The model takes the inputs {keys}. Name each.")
    return {entry["tensor"]: _tensor(data[entry["key"]] if is_named and keys else data, entry) for entry in inputs}


def _tensor(value: Any, entry: InputRecipe) -> np.ndarray:
    array = _array(value, entry)
    if "refuses" in entry:
        _check_numbers(np.atleast_2d(array), entry)
    return array


def column_name(entry: InputRecipe, position: int | None) -> Any:
    """What the caller calls a column of an input, or the whole input."""
    if position is not None and position < len(entry.get("columns", ())):
        return entry["columns"][position]
    return entry.get("key", "input")


def _check_numbers(array: np.ndarray, entry: InputRecipe) -> None:
    for kind, positions in entry["refuses"].items():
        if positions and max(positions) >= array.shape[-1]:
            continue  # the shape is wrong, which is the better error
        found = _REFUSABLE[kind](array if positions is None else array[..., positions])
        if found.any():
            first = int(found.argmax()) % found.shape[-1]
            position = first if positions is None else positions[first]
            casts.refuse(array[..., position], found[..., first], column_name(entry, position), f"no {kind} value")


def _array(value: Any, entry: InputRecipe) -> np.ndarray:
    name = entry.get("key", entry["tensor"])
    dtype = np.dtype(entry["dtype"])
    if isinstance(value, pd.DataFrame) and dtype.kind != "O" and not is_numeric_block(value):
        return np.stack([casts.to_numbers(column.to_numpy(), dtype, label) for label, column in value.items()], axis=1)
    array = np.asarray(casts.unmasked(value, name)) if hasattr(value, "__array__") else casts.from_python(value, name)
    if array.dtype == object and array.ndim == 1 and len(array) and isinstance(array[0], (list, np.ndarray)):
        array = casts.from_python(array.tolist(), name)
    array = array.astype(object) if dtype.kind == "O" else casts.to_numbers(array, dtype, name)
    return array.reshape(-1, 1) if entry.get("column") else array


def run(session: Any, data: Any, recipe: Recipe) -> Any:
    """The answer of a compiled model in a session of onnxruntime."""
    arrays = feed(data, recipe)
    for name, array in arrays.items():
        if array.dtype == object and pd.isna(array).any():
            raise DataError(f"The column {name!r} has missing text, which ONNX cannot take.")
    (output,) = session.run(None, arrays)
    return result({recipe["result"]["output"]: output}, data, recipe)


def result(outputs: dict[str, np.ndarray], data: Any, recipe: Recipe) -> Any:
    """What pyfunc would have answered to `data`."""
    wanted = recipe["result"]
    if wanted["style"] == "saved_model":  # as MLflow's wrapper of a serving signature
        values = {name: each.ravel() if each.shape[1:2] == (1,) else each.tolist() for name, each in outputs.items()}
        return values if isinstance(data, dict) or not wanted["frames"] else pd.DataFrame(values)
    array = outputs[wanted["output"]]
    if wanted.get("part") is not None:
        array = array[:, wanted["part"]]
    if wanted.get("flat"):
        array = array.reshape(-1)
    if array.dtype == object:
        texts = [cell.decode() if isinstance(cell, bytes) else cell for cell in array.flat]
        array = np.array(texts, object).reshape(array.shape)
    array = np.ascontiguousarray(array, wanted["dtype"])
    if wanted["style"] == "frame_for_frame" and isinstance(data, pd.DataFrame):
        return pd.DataFrame(array, data.index)
    return array
