"""A model's answer as an Arrow table with one row for each record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import InvalidState
from ..inference.predictor import Predictor
from ..inference.results import dumps, jsonable
from ..runtime import rows
from ..runtime.mlflow_types import COLUMN_DTYPES
from ..schema import DTYPES, ModelKind

PREDICTION = "prediction"
_COLUMN_TYPES = {**COLUMN_DTYPES, "string": "string", "binary": "binary", "datetime": "timestamp[us]"}
_HALF_FLOATS = ("float16", "bfloat16")


def answer_of(result: Any) -> Any:
    """What `predict` returned, without its wrapping. Triton's strings become text where they are text."""
    if isinstance(result, dict):
        return result["predictions"]
    return decoded(result["outputs"].to_dict())


def example_answer(predictor: Predictor, params: Mapping[str, Any] | None) -> Any:
    """A pyfunc model's answer to its own input example, or None."""
    return predictor.ask_worker({"example": True, "params": params})["predictions"]["answer"]


def decoded(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def text(array: np.ndarray) -> np.ndarray:
        try:
            return np.array([cell.decode() for cell in array.flat], object).reshape(array.shape)
        except UnicodeDecodeError:
            return array

    return {name: text(array) if array.dtype == object else array for name, array in outputs.items()}


def from_answer(answer: Any, count: int) -> pa.Table:
    if rows.count(answer) != count:
        if count != 1:
            raise InvalidState(
                f"The model does not give one result for each of {count} records. Use --strategy single."
            )
        answer = [answer]
    if _is_reordered(answer):
        raise InvalidState(
            "The index of the model's result shows the records in another order. Have the model restore their order, "
            "or call reset_index if the order is right, or use --strategy single."
        )
    if isinstance(answer, list):
        answer = [each.model_dump() if hasattr(each, "model_dump") else each for each in answer]
        if answer and all(isinstance(each, dict) for each in answer):
            keys = dict.fromkeys(key for each in answer for key in each)
            answer = {key: [each.get(key) for each in answer] for key in keys}
    named = answer.items() if isinstance(answer, (dict, pd.DataFrame)) else [(PREDICTION, answer)]
    return pa.table({str(name): _column(values) for name, values in named})


def _is_reordered(answer: Any) -> bool:
    """Whether it is labelled with the input's row numbers, in another order. A named index holds ids instead."""
    if isinstance(answer, dict):
        return any(map(_is_reordered, answer.values()))
    if not isinstance(answer, (pd.DataFrame, pd.Series)) or answer.index.dtype.kind != "i" or answer.index.name:
        return False
    return not answer.index.is_monotonic_increasing and np.array_equal(np.sort(answer.index), np.arange(len(answer)))


def _column(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        if isinstance(values, np.matrix):  # it stays two-dimensional, whatever is done to it
            values = np.asarray(values)
        if values.shape[1:] == (1,):
            values = values[:, 0]
        if values.dtype.names:
            return pa.array(jsonable(values))
        if values.ndim > 1:
            return _nested_lists(values)
        if values.dtype.name in _HALF_FLOATS:
            values = values.astype(np.float32)
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError):  # of mixed types
        return pa.array([None if each is None else dumps(each) for each in jsonable(values)], pa.string())
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    return array.cast(pa.string()) if pa.types.is_large_string(array.type) else array


def _nested_lists(values: np.ndarray) -> Any:
    array = _column(values.ravel())
    for depth in range(values.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(values.shape[:depth]) + 1, dtype=np.int32) * values.shape[depth]
        array = pa.ListArray.from_arrays(offsets, array)
    return array


def join(tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InvalidState(f"The model's results change their type from record to record: {error}") from error


def result_schema(predictor: Predictor, params: Mapping[str, Any] | None) -> pa.Schema:
    """The columns of `from_answer`, before any data is seen."""
    model = predictor.describe()
    if not model.model_kind.is_pyfunc:
        return pa.schema(
            {name: _tensor_type(DTYPES[each.datatype], each.shape) for name, each in model.outputs.items()}
        )
    if model.model_kind is ModelKind.PYFUNC:  # its answer to its own example is surer than its signature
        answer = example_answer(predictor, params)
        if count := rows.count(answer):
            return from_answer(answer, count).schema
    fields = [(str(each.get("name", PREDICTION)), _signature_type(each)) for each in model.signature.get("outputs", ())]
    if not fields or any(arrow_type is None for _, arrow_type in fields):
        raise InvalidState("The model has no input example and no flat output signature to give its result's type.")
    return pa.schema(fields)


def _signature_type(entry: dict[str, Any]) -> pa.DataType | str | None:
    tensor = entry.get("tensor-spec")
    return _tensor_type(np.dtype(tensor["dtype"]), tensor["shape"]) if tensor else _COLUMN_TYPES.get(entry["type"])


def _tensor_type(dtype: np.dtype, shape: Any) -> pa.DataType:
    if dtype.name in _HALF_FLOATS:
        dtype = np.dtype(np.float32)
    arrow_type = pa.string() if dtype.kind in "OUS" else pa.from_numpy_dtype(dtype)
    if tuple(shape[1:]) != (1,):
        for _ in shape[1:]:
            arrow_type = pa.list_(arrow_type)
    return arrow_type
