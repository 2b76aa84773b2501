"""The request that any HTTP client would send for a model's input example, or for made-up values."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..inference import inputs
from ..inference.spec import ModelSpec
from ..runtime import REQUEST, ROWS, DataError, codec, recipes, rows
from ..runtime.mlflow_types import NESTED_TYPES
from ..schema import DTYPES, ModelKind, TensorSpec
from ..transports import tensors

MAX_WHOLE_EXAMPLE_BYTES = 1 << 20
_NOT_IN_JSON = ("FP16", "BF16")
_MADE_UP = {"boolean": False, "integer": 0, "long": 0, "float": 0.0, "double": 0.0, "datetime": "2025-01-01T00:00:00"}
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Body:
    json: str
    buffers: bytes = b""
    """The tensors that JSON cannot hold, which follow it."""
    has_binary_reply: bool = False


def from_example(model: ModelSpec, example: Any) -> Body:
    """One row if the rows are known to be independent. Otherwise the whole example, which the model surely takes."""
    example = inputs.normalise(example)
    if model.model_kind is ModelKind.PYFUNC:
        return _first_row_if_enough(model, example)
    if model.recipe:
        example = recipes.feed(example, model.recipe)
    return _first_row_if_enough(model, inputs.to_arrays(example, model))


def _first_row_if_enough(model: ModelSpec, data: Any) -> Body:
    has_rows = rows.count(data) and all(spec.shape[0] == -1 for spec in _typed_inputs(model))
    if has_rows and (model.max_batch_size or len(codec.dumps(data)) > MAX_WHOLE_EXAMPLE_BYTES):
        if isinstance(data, pd.DataFrame):
            complete = data.dropna()  # a row with a gap cannot be sent in plain form
            data = complete if len(complete) else data
        data = rows.cut(data, 0, 1)
    if model.model_kind is not ModelKind.PYFUNC:
        return _body(model, data)
    arrays = _as_typed_tensors(model, data)
    if arrays is None:
        message = _dumps(json.loads(codec.dumps({"data": data}, binary=False)))
        arrays = {REQUEST: np.array([[message]], object)}
    return _body(model, arrays)


def _typed_inputs(model: ModelSpec) -> list[TensorSpec]:
    """For a pyfunc model, there is one for each entry of its signature, in the same order."""
    return [spec for spec in model.inputs.values() if spec.name not in (REQUEST, ROWS)]


def _as_typed_tensors(model: ModelSpec, data: Any) -> Arrays | None:
    """A pyfunc model's data in the form that reads best, or None if the request or the reply would not fit in it."""
    specs = _typed_inputs(model)
    gives_bytes = any(entry["type"] == "binary" for entry in model.signature.get("outputs", ()))
    if not specs or gives_bytes or _has_binary_reply(model):
        return None
    arrays = {}
    for position, (spec, entry) in enumerate(zip(specs, model.signature["inputs"])):
        try:
            array = inputs.conform(_value_of(entry, position, data), spec, by_rows=True)
        except (DataError, LookupError):
            return None
        if _as_json(array, spec.datatype) is None or pd.isna(array).any():
            return None
        arrays[spec.name] = array
    return arrays


def _value_of(entry: dict[str, Any], position: int, data: Any) -> Any:
    """The part of the data that an entry of the signature describes. Raises LookupError if that is not plain."""
    if entry["type"] == "tensor":
        value = data.get(entry.get("name")) if isinstance(data, dict) else data
        if isinstance(value, np.ndarray):
            return value
    elif entry["type"] in (*_MADE_UP, "string") and isinstance(data, pd.DataFrame):
        column = data[entry["name"]] if "name" in entry else data.iloc[:, position]
        if column.dtype.kind == "M":
            return column.map(pd.Timestamp.isoformat, na_action="ignore")
        return column
    raise LookupError(position)


def made_up(model: ModelSpec) -> Body | None:
    """A request of the right types and shapes, or None if nothing describes them."""
    specs = _typed_inputs(model)
    entries = model.signature.get("inputs", []) if model.model_kind is ModelKind.PYFUNC else []
    arrays = {}
    for position, spec in enumerate(specs):
        cell: Any = 0
        if spec.datatype == "BYTES":
            cell = _made_up_value(entries[position]) if entries else "text"
            if entries and entries[position]["type"] in NESTED_TYPES:
                cell = json.dumps(cell)
        shape = [1 if size < 0 else size for size in spec.shape]
        arrays[spec.name] = np.full(shape, cell, DTYPES[spec.datatype])
    return _body(model, arrays) if arrays else None


def _made_up_value(entry: dict[str, Any]) -> Any:
    if entry["type"] == "array":
        return [_made_up_value(entry["items"])]
    if entry["type"] == "map":
        return {"key": _made_up_value(entry["values"])}
    if entry["type"] == "object":
        return {name: _made_up_value(each) for name, each in entry["properties"].items() if each.get("required", True)}
    return _MADE_UP.get(entry["type"], "text")


def _body(model: ModelSpec, arrays: Arrays) -> Body:
    entries = []
    buffers = []
    for name, array in arrays.items():
        datatype = model.inputs[name].datatype
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        values = _as_json(array, datatype)
        if values is None:
            tensor = tensors.from_array(name, datatype, array)
            entry["parameters"] = {"binary_data_size": tensor.size}
            buffers += tensor.parts
        else:
            entry["data"] = values
        entries.append(entry)
    request: dict[str, Any] = {"inputs": entries}
    if model.stateful:
        request["parameters"] = {"sequence_id": _sequence_id(model), "sequence_start": True, "sequence_end": True}
    has_binary_reply = _has_binary_reply(model) and REQUEST not in arrays
    if has_binary_reply:
        request.setdefault("parameters", {})["binary_data_output"] = True
    return Body(_dumps(request), b"".join(buffers), has_binary_reply)


def _sequence_id(model: ModelSpec) -> int | str:
    takes_text = "TYPE_STRING" in json.dumps(model.config["sequence_batching"].get("control_input", []))
    return "example" if takes_text else 1


def _has_binary_reply(model: ModelSpec) -> bool:
    return any(spec.datatype in _NOT_IN_JSON for spec in model.outputs.values())


def _as_json(array: np.ndarray, datatype: str) -> list[Any] | None:
    """The flat values, or None if Triton cannot take them as JSON."""
    if datatype in _NOT_IN_JSON:
        return None
    if datatype == "FP32":
        return [float(str(value)) for value in array.flat]  # 5.1, and not 5.099999904632568
    if datatype != "BYTES":
        return array.ravel().tolist()
    try:
        texts = [cell.decode() if isinstance(cell, bytes) else cell for cell in array.flat]
    except UnicodeDecodeError:
        return None
    return texts if all(isinstance(text, str) and "\0" not in text for text in texts) else None


def _dumps(value: Any) -> str:
    """Text stays readable, unless it has a character that a terminal would hide or act on."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value, separators=(",", ":"))
