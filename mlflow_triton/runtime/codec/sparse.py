"""The encoding of SciPy's sparse matrices, which travel in CSR form."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import DataError, casts

if TYPE_CHECKING:
    from .messages import Decoder, Encoder

MAX_COLUMNS = 1 << 26  # rows need no limit: each takes room in the message
_CLASS = re.compile(r"(csr|csc|coo|bsr|dia|dok|lil)_(matrix|array)")


def encode(value: Any, encoder: Encoder) -> dict[str, Any]:
    if len(value.shape) != 2:
        raise DataError(f"A sparse array of shape {value.shape} cannot be sent. It needs two dimensions.")
    rows = value.tocsr()
    parts = encoder([rows.data, rows.indices, rows.indptr])
    return {"$": "sparse", "class": type(value).__name__, "csr": parts, "shape": [int(side) for side in rows.shape]}


def decode(node: dict[str, Any], decoder: Decoder) -> Any:
    import scipy.sparse

    if not _CLASS.fullmatch(node["class"]):
        raise DataError(f"The class {node['class'][:50]!r} is not one of a sparse matrix.")
    height, width = node["shape"]
    if width > MAX_COLUMNS:
        raise DataError(f"A sparse matrix may have {MAX_COLUMNS:,} columns, and this one has {width:,}.")
    data, indices, starts = (_vector(part, decoder) for part in node["csr"])
    rows = scipy.sparse.csr_matrix((data, indices, starts), shape=(height, width))
    rows.check_format()
    if (np.diff(rows.indptr) < 0).any():  # SciPy checks this only if there are values, and then reads past its arrays
        raise DataError("The rows of a sparse matrix do not start in order.")
    decoder.budget.spend(_converted_bytes(rows, node["class"][:3]), f"a {node['class']} of shape {rows.shape}")
    return getattr(scipy.sparse, node["class"])(rows)


def _vector(node: Any, decoder: Decoder) -> np.ndarray:
    return casts.from_python(node, "csr") if type(node) is list else decoder.expect(node, np.ndarray)


def _converted_bytes(rows: Any, form: str) -> int:
    """What a form takes beyond the values, where that grows with the width."""
    width = rows.shape[1]
    if form == "dia":
        cells = rows.tocoo()
        return len(np.unique(cells.col - cells.row)) * width * rows.dtype.itemsize
    return {"csc": 4, "bsr": 8}.get(form, 0) * width
