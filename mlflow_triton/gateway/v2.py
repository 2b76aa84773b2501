"""The JSON of the V2 inference protocol, with the content types that MLServer's codecs add."""

from __future__ import annotations

import base64
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ..inference import json_requests, results
from ..inference.call import Call
from ..inference.predictor import Predictor
from ..inference.spec import ModelSpec
from ..runtime import ROWS, DataError, casts
from ..schema import DTYPES, datatype_of
from . import bodies, sizes

Json = dict[str, Any]
_OF_THE_PROTOCOL = ("content_type", "headers", "binary_data_output")
_ONLY_OUTPUT = "output-1"
_DECODERS: dict[str, Callable[[str], Any]] = {"pd_json": bodies.json_value, "base64": base64.b64decode}


@dataclasses.dataclass
class _Input:
    name: str
    datatype: str
    content_type: str | None
    cells: np.ndarray
    """Of objects, in the tensor's shape. A null is None."""

    def column(self) -> np.ndarray:
        """Its cells if it has one for each row, and else its rows."""
        if self.cells.size == len(self.cells):
            return self.cells.reshape(-1)
        return np.fromiter(self.cells.tolist(), object, len(self.cells))

    def typed(self, cells: np.ndarray) -> Any:
        if self.content_type == "datetime":
            return json_requests.dates(pd.Series(cells.ravel()), self.name).array
        is_whole = self.datatype.startswith(("FP", "BF")) or not pd.isna(cells).any()
        has_numbers = self.datatype != "BYTES" and cells.size == self.cells.size
        return casts.to_numbers(cells, DTYPES[self.datatype], self.name) if has_numbers and is_whole else cells


def answer(predictor: Predictor, body: bytes, call: Call) -> tuple[str, str | None]:
    """The reply's JSON, and the release."""
    model = predictor.describe()
    request = bodies.json_object(body)
    request_id = str(request.get("id") or call.request_id)
    if bodies.REQUEST_ID.fullmatch(request_id):
        call.request_id = request_id  # in place, so that the reply's header and the log have it too
    try:
        parameters = dict(request.get("parameters") or {})
        data = _data([_read(each) for each in request["inputs"]], parameters.get("content_type"), model)
        wanted = [each["name"] for each in request.get("outputs") or ()]
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DataError(f"The body is no V2 inference request ({type(error).__name__}: {error}).") from None
    params = {key: value for key, value in parameters.items() if key not in _OF_THE_PROTOCOL}
    bodies.check_params(params, model)
    result: Any = predictor.run(data, dataclasses.replace(call, params=params or None))
    content_type, outputs = _outputs(result["predictions"] if isinstance(result, dict) else dict(result["outputs"]))
    if unknown := [name for name in wanted if all(name != each["name"] for each in outputs)]:
        raise DataError(f"The model has no output {unknown[0]!r}. It has {[each['name'] for each in outputs]}.")
    reply = {"model_name": model.name, "id": request_id, "parameters": {"content_type": content_type}}
    chosen = [each for each in outputs if not wanted or each["name"] in wanted]
    return results.dumps({**reply, "outputs": chosen}), result.release


def _read(entry: Json) -> _Input:
    name, datatype, shape = entry["name"], entry["datatype"], entry["shape"]
    if datatype not in DTYPES:
        raise DataError(f"Input {name!r} has the unknown datatype {datatype!r}.")
    values = _flat(entry["data"])
    if not all(type(size) is int and size >= -1 for size in shape) or (
        -1 not in shape and math.prod(shape) != len(values)
    ):
        raise DataError(f"Input {name!r} has {len(values)} values, which do not fill the shape {shape}.")
    sizes.check(8 * abs(math.prod(filter(None, shape))), f"Input {name!r}")
    content_type = (entry.get("parameters") or {}).get("content_type")
    if decode := _DECODERS.get(content_type or ""):
        values = [each if each is None else decode(each) for each in values]
    cells = np.fromiter(values, object, len(values)).reshape(shape or [1])
    if not values and math.prod(itertools.takewhile(bool, cells.shape)) > 1:
        raise DataError(f"Input {name!r} has rows without values, by its shape {shape}.")
    return _Input(name, datatype, content_type, cells)


def _flat(data: Any) -> list[Any]:
    values = data if isinstance(data, list) else [data]
    while values and all(type(each) is list for each in values):
        values = [cell for row in values for cell in row]
    return values


def _data(inputs: list[_Input], content_type: str | None, model: ModelSpec) -> Any:
    if len({each.name for each in inputs}) < max(len(inputs), 1):
        raise DataError("The request needs at least one input, and each name only once.")
    columns = model.signature.get("inputs", []) if model.model_kind.is_pyfunc else []
    takes_tensors = not model.model_kind.is_pyfunc or (columns and columns[0]["type"] == "tensor")
    named = {str(each["name"]) for each in columns if "name" in each} if columns else set(model.inputs)
    first = inputs[0]
    if model.traits.get("takes_list") and len(inputs) == 1 and first.name not in named:
        return first.column().tolist()
    if content_type != "pd" and len(inputs) == 1 and (first.name not in named or first.name == ROWS):
        is_text = "str" in (content_type, first.content_type) and not takes_tensors
        return first.column().tolist() if is_text else first.typed(first.cells)
    if content_type != "pd" and (takes_tensors or (not columns and content_type == "dict")):
        return {each.name: each.typed(each.cells) for each in inputs}
    frame = _frame(inputs, [] if takes_tensors else columns)
    return frame.to_dict("records") if model.traits.get("takes_list") else frame


def _frame(inputs: list[_Input], columns: list[Json]) -> pd.DataFrame:
    if len({len(each.cells) for each in inputs}) > 1:
        raise DataError(
            f"The inputs have different numbers of rows: { {each.name: len(each.cells) for each in inputs} }."
        )
    kinds = {str(column.get("name")): column["type"] for column in columns}
    values = {}
    for each in inputs:
        cells = each.column()
        if kinds.get(each.name) == "binary":  # the pandas codec writes bytes as their text
            cells = np.array([cell.encode() if isinstance(cell, str) else cell for cell in cells], object)
        values[each.name] = pd.Series(cells if each.name in kinds else each.typed(cells))
    declared = json_requests.typed_frame(
        pd.DataFrame({name: values[name] for name in values if name in kinds}), columns
    )
    undeclared = pd.DataFrame({name: values[name] for name in values if name not in kinds})
    return declared if len(declared.columns) else undeclared


def _outputs(value: Any) -> tuple[str, list[Json]]:
    """The content type by which MLServer's client decodes the reply, and the tensors."""
    if isinstance(value, pd.Series):
        value = value.to_frame(_ONLY_OUTPUT if value.name is None else value.name)
    if isinstance(value, pd.DataFrame):
        return "pd", [_output(str(label), column.to_numpy()) for label, column in value.items()]
    if isinstance(value, dict) and value and all(isinstance(each, np.ndarray) for each in value.values()):
        return "dict", [_output(str(name), array) for name, array in value.items()]
    if not isinstance(value, np.ndarray):
        cells = value if isinstance(value, list) else [value]
        is_numeric = len(set(map(type, cells))) == 1 and isinstance(cells[0], (int, float, np.number, np.bool_))
        value = np.array(cells) if is_numeric else np.fromiter(cells, object, len(cells))
    output = _output(_ONLY_OUTPUT, value)
    content_type = output["parameters"]["content_type"]
    return "np" if content_type == "np" else "str", [output]


def _output(name: str, array: np.ndarray) -> Json:
    datatype = datatype_of(array.dtype) or "BYTES"
    content_type, cells = _as_text(array.ravel()) if datatype == "BYTES" else ("np", results.jsonable(array.ravel()))
    shape = array.shape if array.ndim > 1 else (array.size, 1)
    parameters = {"content_type": content_type}
    return {"name": name, "shape": shape, "datatype": datatype, "parameters": parameters, "data": cells}


def _as_text(array: np.ndarray) -> tuple[str, list[Any]]:
    if array.dtype.kind == "M":
        return "datetime", [None if pd.isna(each) else each.isoformat() for each in pd.DatetimeIndex(array)]
    cells = results.jsonable(array)
    if all(isinstance(cell, str) for cell in cells):
        return "str", cells
    if all(isinstance(cell, bytes) for cell in array):
        return "base64", [base64.b64encode(cell).decode() for cell in array]
    return "pd_json", [results.dumps(cell) for cell in cells]
