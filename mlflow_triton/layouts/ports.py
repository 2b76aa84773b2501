"""An MLflow signature as Triton tensors. runtime/tensors.py describes a port."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime import REQUEST, RESPONSE
from ..schema import datatype_of

_COLUMNS = {
    "boolean": "bool",
    "integer": "int32",
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "string": "object",
    "binary": "object",
    "datetime": "object",
}


def from_schema(specs: list[dict[str, Any]], stem: str) -> list[dict[str, Any]]:
    """One port for each column or tensor, or none at all if one of them has a type that Triton lacks."""
    ports, taken = [], {REQUEST, RESPONSE}
    for position, spec in enumerate(specs):
        name, kind = spec.get("name"), spec["type"]
        tensor = f"{stem}_{position}" if name in (None, "") else str(name)
        while tensor in taken:
            tensor += "_"
        taken.add(tensor)
        if kind == "tensor":
            dtype, shape = spec["tensor-spec"]["dtype"], list(spec["tensor-spec"]["shape"])
        else:
            kind, dtype, shape = kind if kind in _COLUMNS else "json", _COLUMNS.get(kind, "object"), [-1]
        datatype = datatype_of(np.dtype(dtype))
        if datatype is None:
            return []
        described = {"kind": kind, "dtype": dtype, "datatype": datatype, "shape": shape}
        ports.append({"tensor": tensor, "name": name, "required": spec.get("required", True), **described})
    return ports
