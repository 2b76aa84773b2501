"""The serving signature of a TensorFlow SavedModel, read without TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from .errors import InvalidInput
from .model_config import Port
from .protobufs import message_class

MAX_BYTES = 2 << 30
_DATATYPES = {1: "FP32", 2: "FP64", 3: "INT32", 4: "UINT8", 5: "INT16", 6: "INT8", 7: "BYTES", 9: "INT64", 10: "BOOL"}
_DATATYPES |= {17: "UINT16", 19: "FP16", 22: "UINT32", 23: "UINT64"}
_MESSAGES = {
    "SavedModel": {"graphs": (2, "Graph[]")},
    "Graph": {"info": (1, "Info"), "signatures": (5, "SignatureEntry[]")},
    "Info": {"tags": (4, "string[]")},
    "SignatureEntry": {"key": (1, "string"), "value": (2, "Signature")},
    "Signature": {"inputs": (1, "TensorEntry[]"), "outputs": (2, "TensorEntry[]")},
    "TensorEntry": {"key": (1, "string"), "value": (2, "Tensor")},
    "Tensor": {"name": (1, "string"), "dtype": (2, "int32"), "shape": (3, "Shape")},
    "Shape": {"dims": (2, "Dim[]")},
    "Dim": {"size": (1, "int64")},
}


def signature(
    path: Path, tags: Sequence[str] = ("serve",), key: str | None = None
) -> tuple[str, list[Port], list[Port]]:
    """A signature's key, inputs and outputs. Without `key`, that of serving_default, or of the only one."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DecodeError("it is larger than 2 GB")
        graphs = message_class(_MESSAGES).FromString(path.read_bytes()).graphs
    except DecodeError as error:
        raise InvalidInput(f"{path} is not a SavedModel: {error}") from error
    entries = (entry for graph in graphs if set(graph.info.tags) == set(tags) for entry in graph.signatures)
    found = {entry.key: entry.value for entry in entries if not entry.key.startswith("__")}
    key = key or (next(iter(found)) if len(found) == 1 else "serving_default")
    if key not in found:
        raise InvalidInput(f"{path} has no signature {key!r} under the tags {list(tags)}. It has {list(found)}.")
    return key, _ports(found[key].inputs, path), _ports(found[key].outputs, path)


def _ports(entries: Any, path: Path) -> list[Port]:
    for entry in entries:
        if not entry.value.name or entry.value.dtype not in _DATATYPES:
            raise InvalidInput(f"In {path}, {entry.key!r} is sparse, ragged or of a type that Triton lacks.")
    ports = (
        Port(each.key, _DATATYPES[each.value.dtype], [dim.size for dim in each.value.shape.dims]) for each in entries
    )
    return sorted(ports, key=lambda port: port.name)
