"""The serving signature of a TensorFlow SavedModel, read without TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from ..errors import InvalidInput
from ..schema import TensorSpec
from .protobufs import message_class

MAX_BYTES = 2 << 30
_DATATYPES = {1: "FP32", 2: "FP64", 3: "INT32", 4: "UINT8", 5: "INT16", 6: "INT8", 7: "BYTES", 9: "INT64", 10: "BOOL"}
_DATATYPES |= {17: "UINT16", 19: "FP16", 22: "UINT32", 23: "UINT64"}
_MESSAGES = {  # the fields that we read of TensorFlow's saved_model.proto
    "SavedModel": {"graphs": (2, "Graph[]")},
    "Graph": {
        "info": (1, "Info"),
        "code": (2, "Code"),
        "signatures": (5, "SignatureEntry[]"),
        "objects": (7, "Objects"),
    },
    "Info": {"tags": (4, "string[]")},
    "SignatureEntry": {"key": (1, "string"), "value": (2, "Signature")},
    "Signature": {"inputs": (1, "TensorEntry[]"), "outputs": (2, "TensorEntry[]")},
    "TensorEntry": {"key": (1, "string"), "value": (2, "Tensor")},
    "Tensor": {"name": (1, "string"), "dtype": (2, "int32"), "shape": (3, "Shape")},
    "Shape": {"dims": (2, "Dim[]")},
    "Dim": {"size": (1, "int64")},
    "Objects": {"nodes": (1, "Object[]")},
    "Object": {"children": (1, "Child[]"), "function": (6, "Function"), "concrete": (8, "Concrete")},
    "Child": {"node": (1, "int32"), "name": (2, "string")},
    "Function": {"traces": (1, "string[]")},
    "Concrete": {"trace": (1, "string")},
    "Code": {"library": (2, "Library")},
    "Library": {"traces": (1, "Trace[]")},
    "Trace": {"header": (1, "Named"), "steps": (3, "Step[]")},
    "Step": {"operation": (2, "string"), "attributes": (5, "AttributeEntry[]")},
    "AttributeEntry": {"value": (2, "Attribute")},
    "Attribute": {"function": (10, "Named")},
    "Named": {"name": (1, "string")},
}


def signature(
    path: Path, tags: Sequence[str] = ("serve",), key: str | None = None
) -> tuple[str, list[TensorSpec], list[TensorSpec]]:
    """A signature's key, inputs and outputs. Without `key`, that of serving_default, or of the only one."""
    entries = (entry for graph in _graphs(path, tags) for entry in graph.signatures)
    found = {entry.key: entry.value for entry in entries if not entry.key.startswith("__")}
    key = key or (next(iter(found)) if len(found) == 1 else "serving_default")
    if key not in found:
        raise InvalidInput(f"{path} has no signature {key!r} under the tags {list(tags)}. It has {list(found)}.")
    return key, _tensor_specs(found[key].inputs, path), _tensor_specs(found[key].outputs, path)


def signature_wraps_call(path: Path, tags: Sequence[str], key: str) -> bool:
    """Whether the signature only wraps the one function that calling the loaded module runs."""
    graph = _graphs(path, tags)[0]

    def find(*names: str) -> Any:
        node = graph.objects.nodes[0]
        for name in names:
            node = graph.objects.nodes[{child.name: child.node for child in node.children}[name]]
        return node

    try:
        called = list(find("__call__").function.traces)
        wrapper = find("signatures", key).concrete.trace
    except LookupError:
        return False
    steps = [step for trace in graph.code.library.traces if trace.header.name == wrapper for step in trace.steps]
    work = [step for step in steps if step.operation not in ("Identity", "NoOp")]
    wrapped = [each.value.function.name for step in work for each in step.attributes if each.value.function.name]
    return len(work) == len(called) == 1 and wrapped == called


def _graphs(path: Path, tags: Sequence[str]) -> list[Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DecodeError("it is larger than 2 GB")
        graphs = message_class(_MESSAGES).FromString(path.read_bytes()).graphs
    except DecodeError as error:
        raise InvalidInput(f"{path} is not a SavedModel: {error}") from error
    return [graph for graph in graphs if set(graph.info.tags) == set(tags)]


def _tensor_specs(entries: Any, path: Path) -> list[TensorSpec]:
    specs = []
    for entry in sorted(entries, key=lambda entry: entry.key):
        if not entry.value.name or entry.value.dtype not in _DATATYPES:
            raise InvalidInput(f"In {path}, {entry.key!r} is sparse, ragged or of a type that Triton lacks.")
        shape = tuple(dim.size for dim in entry.value.shape.dims)
        specs.append(TensorSpec(entry.key, _DATATYPES[entry.value.dtype], shape))
    return specs
