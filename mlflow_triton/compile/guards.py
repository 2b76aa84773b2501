"""Nodes that fail a request which the original model would refuse. ONNX's operators would answer it.

ONNX has no assertion. A lookup past the end of an array fails, and the error quotes the node's name.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from ..runtime.recipes import InputRecipe, Recipe, column_name

_ML = "ai.onnx.ml"
_UNGUARDED = "mlflow_triton_unguarded"


def add(graph: Any, recipe: Recipe, categories: dict[Any, list[Any]]) -> None:
    """Guard against what the recipe's inputs refuse, and against other values than these columns' categories."""
    guards = _Guards()
    for entry in recipe["inputs"]:
        for kind, positions in entry.get("refuses", {}).items():
            values = guards.floats(entry, positions)
            columns = [column_name(entry, position) for position in positions or []] or [column_name(entry, None)]
            names = ", ".join(map(str, columns[:10]))
            guards.forbid(guards.find(kind, values), f"The model takes no {kind} value in {names}")
    for column, known in categories.items():
        entry, positions = locate(recipe, [column])[0]
        known = [value for value in known if not pd.isna(value)]
        guards.forbid(guards.find_unknown(entry, positions, known), f"The model has not seen this category of {column}")
    if guards.nodes:
        guards.attach(graph)


def locate(recipe: Recipe, columns: list[Any]) -> list[tuple[InputRecipe, list[int] | None]]:
    """The inputs that hold these columns, each with their positions in it. None stands for the whole input."""
    if not columns:
        return []
    first = recipe["inputs"][0]
    if "column" in first:
        return [(entry, None) for entry in recipe["inputs"] if entry["key"] in columns]
    if "columns" in first:
        positions = {column: position for position, column in enumerate(first["columns"])}
        return [(first, [positions[column] for column in columns])]
    return [(first, columns if isinstance(columns[0], int) else None)]


class _Guards:
    """Collects nodes. A method that adds some returns the name of their result."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self._passed = ""
        """A zero that exists only once every guard so far has passed."""

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"mlflow_triton_guard_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def floats(self, entry: InputRecipe, positions: list[int] | None) -> str:
        values = entry["tensor"]
        if positions is not None:
            values = self.node("Gather", values, self.constant(positions), axis=1)
        is_float = entry["dtype"] in ("float32", "float64")
        return values if is_float else self.node("Cast", values, to=TensorProto.FLOAT)

    def find(self, kind: str, values: str) -> str:
        if kind == "fractional":
            return self.node("Greater", values, self.node("Floor", values))
        if kind == "negative":
            return self.node("Less", values, self.node("CastLike", self.constant(0), values))
        return self.node("IsNaN" if kind == "missing" else "IsInf", values)

    def find_unknown(self, entry: InputRecipe, positions: list[int] | None, known: list[Any]) -> str:
        lookup = {"domain": _ML, "values_int64s": [0] * len(known), "default_int64": 1}
        if entry["dtype"] == "object":
            return self.node("LabelEncoder", entry["tensor"], keys_strings=[str(each) for each in known], **lookup)
        values = self.floats(entry, positions)
        whole = self.node("Cast", values, to=TensorProto.INT64)
        present = self.node("Where", self.node("IsNaN", values), self.constant(known[0]), whole)
        return self.node("LabelEncoder", present, keys_int64s=[int(each) for each in known], **lookup)

    def forbid(self, found: str, message: str) -> None:
        count = self.node("ReduceSum", self.node("Cast", found, to=TensorProto.INT32))
        index = self.node("Cast", count, to=TensorProto.INT64)
        zero = self._passed or self.constant([[0]])
        self._passed = self.node("ArrayFeatureExtractor", zero, index, domain=_ML, name=message)

    def attach(self, graph: Any) -> None:
        """Make the output depend on the guards, so that no optimizer drops them."""
        output = graph.graph.output[0].name
        for node in graph.graph.node:
            for names in (node.input, node.output):
                names[:] = [_UNGUARDED if name == output else name for name in names]
        start = self.node("Reshape", self._passed, self.constant([1]))
        end = self.constant([np.iinfo(np.int64).max])
        graph.graph.node.extend([*self.nodes, helper.make_node("Slice", [_UNGUARDED, start, end], [output])])
