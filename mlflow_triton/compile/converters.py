"""The converter of each flavor that can be compiled. A flavor's libraries are imported only when it is converted."""

from __future__ import annotations

import copy
import io
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import onnx

from . import trees
from .exchange import Refused, Task
from .samples import KnownValues

OPSET = 18
ML_OPSET = 3
_LOWEST_OPSET = 15  # enough for the nodes that we add, and the most that onnxmltools writes for
_ROUND_TO_FLOAT32 = ("sklearn.tree.", "sklearn.ensemble._forest", "xgboost.")
Arrays = dict[str, np.ndarray]


class Converter(NamedTuple):
    convert: Callable[[Any, Task, Arrays], tuple[Any, bool]]
    """Gives the graph, and whether pyfunc's answer is its first output, the class labels."""
    packages: tuple[str, ...]
    """What it needs beside the model's own requirements."""


def raw_model(model: Any) -> Any:
    """The library's own object. Before MLflow 2.16, only the flavor's wrapper has it."""
    if hasattr(model, "get_raw_model"):
        return model.get_raw_model()
    wrapper = vars(model._model_impl)
    return next(wrapper[key] for key in ("sklearn_model", "xgb_model", "lgb_model", "pytorch_model") if key in wrapper)


def convert(model: Any, task: Task, arrays: Arrays) -> tuple[Any, bool]:
    graph, gives_labels = CONVERTERS[task["flavor"]].convert(model, task, arrays)
    versions = {"": _LOWEST_OPSET, "ai.onnx.ml": ML_OPSET}
    for opset in graph.opset_import:
        versions[opset.domain] = max(opset.version, versions.get(opset.domain, 0))
    del graph.opset_import[:]
    graph.opset_import.extend(onnx.helper.make_opsetid(*item) for item in versions.items())
    graph.ir_version = max(graph.ir_version, 8)
    return graph, gives_labels


def float_types(model: Any, task: Task) -> tuple[str, ...]:
    """The types in which to try sending numbers, starting with the one that the model itself computes in."""
    if task["flavor"] in ("xgboost", "pytorch"):
        return ("float32",)
    declared = {port["dtype"] for port in task["inputs"]}
    takes_float32 = "float32" in declared and "float64" not in declared
    if takes_float32 or type(raw_model(model)).__module__.startswith(_ROUND_TO_FLOAT32):
        return ("float32", "float64")
    return ("float64", "float32")  # not every converter or operator takes doubles


def known_values(model: Any, flavor: str, columns: list[Any]) -> dict[Any, KnownValues]:
    if flavor != "sklearn":
        return {}
    from . import pipelines

    return pipelines.known_values(raw_model(model), columns)


def _sklearn(model: Any, task: Task, arrays: Arrays) -> tuple[Any, bool]:
    from skl2onnx.common import data_types
    from sklearn.base import is_classifier

    from . import pipelines

    method = task["predict_fn"]
    if method not in ("predict", "predict_proba"):
        raise Refused(f"Its predict function, {method}, is not supported.")
    tensor_types = {
        "float64": data_types.DoubleTensorType,
        "float32": data_types.FloatTensorType,
        "object": data_types.StringTensorType,
    }
    types = [(name, tensor_types[array.dtype.name]([None, *array.shape[1:]])) for name, array in arrays.items()]
    doubles = any(array.dtype == np.float64 for array in arrays.values())
    raw = raw_model(model)
    graph = pipelines.convert(raw, types, {"": OPSET, "ai.onnx.ml": ML_OPSET}, doubles)
    return graph, is_classifier(raw) and method == "predict"


def _boosted_trees(model: Any, task: Task, arrays: Arrays) -> tuple[Any, bool]:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    (name, array), *others = arrays.items()
    if others or array.dtype == object:
        raise Refused("Text and category columns are not supported for this library.")
    raw = copy.deepcopy(raw_model(model))
    types = [(name, FloatTensorType([None, *array.shape[1:]]))]
    if task["flavor"] == "lightgbm":
        graph = onnxmltools.convert_lightgbm(raw, initial_types=types, zipmap=False)
        trees.restore_splits(graph, trees.splits_in_doubles(raw) or [])
        graph.graph.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    else:
        booster = raw.get_booster() if hasattr(raw, "get_booster") else raw
        booster.feature_names = None  # the converter reads features by number only
        graph = onnxmltools.convert_xgboost(raw, initial_types=types)
    return graph, hasattr(raw, "classes_")


def _pytorch(model: Any, task: Task, arrays: Arrays) -> tuple[Any, bool]:
    import torch

    (array,) = arrays.values()
    given = (torch.from_numpy(np.concatenate([array, array])),)  # one row would fix the batch size at 1
    common = {"input_names": ["input"], "output_names": ["output"], "opset_version": OPSET}
    raw = raw_model(model)
    if isinstance(raw, torch.jit.ScriptModule):
        buffer = io.BytesIO()
        torch.onnx.export(raw, given, buffer, dynamo=False, dynamic_axes={"input": [0], "output": [0]}, **common)
        return onnx.load_from_string(buffer.getvalue()), False
    exported = next(Path(task["model"]).glob("data/*.pt2"), None)
    if exported:
        program = torch.onnx.export(torch.export.load(exported), dynamo=True, **common)
    else:
        program = torch.onnx.export(raw, given, dynamo=True, dynamic_shapes=({0: torch.export.Dim.AUTO},), **common)
    return program.model_proto, False


CONVERTERS = {
    "sklearn": Converter(_sklearn, ("onnxmltools", "skl2onnx")),
    "xgboost": Converter(_boosted_trees, ("onnxmltools", "skl2onnx")),
    "lightgbm": Converter(_boosted_trees, ("onnxmltools", "skl2onnx")),
    "pytorch": Converter(_pytorch, ("onnxscript",)),
}
