"""Nodes that fail a request which the original model would refuse. ONNX's operators would answer it.

ONNX has no assertion. A lookup past the end of an array fails, and the error quotes the node's name.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from .. import recipes

_ML = "ai.onnx.ml"


def add(graph: Any, recipe: recipes.Recipe, categories: dict[Any, list[Any]]) -> None:
    """Guard against what the recipe's inputs refuse, and against other values than these columns' categories."""
    guards = _Guards()
    for entry in recipe["inputs"]:
        for kind, places in entry.get("refuses", {}).items():
            values = guards.floats(entry, places)
            names = ", ".join(str(recipes.column_name(entry, place)) for place in (places or [None])[:10])
            guards.forbid(guards.test(kind, values), f"The model takes no {kind} value in {names}")
    for label, known in categories.items():
        entry, places = locate(recipe, [label])[0]
        known = [value for value in known if not pd.isna(value)]
        guards.forbid(guards.unknown(entry, places, known), f"The model has not seen this category of {label}")
    if guards.nodes:
        guards.attach(graph)


def locate(recipe: recipes.Recipe, labels: list[Any]) -> list[tuple[dict[str, Any], list[int] | None]]:
    """The inputs that hold these columns, each with their places in it. None stands for the whole input."""
    first = recipe["inputs"][0]
    if "column" in first:
        return [(entry, None) for entry in recipe["inputs"] if entry["key"] in labels]
    if "columns" in first:
        places = {label: place for place, label in enumerate(first["columns"])}
        return [(first, [places[label] for label in labels])]
    return [(first, labels if isinstance(labels[0], int) else None)]


class _Guards:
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

    def floats(self, entry: dict[str, Any], places: list[int] | None) -> str:
        values = entry["tensor"]
        if places is not None:
            values = self.node("Gather", values, self.constant(places), axis=1)
        is_float = entry["dtype"] in ("float32", "float64")
        return values if is_float else self.node("Cast", values, to=TensorProto.FLOAT)

    def test(self, kind: str, values: str) -> str:
        if kind == "fractional":
            return self.node("Greater", values, self.node("Floor", values))
        if kind == "negative":
            return self.node("Less", values, self.node("CastLike", self.constant(0), values))
        return self.node({"missing": "IsNaN", "infinite": "IsInf"}[kind], values)

    def unknown(self, entry: dict[str, Any], places: list[int] | None, known: list[Any]) -> str:
        lookup = {"domain": _ML, "values_int64s": [0] * len(known), "default_int64": 1}
        if entry["dtype"] == "object":
            return self.node("LabelEncoder", entry["tensor"], keys_strings=[str(each) for each in known], **lookup)
        values = self.floats(entry, places)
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
        output, unguarded = graph.graph.output[0].name, "mlflow_triton_unguarded"
        for node in graph.graph.node:
            for names in (node.input, node.output):
                names[:] = [unguarded if name == output else name for name in names]
        start = self.node("Reshape", self._passed, self.constant([1]))
        end = self.constant([np.iinfo(np.int64).max])
        graph.graph.node.extend([*self.nodes, helper.make_node("Slice", [unguarded, start, end], [output])])
