"""Converts a model to ONNX in its own environment, and compares the answers. The client runs it."""

from __future__ import annotations

import copy
import hashlib
import json
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd

from . import codec, example, native, rows
from .scoring import Scorer

OPSET = 18
ML_OPSET = 3


def main(folder: str) -> None:
    """Reads `job` in the folder, and writes `report.json` and, if all is well, `model.onnx`."""
    job = codec.loads(Path(folder, "job").read_bytes())
    try:
        report = _compile(job, Path(folder, "model.onnx"))
    except Exception as error:
        traceback.print_exc()
        report = {"error": str(error) if isinstance(error, _Refused) else f"{type(error).__name__}: {error}"}
    Path(folder, "report.json").write_text(json.dumps(report))


class _Refused(Exception):
    pass


def _compile(job: dict[str, Any], target: Path) -> dict[str, Any]:
    score = Scorer(job["model"], job["inputs"])
    data = example.load(score.model, job["model"])[0] if job["data"] is None else job["data"]
    if not rows.count(data):
        raise _Refused("It has no input example to compare the answers on. Name a file with compile_data=PATH.")
    expected = score(copy.deepcopy(data), None)
    if not isinstance(expected, np.ndarray) and job["flavor"] != "pytorch":
        raise _Refused(f"It returns a {type(expected).__name__}, and only arrays are supported.")
    failures = []
    # Doubles keep a linear model's answers exactly, but not every converter or operator takes them.
    for floats in ("float64", "float32") if job["flavor"] == "sklearn" else ("float32",):
        try:
            inputs = _inputs(data, job["inputs"], floats, keep_type=job["flavor"] == "pytorch")
            arrays = native.feed(data, {"inputs": inputs})
            graph, gives_labels = _CONVERTERS[job["flavor"]](score.model, job, arrays)
            for entry, port in zip(inputs, graph.graph.input):  # converters change names that they dislike
                entry["tensor"] = port.name
            recipe = {"inputs": inputs, "result": _keep_one_output(graph, gives_labels, expected)}
            _name_input_after(recipe, graph)
            difference = _compare(graph, recipe, data, expected, job["tolerance"], gives_labels)
        except Exception as error:
            failures.append(error)
            continue
        onnx.save(graph, target)
        return {"recipe": recipe, "max_difference": difference, "rows_compared": rows.count(data)}
    raise next((failure for failure in failures if isinstance(failure, _Refused)), failures[-1])


def _inputs(data: Any, ports: list[dict[str, Any]], floats: str, keep_type: bool) -> list[dict[str, Any]]:
    """One packed input if all columns are numbers, which is the faster way; else one for each column."""
    by_column = bool(ports) and ports[0]["kind"] != "tensor"
    if not isinstance(data, pd.DataFrame) or (ports and not by_column):
        if isinstance(data, dict) and len(data) > 1:
            raise _Refused("Several named tensors are not supported.")
        entry = {"tensor": "input", "dtype": ports[0]["dtype"] if ports and keep_type else floats}
        return [{**entry, "key": next(iter(data))} if isinstance(data, dict) else entry]
    names = [port["name"] for port in ports] if by_column and ports[0]["name"] is not None else data.columns.tolist()
    numeric = {name: pd.api.types.is_numeric_dtype(data[name]) for name in names}
    if all(numeric.values()):
        return [{"tensor": "input", "dtype": floats, "columns": names}]
    return [
        {"tensor": str(name), "key": name, "dtype": floats if numeric[name] else "object", "column": True}
        for name in names
    ]


def _types(arrays: dict[str, np.ndarray], module: Any) -> list[tuple[str, Any]]:
    kinds = {"float64": module.DoubleTensorType, "float32": module.FloatTensorType, "object": module.StringTensorType}
    return [(name, kinds[array.dtype.name]([None, *array.shape[1:]])) for name, array in arrays.items()]


def _sklearn(model: Any, job: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[Any, bool]:
    import skl2onnx
    import sklearn.base
    from skl2onnx.common import data_types

    raw, method = model.get_raw_model(), job["predict_fn"]
    if method not in ("predict", "predict_proba"):
        raise _Refused(f"Its predict function, {method}, is not supported.")
    last = raw.steps[-1][1] if hasattr(raw, "steps") else raw
    _register_boosted_trees(last)
    classifies = sklearn.base.is_classifier(raw)
    if len(arrays) == 1 and hasattr(raw, "feature_names_in_"):
        raw = _by_position(raw)
    graph = skl2onnx.convert_sklearn(
        raw,
        initial_types=_types(arrays, data_types),
        target_opset={"": OPSET, "ai.onnx.ml": ML_OPSET},
        options={"zipmap": False} if classifies else None,
    )
    return graph, classifies and method == "predict"


def _by_position(model: Any) -> Any:
    """A copy whose first ColumnTransformer picks columns by number, as one packed input needs."""
    model = copy.deepcopy(model)
    first = model.steps[0][1] if hasattr(model, "steps") else model
    if hasattr(first, "transformers_"):
        places = first._transformer_to_input_indices
        first.transformers_ = [(name, step, list(places[name])) for name, step, _ in first.transformers_]
    return model


def _register_boosted_trees(estimator: Any) -> None:
    """skl2onnx converts a pipeline that ends in XGBoost or LightGBM only if told how."""
    library = type(estimator).__module__.partition(".")[0]
    if library not in ("xgboost", "lightgbm"):
        return
    import skl2onnx
    from skl2onnx.common import shape_calculator as shapes

    if library == "xgboost":
        from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost as convert
    else:
        from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm as convert
    classifies = hasattr(estimator, "classes_")
    skl2onnx.update_registered_converter(
        type(estimator),
        type(estimator).__name__,
        shapes.calculate_linear_classifier_output_shapes
        if classifies
        else shapes.calculate_linear_regressor_output_shapes,
        convert,
        options={"nocl": [True, False], "zipmap": [True, False, "columns"]} if classifies else None,
    )


def _boosted_trees(model: Any, job: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[Any, bool]:
    import onnxmltools
    from onnxmltools.convert.common import data_types

    raw, types = copy.deepcopy(model.get_raw_model()), _types(arrays, data_types)
    if len(arrays) > 1:
        raise _Refused("Text and category columns are not supported for this library.")
    if job["flavor"] == "lightgbm":
        return onnxmltools.convert_lightgbm(raw, initial_types=types, zipmap=False), hasattr(raw, "classes_")
    # The converter reads features by number only.
    (raw.get_booster() if hasattr(raw, "get_booster") else raw).feature_names = None
    return onnxmltools.convert_xgboost(raw, initial_types=types), hasattr(raw, "classes_")


def _pytorch(model: Any, job: dict[str, Any], arrays: dict[str, np.ndarray]) -> tuple[Any, bool]:
    import io

    import torch

    (array,) = arrays.values()
    given = (torch.from_numpy(np.concatenate([array, array])),)  # one row would fix the batch size at 1
    names, raw = {"input_names": ["input"], "output_names": ["output"], "opset_version": OPSET}, model.get_raw_model()
    if isinstance(raw, torch.jit.ScriptModule):
        buffer = io.BytesIO()
        torch.onnx.export(raw, given, buffer, dynamo=False, dynamic_axes={"input": [0], "output": [0]}, **names)
        return onnx.load_from_string(buffer.getvalue()), False
    exported = next(Path(job["model"]).glob("data/*.pt2"), None)
    if exported:
        program = torch.onnx.export(torch.export.load(exported), dynamo=True, **names)
    else:
        program = torch.onnx.export(raw, given, dynamo=True, dynamic_shapes=({0: torch.export.Dim.AUTO},), **names)
    return program.model_proto, False


_CONVERTERS = {"sklearn": _sklearn, "xgboost": _boosted_trees, "lightgbm": _boosted_trees, "pytorch": _pytorch}


def _keep_one_output(graph: Any, gives_labels: bool, expected: Any) -> dict[str, Any]:
    """A classifier's graph gives labels and then probabilities; pyfunc gives one of them."""
    outputs = graph.graph.output
    has_both = len(outputs) > 1
    del outputs[slice(1, None) if gives_labels else slice(None, -1)]
    array = np.asarray(expected)
    if has_both and gives_labels:  # onnxmltools declares one row
        outputs[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    if not gives_labels and array.ndim == 2 and len(outputs[0].type.tensor_type.shape.dim) == 2:
        outputs[0].type.tensor_type.shape.dim[1].dim_value = array.shape[1]
    return {
        "style": "frame_for_frame" if isinstance(expected, pd.DataFrame) else "array",
        "output": outputs[0].name,
        "dtype": array.dtype.str,
        "flat": array.ndim == 1,
        "part": 1 if has_both and not gives_labels and array.ndim == 1 else None,  # a binary Booster's P(1)
    }


def _name_input_after(recipe: native.Recipe, graph: Any) -> None:
    """Triton then refuses a client that still packs columns by an older recipe, and it fetches the new one."""
    port, entry = graph.graph.input[0], recipe["inputs"][0]
    entry["tensor"] = f"{port.name}_{hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:6]}"
    graph.graph.node.insert(0, onnx.helper.make_node("Identity", [entry["tensor"]], [port.name]))
    port.name = entry["tensor"]
    if not any(opset.domain == "" for opset in graph.opset_import):
        graph.opset_import.add(domain="", version=OPSET)


def _compare(graph: Any, recipe: native.Recipe, data: Any, expected: Any, tolerance: float, labels: bool) -> float:
    """The largest difference."""
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    arrays = native.feed(data, recipe)
    for name, array in arrays.items():
        if array.dtype == object and pd.isna(array).any():
            raise _Refused(f"The column {name!r} has missing text, which ONNX cannot take.")
    (output,) = session.run(None, arrays)
    got, wanted = np.asarray(native.result({recipe["result"]["output"]: output}, data, recipe)), np.asarray(expected)
    if got.shape != wanted.shape:
        raise _Refused(f"The converted model gives the shape {got.shape}, and the original {wanted.shape}.")
    if labels or wanted.dtype.kind != "f":
        gaps, wrong = np.zeros(1), got != wanted
    else:
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        gaps = np.where(same, 0, np.abs(got.astype(float) - wanted))
        wrong = ~same & ~(gaps <= tolerance * np.maximum(1, np.abs(wanted)))
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        largest = f" The largest difference is {gaps.max():.3g}, and tolerance={tolerance:g}." if gaps.any() else ""
        raise _Refused(
            f"The answers differ in {wrong.sum()} of {wrong.size} values. Row {place[0]} gets {got[place]} "
            f"instead of {wanted[place]}.{largest}"
        )
    return float(gaps.max())
