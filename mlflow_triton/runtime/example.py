"""Trying a model on its own input example, which also warms it up."""

from __future__ import annotations

import copy
from typing import Any

import pandas as pd

from . import ROWS_INTERACT, rows
from .scoring import Scorer

ROWS_TO_CHECK = 16


def load(model: Any, path: str) -> tuple[Any, Any]:
    """The example's data and params. The data is None if the model has no example."""
    meta = model.metadata
    if not meta.saved_input_example_info:
        return None, None
    return meta.load_input_example(path), meta.load_input_example_params(path)


def check(score: Scorer, path: str, batched: bool) -> bool:
    """Raise if the model fails on its example. Returns whether its rows proved independent."""
    data, params = load(score.model, path)
    if data is None:
        return False
    try:
        whole = score(copy.deepcopy(data), params)
    except Exception as error:
        # The example is stored as JSON. With no signature, that loses category and datetime types.
        untyped = score.model.metadata.get_input_schema() is None and isinstance(data, pd.DataFrame)
        if untyped and any(hint in str(error).lower() for hint in ("categor", "datetime", "dtypes")):
            return False
        raise RuntimeError(f"The model fails on its own input example: {error}") from error
    size = rows.count(data)
    if size and rows.count(whole) == size:
        score.no_rows = rows.cut(whole, 0, 0)
    if not batched or not size or size < 2:
        return False
    if rows.count(whole) != size:
        raise RuntimeError(f"The model cannot be batched: {ROWS_INTERACT}. It gives no result per row.")
    for row in range(min(size, ROWS_TO_CHECK)):
        try:
            alone = score(copy.deepcopy(rows.cut(data, row, row + 1)), params)
        except Exception:
            alone = None
        if not rows.agree(rows.cut(whole, row, row + 1), alone):
            raise RuntimeError(
                f"The model cannot be batched: {ROWS_INTERACT}. Row {row} of the input example gets "
                "another answer alone than among the others."
            )
    return True
