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
import pandas as pd

from .. import recipes
from ..runtime import codec, rows
from ..runtime.worker import example
from ..runtime.worker.scoring import Scorer
from . import Refused, agreement, flavors, guards, samples
from .proof import Compiled, Proof


def main(folder: str) -> None:
    """Reads `job` in the folder, and writes `report.json` and, if all is well, `model.onnx` and `references`."""
    job = codec.loads(Path(folder, "job").read_bytes())
    try:
        report = _compile(job, Path(folder))
    except Exception as error:
        traceback.print_exc()
        report = {"error": str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"}
    Path(folder, "report.json").write_text(json.dumps(report))


def _compile(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    score = Scorer(job["model"], job["inputs"])
    data = example.load(score.model, job["model"])[0] if job["data"] is None else job["data"]
    if not rows.count(data):
        raise Refused("It has no input example to compare the answers on. Name a file with compile_data=PATH.")
    expected = score(copy.deepcopy(data), None)
    if not isinstance(expected, np.ndarray) and job["flavor"] != "pytorch":
        raise Refused(f"It returns a {type(expected).__name__}, and only arrays are supported.")
    declared = {port["dtype"] for port in job["inputs"]}
    failures = []
    for floats in flavors.float_types(score.model, job["flavor"], "float32" in declared and "float64" not in declared):
        try:
            return _compile_in(floats, score, job, data, expected, folder)
        except Exception as error:
            failures.append(error)
    raise next((failure for failure in failures if isinstance(failure, Refused)), failures[-1])


def _compile_in(
    floats: str, score: Scorer, job: dict[str, Any], data: Any, expected: Any, folder: Path
) -> dict[str, Any]:
    inputs = _inputs(data, job["inputs"], floats, keep_type=job["flavor"] == "pytorch")
    graph, gives_labels = flavors.convert(score.model, job, recipes.feed(data, {"inputs": inputs}))
    for entry, port in zip(inputs, graph.graph.input):  # converters change names that they dislike
        entry["tensor"] = port.name
    recipe = {"inputs": inputs, "result": _keep_one_output(graph, gives_labels, expected)}
    got = Compiled(graph, recipe)(data)
    table = samples.Table(data, inputs)
    proof = Proof(score, job, table, np.asarray(expected), gives_labels)
    given = proof.given(data, np.asarray(expected))
    if difference := agreement.difference(got, given):
        raise Refused(f"{difference.removesuffix('.')}, and tolerance={job['tolerance']:g}.")

    guarded = copy.deepcopy(graph)
    _guard(guarded, recipe, proof, table)
    generated = proof.on_generated_rows(Compiled(guarded, recipe))
    _guard(graph, recipe, proof, table)  # again, since the generated rows can add to what is refused
    _name_input_after(recipe, graph)

    onnx.save(graph, folder / "model.onnx")
    # Rows can be left out only where each has its own answer.
    count = proof.rows_of_a_kind if len(given.expected) == rows.count(data) else None
    first_rows = [part if count is None else rows.cut(part, 0, count) for part in given]
    (folder / "references").write_bytes(codec.dumps([first_rows, *map(list, generated)]))
    return {
        "recipe": recipe,
        "max_difference": float(agreement.gaps(got, given.expected).max()),
        "rows_compared": rows.count(data),
        "rows_generated": sum(len(reference.expected) for reference in generated),
    }


def _guard(graph: Any, recipe: recipes.Recipe, proof: Proof, table: samples.Table) -> None:
    """The client refuses by the recipe, and can name the row. The graph refuses what any other client sends."""
    for kind, labels in proof.refused.items():
        for entry, places in guards.locate(recipe, labels) if labels else []:
            if kind == "negative" or np.dtype(entry["dtype"]).kind == "f":  # an integer cannot be the others
                entry.setdefault("refuses", {})[kind] = None if len(labels) == len(table.columns) else places
    guards.add(graph, recipe, proof.categories)


def _inputs(data: Any, ports: list[dict[str, Any]], floats: str, keep_type: bool) -> list[dict[str, Any]]:
    """One packed input if all columns are numbers, which is the faster way; else one for each column."""
    by_column = bool(ports) and ports[0]["kind"] != "tensor"
    if not isinstance(data, pd.DataFrame) or (ports and not by_column):
        if isinstance(data, dict) and len(data) > 1:
            raise Refused("Several named tensors are not supported.")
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


def _name_input_after(recipe: recipes.Recipe, graph: Any) -> None:
    """Triton then refuses a client that still packs columns by an older recipe, and it fetches the new one."""
    port, entry = graph.graph.input[0], recipe["inputs"][0]
    entry["tensor"] = f"{port.name}_{hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:6]}"
    graph.graph.node.insert(0, onnx.helper.make_node("Identity", [entry["tensor"]], [port.name]))
    port.name = entry["tensor"]
