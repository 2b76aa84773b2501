"""How far the candidate's answer is from the live release's, row by row.

The gap of two numbers is their difference, as a share of the live one if that is larger than 1. Integers, booleans and
texts are labels, whose gap is 0 or infinite. So is that of two values of different shapes. A row has its largest gap.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container
from typing import Any

import numpy as np

from .. import RELEASE, RESPONSE, DataError
from . import values


def of_replies(live: dict[str, np.ndarray], candidate: dict[str, np.ndarray], in_json: Container[str]) -> np.ndarray:
    """`in_json` names the outputs whose cells are encoded values."""
    return row_gaps(_answer(live, in_json), _answer(candidate, in_json))


def _answer(outputs: dict[str, np.ndarray], in_json: Container[str]) -> Any:
    if RESPONSE in outputs and outputs.keys() <= {RESPONSE, RELEASE}:
        return values.read(outputs[RESPONSE].item())["predictions"]
    return {name: _cells(array) if name in in_json else array for name, array in outputs.items() if name != RELEASE}


def _cells(array: np.ndarray) -> Any:
    try:
        return [values.read(cell) for cell in array.flat]
    except DataError:  # a release of another kind may have put anything there
        return array


def row_gaps(live: Any, candidate: Any) -> np.ndarray:
    rows = _count(live)
    if rows is None:
        return np.array([_gap(live, candidate)])
    if _count(candidate) != rows:
        return np.full(max(rows, 1), math.inf)
    if isinstance(live, dict) and isinstance(candidate, dict) and live.keys() == candidate.keys():
        return functools.reduce(np.maximum, [row_gaps(live[key], candidate[key]) for key in live])
    if isinstance(live, dict) or isinstance(candidate, dict):
        return np.full(rows, math.inf)
    if rows and _is_typed(live) and _is_typed(candidate):
        if (live.dtype, live.shape) == (candidate.dtype, candidate.shape) and live.tobytes() == candidate.tobytes():
            return np.zeros(rows)
        return _cell_gaps(live, candidate).reshape(rows, -1).max(axis=1, initial=0)
    return np.array([_gap(*pair) for pair in zip(live, candidate)], float)


def _count(value: Any) -> int | None:
    """The number of rows, or None if the value is not made of rows."""
    if isinstance(value, dict):
        counts = set(map(_count, value.values()))
        return counts.pop() if len(counts) == 1 else None
    return len(value) if _is_sequence(value) else None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_typed(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _cell_gaps(live: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    if live.shape != candidate.shape:
        return np.full(len(live), math.inf)
    is_equal = live == candidate
    if "f" not in (live.dtype.kind, candidate.dtype.kind):
        return np.where(is_equal, 0, math.inf)
    live = live.astype(float)
    with np.errstate(all="ignore"):
        gaps = np.abs(candidate - live) / np.maximum(np.abs(live), 1)
    gaps[np.isnan(gaps)] = math.inf
    gaps[is_equal | (np.isnan(live) & np.isnan(candidate))] = 0
    return gaps


def _gap(live: Any, candidate: Any) -> float:
    if _is_sequence(live) and _is_sequence(candidate):
        return float(row_gaps(live, candidate).max(initial=0))
    if isinstance(live, dict) and isinstance(candidate, dict):
        if live.keys() != candidate.keys():
            return math.inf
        return max((_gap(live[key], candidate[key]) for key in live), default=0)
    if any(_is_sequence(each) or isinstance(each, dict) for each in (live, candidate)):
        return math.inf
    return _scalar_gap(_plain(live), _plain(candidate))


def _plain(value: Any) -> Any:
    if not isinstance(value, (np.generic, np.ndarray)):
        return value
    return value.astype("datetime64[us]").item() if value.dtype.kind == "M" else value.item()


def _scalar_gap(live: Any, candidate: Any) -> float:
    if live == candidate or (live != live and candidate != candidate):
        return 0
    kinds = {type(live), type(candidate)}
    if float not in kinds or not kinds <= {int, float}:
        return math.inf
    try:
        gap = abs(candidate - live) / max(abs(live), 1)
    except OverflowError:
        return math.inf
    return math.inf if math.isnan(gap) else gap
