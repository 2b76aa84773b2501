"""What the steps of an ONNX graph tell about its rows, before anything is evaluated."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx

from . import onnx_graph

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
# A trial on some rows could pass by luck with these.
_DOUBTFUL = {
    "draws random numbers": (
        *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    ),
    "takes its scale from all rows": ("DynamicQuantizeLinear",),
    "may add up values of other rows": ("CumSum",),
    "has steps that only some rows may reach": ("If", "Loop", "Scan", "SequenceMap"),
    "gives a shape that depends on the values": (
        *("Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "StringNormalizer", "StringSplit", "Unique"),
    ),
}
_INPUTS_READ = {"Shape": 0, "Size": 0, "CastLike": 1}  # of the others, they read only the shape or the type


def doubtful_step(model: Any) -> str | None:
    """What speaks against batching, if any step does."""
    for node in model.graph.node:
        if node.domain not in _STANDARD_DOMAINS:
            return f"its operator {node.op_type} is not a standard one"
        if node.op_type == "Dropout" and any(node.input[2:]):
            return "its operator Dropout can be in training mode"
        for reason, operators in _DOUBTFUL.items():
            if node.op_type in operators:
                return f"its operator {node.op_type} {reason}"
    return None


def origins(model: Any, inputs: Iterable[str]) -> dict[str, frozenset[str]]:
    """For each tensor that is computed from the inputs, those inputs whose values reach it."""
    found = {name: frozenset([name]) for name in inputs}
    computed = {}
    known = {"", *found, *(tensor.name for tensor in model.graph.initializer)}
    for node in model.graph.node:
        if not known.issuperset(node.input):
            raise ValueError("its steps are out of order")
        known.update(node.output)
        if any(name in found for name in node.input):
            read = node.input[: _INPUTS_READ.get(node.op_type)]
            reaching = frozenset(origin for name in read for origin in found.get(name, ()))
            for name in filter(None, node.output):
                found[name] = computed[name] = reaching
    return computed


def with_outputs(path: Path, names: Iterable[str]) -> bytes:
    """The graph as it is served, with its weights inside it, and with these tensors as further outputs."""
    model = onnx.load(path, format="protobuf")
    onnx_graph.remove_zipmaps(model)
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    return model.SerializeToString()
