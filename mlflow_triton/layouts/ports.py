"""An MLflow signature as the ports of a worker: one Triton tensor for each of its columns or tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime import RELEASE, REQUEST, RESPONSE
from ..runtime.mlflow_types import COLUMN_DTYPES
from ..runtime.worker.tensors import Port
from ..schema import datatype_of


def from_signature(entries: list[dict[str, Any]], prefix: str) -> list[Port]:
    """The ports of a signature's inputs or outputs, or none at all if one has a type that Triton lacks."""
    ports: list[Port] = []
    taken = {REQUEST, RESPONSE, RELEASE}
    for position, entry in enumerate(entries):
        name = entry.get("name")
        tensor = f"{prefix}_{position}" if name in (None, "") else str(name)
        while tensor in taken:
            tensor += "_"
        taken.add(tensor)
        kind = entry["type"] if entry["type"] in ("tensor", *COLUMN_DTYPES) else "json"
        array = entry["tensor-spec"] if kind == "tensor" else {"dtype": COLUMN_DTYPES.get(kind, "object")}
        datatype = datatype_of(np.dtype(array["dtype"]))
        if datatype is None:
            return []
        ports.append(
            {
                "tensor": tensor,
                "name": name,
                "required": entry.get("required", True),
                "kind": kind,
                "dtype": array["dtype"],
                "datatype": datatype,
                "shape": list(array.get("shape", [-1])),
            }
        )
    return ports
