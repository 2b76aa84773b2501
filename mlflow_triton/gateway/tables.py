"""A plain JSON table as the DataFrame that MLflow's reader would give. That reader takes far longer than a model."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import numpy as np
import pandas as pd

from ..runtime.mlflow_types import NUMBER_DTYPES

_CELL_TYPES: dict[str, set[type]] = {
    "double": {float, int},
    "float": {float, int},
    "long": {int},
    "integer": {int},
    "boolean": {bool},
    "string": {str},
}


def plain_frame(document: dict[str, Any], columns: list[dict[str, Any]]) -> pd.DataFrame | None:
    """None unless the request has just the signature's columns, and each cell is of its column's type."""
    names = [column.get("name") for column in columns]
    kinds = [column["type"] for column in columns]
    if set(map(type, names)) != {str} or not _CELL_TYPES.keys() >= set(kinds):
        return None
    rows = _rows(document, names)
    if not rows:
        return None
    try:
        if set(kinds) == {"double"} and set(map(type, itertools.chain.from_iterable(rows))) <= {float, int}:
            return pd.DataFrame(np.array(rows, float), columns=_labels(tuple(names)), copy=False)
        values = [_column(cells, kind) for cells, kind in zip(zip(*rows), kinds)]
    except OverflowError:
        return None
    return None if any(each is None for each in values) else pd.DataFrame(dict(zip(names, values)))


def _rows(document: dict[str, Any], names: list[Any]) -> list[Any] | None:
    """With the cells in the order of the signature."""
    forms = document.keys() - {"params"}
    if forms == {"dataframe_records"}:
        records = document["dataframe_records"]
        wanted = set(names)
        if type(records) is list and all(type(each) is dict and each.keys() == wanted for each in records):
            return [[each[name] for name in names] for each in records]
        return None
    table = document["dataframe_split"] if forms == {"dataframe_split"} else None
    if type(table) is not dict or table.keys() - {"index"} != {"columns", "data"} or table["columns"] != names:
        return None
    rows = table["data"]
    if type(rows) is not list or set(map(type, rows)) != {list} or set(map(len, rows)) != {len(names)}:
        return None
    return rows if "index" not in table or _counts_from_zero(table["index"], len(rows)) else None


def _counts_from_zero(index: Any, count: int) -> bool:
    is_whole = type(index) is list and len(index) == count and set(map(type, index)) == {int}
    return is_whole and all(map(operator.eq, index, range(count)))


def _column(cells: tuple[Any, ...], kind: str) -> Any:
    if not set(map(type, cells)) <= _CELL_TYPES[kind]:
        return None
    if kind == "string":
        return list(cells)
    array = np.array(cells)
    if array.dtype.kind not in "bif" or (kind in ("long", "integer") and array.dtype.kind == "f"):  # too large
        return None
    typed = array.astype(NUMBER_DTYPES.get(kind, bool))
    return None if kind == "integer" and (typed != array).any() else typed


@functools.lru_cache(maxsize=256)
def _labels(names: tuple[Any, ...]) -> pd.Index:
    return pd.Index(names)
