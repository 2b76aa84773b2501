"""The words in which every layer describes a model: its kind, its tensors and their types."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, TypedDict

import ml_dtypes
import numpy as np

Signature = dict[str, list[dict[str, Any]]]
"""An MLflow signature as MLmodel holds it, under the keys "inputs", "outputs" and "params"."""


class Traits(TypedDict, total=False):
    """What else MLmodel says about how a model is called. A generated config stores it as JSON."""

    task: str
    """As in its metadata, such as llm/v1/chat."""
    streams: bool
    takes_list: bool
    """Whether its signature comes from type hints, so that it gets JSON's values as they are."""


DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
"""The NumPy type of each of Triton's."""
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


def datatype_of(dtype: np.dtype) -> str | None:
    """Triton's name for a NumPy type, or None if Triton lacks it."""
    return "BYTES" if dtype.kind in "OSUT" else _DATATYPES.get(dtype.newbyteorder("="), _DATATYPES.get(dtype))


class ModelKind(enum.Enum):
    """How a model is served, which decides how it is called. A generated config stores the value."""

    TRITON = None
    """A model whose config we did not write."""
    ONNX = "onnx"
    """The `onnx` flavor, under a generated config."""
    PYFUNC = "pyfunc"
    """A pyfunc model in a worker."""
    NATIVE = "native"
    """A pyfunc model on a native backend. The client does what pyfunc would do around it."""

    @property
    def is_pyfunc(self) -> bool:
        """Whether it takes and gives the values of MLflow's `predict`, and not named tensors."""
        return self in (ModelKind.PYFUNC, ModelKind.NATIVE)


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a model.

    Attributes:
        name: The tensor's name.
        datatype: Triton's name for its type, such as FP32.
        shape: Its shape, with the batch dimension if there is one. A free dimension is -1.
        optional: Whether a request may leave it out.
        padded: Whether the last dimension is one that Triton needs and the model does not have.
    """

    name: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool = False
    padded: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.datatype} {list(self.shape)}{' (optional)' if self.optional else ''}"
