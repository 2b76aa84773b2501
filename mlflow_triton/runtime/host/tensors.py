"""Tensors of Triton's Python backend, for the host and for a router."""

from __future__ import annotations

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


def one_string(name: str, data: bytes) -> Any:
    cells = np.empty((1, 1), object)
    cells[0, 0] = data
    return pb_utils.Tensor(name, cells)
