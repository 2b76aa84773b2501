"""The converter's entry point: it converts a model to ONNX, and compares the answers."""

from __future__ import annotations

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas as pd

from ..runtime import codec, recipes, rows
from ..runtime.recipes import InputRecipe, Recipe, ResultRecipe
from ..runtime.worker import example
from ..runtime.worker.scoring import Scorer
from . import agreement, converters, exchange, guards, samples
from .comparison import Comparison, ConvertedModel
from .exchange import Refused, Report, Task


def main(folder: str) -> None:
    """Read the task in the folder, and write either the model and a report, or a refusal."""
    task = codec.loads(Path(folder, exchange.TASK).read_bytes())
    try:
        graph, report = _compile(task)
        onnx.save(graph, Path(folder, exchange.MODEL))
        Path(folder, exchange.REPORT).write_bytes(codec.dumps(report))
    except Exception as error:
        reason = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
        Path(folder, exchange.REFUSAL).write_text(reason, encoding="utf-8", errors="replace")


def _compile(task: Task) -> tuple[Any, Report]:
    score = Scorer(task["model"], task["inputs"])
    data = example.load(score.model, task["model"])[0] if task["data"] is None else task["data"]
    if not rows.count(data):
        raise Refused(exchange.NO_ROWS)
    expected = score(copy.deepcopy(data), None)
    if not isinstance(expected, np.ndarray) and task["flavor"] != "pytorch":
        raise Refused(f"It returns a {type(expected).__name__}, and only arrays are supported.")
    failures = []
    for float_type in converters.float_types(score.model, task):
        try:
            return _compile_in(float_type, score, task, data, expected)
        except Exception as error:
            failures.append(error)
    raise next((failure for failure in failures if isinstance(failure, Refused)), failures[-1])


def _compile_in(float_type: str, score: Scorer, task: Task, data: Any, expected: Any) -> tuple[Any, Report]:
    inputs = _input_recipes(data, task, float_type)
    graph, gives_labels = converters.convert(score.model, task, recipes.feed(data, {"inputs": inputs}))
    for entry, tensor in zip(inputs, graph.graph.input):  # converters change names that they dislike
        entry["tensor"] = tensor.name
    recipe: Recipe = {"inputs": inputs, "result": _keep_one_output(graph, gives_labels, expected)}
    got = ConvertedModel(graph, recipe)(data)
    expected = np.asarray(expected)
    comparison = Comparison(score, task, samples.Table(data, inputs), expected, gives_labels)
    given = agreement.Reference(data, expected, comparison.slack(expected))
    difference = agreement.difference(got, given)
    if difference:
        raise Refused(f"{difference.removesuffix('.')}, and tolerance={task['tolerance']:g}.")

    guarded = copy.deepcopy(graph)
    _guard(guarded, recipe, comparison)
    generated = comparison.on_generated_rows(ConvertedModel(guarded, recipe))
    _guard(graph, recipe, comparison)  # again, since the generated rows can add to what is refused
    _name_input_after(recipe, graph)

    first_rows = list(given)
    if len(expected) == rows.count(data):  # rows can be left out only where each has its own answer
        first_rows = [rows.cut(part, 0, comparison.rows_per_sample) for part in given]
    return graph, Report(
        recipe=recipe,
        max_difference=float(agreement.gaps(got, expected).max()),
        rows_compared=rows.count(data) or 0,
        rows_generated=sum(len(reference.expected) for reference in generated),
        references=[first_rows, *map(list, generated)],
    )


def _guard(graph: Any, recipe: Recipe, comparison: Comparison) -> None:
    """The client refuses by the recipe, and can name the row. The graph refuses what any other client sends."""
    for kind, columns in comparison.refused.items():
        is_everywhere = len(columns) == len(comparison.table.columns)
        for entry, positions in guards.locate(recipe, columns):
            if kind == "negative" or np.dtype(entry["dtype"]).kind == "f":  # an integer cannot be the others
                entry.setdefault("refuses", {})[kind] = None if is_everywhere else positions
    guards.add(graph, recipe, comparison.categories)


def _input_recipes(data: Any, task: Task, float_type: str) -> list[InputRecipe]:
    """One packed input if all columns are numbers, which is the faster way, and otherwise one for each column."""
    ports = task["inputs"]
    if not isinstance(data, pd.DataFrame) or (ports and ports[0]["kind"] == "tensor"):
        if isinstance(data, dict) and len(data) > 1:
            raise Refused("Several named tensors are not supported.")
        dtype = ports[0]["dtype"] if ports and task["flavor"] == "pytorch" else float_type
        entry: InputRecipe = {"tensor": "input", "dtype": dtype}
        if isinstance(data, dict):
            entry["key"] = next(iter(data))
        return [entry]
    names = [port["name"] for port in ports] if ports and ports[0]["name"] is not None else data.columns.tolist()
    dtypes = {name: float_type if pd.api.types.is_numeric_dtype(data[name]) else "object" for name in names}
    if "object" not in dtypes.values():
        return [{"tensor": "input", "dtype": float_type, "columns": names}]
    return [{"tensor": str(name), "key": name, "dtype": dtypes[name], "column": True} for name in names]


def _keep_one_output(graph: Any, gives_labels: bool, expected: Any) -> ResultRecipe:
    """A classifier's graph gives labels and then probabilities. pyfunc gives one of them."""
    outputs = graph.graph.output
    has_both = len(outputs) > 1
    array = np.asarray(expected)
    if gives_labels:
        del outputs[1:]
    else:
        del outputs[:-1]
    dims = outputs[0].type.tensor_type.shape.dim
    if gives_labels and has_both:  # onnxmltools declares one row
        dims[0].dim_param = "rows"
    if not gives_labels and array.ndim == len(dims) == 2:
        dims[1].dim_value = array.shape[1]
    return {
        "style": "frame_for_frame" if isinstance(expected, pd.DataFrame) else "array",
        "output": outputs[0].name,
        "dtype": array.dtype.str,
        "flat": array.ndim == 1,
        "part": 1 if has_both and not gives_labels and array.ndim == 1 else None,  # a binary Booster's P(1)
    }


def _name_input_after(recipe: Recipe, graph: Any) -> None:
    """Triton then refuses a client that still packs columns by an older recipe, and it fetches the new one."""
    tensor = graph.graph.input[0]
    name = f"{tensor.name}_{hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:6]}"
    graph.graph.node.insert(0, onnx.helper.make_node("Identity", [name], [tensor.name]))
    tensor.name = recipe["inputs"][0]["tensor"] = name
