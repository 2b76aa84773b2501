"""The input of a model that takes only numbers, as one matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ..mlflow_types import NUMBER_DTYPES
from .tensors import Port, label_of

_EXACT_BELOW = 2.0**53


class Numbers:
    """Between the frame or the array that the signature describes, and the matrix that the libraries make of it."""

    def __init__(self, dtypes: list[np.dtype], labels: list[Any] | None) -> None:
        self.dtypes = dtypes
        self.is_frame = labels is not None
        self._labels = pd.Index(labels or [])
        self._dtype = np.result_type(*set(dtypes), np.float32)
        self._has_long = np.dtype(np.int64) in dtypes

    @classmethod
    def of(cls, ports: list[Port]) -> Numbers | None:
        """None unless the signature has only columns of numbers, or is one matrix of floats."""
        if ports and all(port["kind"] in ("boolean", *NUMBER_DTYPES) for port in ports):
            labels = [label_of(port, position) for position, port in enumerate(ports)]
            return cls([np.dtype(port["dtype"]) for port in ports], labels)
        if len(ports) != 1 or ports[0]["name"] is not None or ports[0]["dtype"] not in ("float32", "float64"):
            return None
        shape = ports[0]["shape"]
        is_matrix = len(shape) == 2 and shape[0] == -1 and shape[1] > 0
        return cls([np.dtype(ports[0]["dtype"])] * shape[1], None) if is_matrix else None

    def matrix(self, data: Any) -> np.ndarray | None:
        """For data that is exactly as the signature says. None if floats cannot hold it."""
        matrix = data.astype(self._dtype, copy=False) if type(data) is np.ndarray else data.to_numpy(self._dtype)
        return None if self._has_long and (np.abs(matrix) >= _EXACT_BELOW).any() else matrix

    def data(self, matrix: np.ndarray) -> Any:
        """What a caller would pass to the model."""
        if not self.is_frame:
            return matrix
        if len(set(self.dtypes)) == 1:
            return pd.DataFrame(np.asfortranarray(matrix, self.dtypes[0]), columns=self._labels.view(), copy=False)
        frame = pd.DataFrame({n: matrix[:, n].astype(dtype) for n, dtype in enumerate(self.dtypes)})
        frame.columns = self._labels.view()
        return frame

    def nearest(self, matrix: np.ndarray) -> np.ndarray:
        """The nearest values that the columns can hold."""
        matrix = matrix.copy()
        with np.errstate(over="ignore"):
            for column, dtype in zip(matrix.T, self.dtypes):
                column[:] = (column if dtype.kind == "f" else np.nan_to_num(column).clip(-1e9, 1e9)).astype(dtype)
            return matrix.astype(self._dtype)
