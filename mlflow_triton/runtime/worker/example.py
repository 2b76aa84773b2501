"""Trying a model on its own input example, which also warms it up."""

from __future__ import annotations

import copy
import datetime as dt
import decimal
import enum
import itertools
import math
import sys
import time
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from .. import DataError, rows
from ..codec import pydantic_objects
from ..errors import ExampleFailed, fails_example, headline, remedy_for
from . import example_losses
from .scoring import Scorer

ROWS_TO_CHECK = 16


@dataclass
class Findings:
    """What the example has shown about batching."""

    rows_independent: bool = False
    cannot_batch: str | None = None
    """The reason, if the example showed one. It is no exception, since a model could raise that too."""
    seconds_a_row: float = math.inf


def load(model: Any, path: str) -> tuple[Any, Any]:
    """The example's data and params. The data is None if the model has no example."""
    meta = model.metadata
    if not meta.saved_input_example_info:
        return None, None
    return meta.load_input_example(path), meta.load_input_example_params(path)


def check(score: Scorer, path: str, batched: bool) -> Findings:
    """Raise if the model fails on its example, unless MLflow's way of storing it may be the cause."""
    try:
        data, params = load(score.model, path)
    except Exception as error:
        return _not_checked("MLflow cannot read it back", error)
    if data is None:
        return Findings()
    try:
        whole = score(copy.deepcopy(data), params)
    except DataError as error:  # the model's code has not run
        return _not_checked("as MLflow stored it, it does not fit the signature", error)
    except Exception as error:
        if not example_losses.may_explain(error, score, data, params):
            raise ExampleFailed(fails_example(headline(error), remedy_for(error))) from error
        return _not_checked("MLflow stored it without its index and some of its types", error)
    size = rows.count(data)
    if size and rows.count(whole) == size:
        score.empty_result = rows.cut(whole, 0, 0)
    if not batched or not size or size < 2:
        return Findings()
    start = time.perf_counter()
    reason = _how_rows_interact(score, data, params, whole, size)
    return Findings(reason is None, reason, (time.perf_counter() - start) / min(size, ROWS_TO_CHECK))


def _not_checked(reason: str, error: Exception) -> Findings:
    failure = f"{type(error).__name__}: {str(error)[:500]}"
    print(f"WARNING The input example is not checked: {reason}. It gave {failure!r}.", file=sys.stderr)
    return Findings()


def _how_rows_interact(score: Scorer, data: Any, params: Any, whole: Any, size: int) -> str | None:
    if rows.count(whole) != size:
        return "It gives no result per row."
    for row in range(min(size, ROWS_TO_CHECK)):
        try:
            alone = score(copy.deepcopy(rows.cut(data, row, row + 1)), params)
        except Exception:
            alone = None
        if not rows.agree(rows.cut(whole, row, row + 1), alone):
            return f"Row {row} of the input example gets another answer alone than among the others."
    return None


def blank_answer(score: Scorer, path: str, params: Any) -> Any:
    """The model's answer to its example with each value blanked, or None if there is no answer.

    Any caller may ask, and needs only the types. The example is often a sample of the training data.
    """
    try:
        data, own_params = load(score.model, path)
    except Exception:
        return None
    if data is None:
        return None
    for form in itertools.chain([data], example_losses.originals(data)):
        try:
            return _blank(score(copy.deepcopy(form), params or own_params))
        except Exception:
            continue
    return None


def _blank(value: Any) -> Any:
    if pydantic_objects.is_model(value):
        return _blank(value.model_dump())
    if isinstance(value, dict):
        return {key: _blank(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_blank(item) for item in value]
    if isinstance(value, pd.DataFrame):
        columns = pd.DataFrame({position: _blank(column) for position, (_, column) in enumerate(value.items())})
        return columns.set_axis(value.columns, axis=1)
    if isinstance(value, pd.Series):
        if isinstance(value.dtype, np.dtype):
            return pd.Series(_blank(value.to_numpy()), dtype=value.dtype, name=value.name)
        return pd.Series(value.array.take([-1] * len(value), allow_fill=True), name=value.name)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.fromiter(map(_blank, value.flat), object, value.size).reshape(value.shape)
    if isinstance(value, (np.ndarray, np.generic)):
        return np.zeros(value.shape, value.dtype)[()]
    if isinstance(value, enum.Enum):
        return _blank(value.value)
    if is_dataclass(value) and not isinstance(value, type):
        return _blank(asdict(value))
    if isinstance(value, dt.datetime):
        return dt.datetime(1970, 1, 1, tzinfo=value.tzinfo)
    if isinstance(value, dt.date):
        return dt.date(1970, 1, 1)
    if isinstance(value, decimal.Decimal) and value.is_finite():  # its digits decide an Arrow type
        _, digits, exponent = value.as_tuple()
        return decimal.Decimal((0, (9,) * len(digits), int(exponent)))
    kinds = (type(None), bool, int, float, bytes, dt.time, dt.timedelta)
    return next((kind() for kind in kinds if isinstance(value, kind)), "")
