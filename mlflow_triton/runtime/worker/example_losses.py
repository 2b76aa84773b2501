"""Whether a model fails on its stored input example only for what MLflow's JSON lost.

JSON keeps no index, category, datetime, bytes or width of a float, and nothing says what was there. So we try the
forms that the example may have had, and look at where the model fails. No words in an error excuse it.
"""

from __future__ import annotations

import base64
import copy
import dis
import itertools
import re
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np
import pandas as pd

from .. import DataError
from .scoring import Scorer

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d\S*)?")
# These want just the columns to be categories that were so in training, which we cannot guess.
_BOOSTED_TREES = ("mlflow.lightgbm", "mlflow.xgboost", "mlflow.catboost")


def may_explain(error: Exception, score: Scorer, data: Any, params: Any) -> bool:
    """Whether the model may have raised this error on `data` only because of what was lost."""
    meta = score.model.metadata
    untyped = isinstance(data, pd.DataFrame) and meta.get_input_schema() is None
    if isinstance(error, ImportError):
        return False
    if isinstance(data, pd.DataFrame) and _failed_on_index(error):
        return True
    if (
        untyped
        and meta.flavors["python_function"]["loader_module"] in _BOOSTED_TREES
        and _possible_categories(data, "Oiu")
    ):
        return True
    for form in itertools.chain(originals(data), _with_index_names(data, error)):
        try:
            score(copy.deepcopy(form), params)
        except DataError:
            continue
        except Exception as other:
            # The guess need not be right. It is enough that it takes the model past its first failure.
            if _goes_further(other, error):
                return not isinstance(other, ImportError)
        else:
            return True
    return False


def _frames(error: Exception) -> list[tuple[Any, int]]:
    """The stack frames of the model's call, without our own, each with the place of the instruction that failed."""
    frames = []
    trace = error.__traceback__
    while trace:
        if not _is_in_package(trace.tb_frame, __package__):
            frames.append((trace.tb_frame, _instruction(trace)))
        trace = trace.tb_next
    return frames


def _instruction(trace: Any) -> int:
    """Counted, since the offset of one instruction changes once the interpreter has specialised it."""
    return sum(each.offset <= trace.tb_lasti for each in dis.get_instructions(trace.tb_frame.f_code))


def _goes_further(other: Exception, error: Exception) -> bool:
    """A form that makes the model fail earlier, or in the same call, is a wrong guess and shows nothing."""
    for (frame, place), (first_frame, first_place) in zip(_frames(other), _frames(error)):
        if frame.f_code is not first_frame.f_code or _is_in_package(frame, "pandas"):
            return False
        if place != first_place:
            return place > first_place
    return False


def _is_in_package(frame: Any, package: str | None) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(f"{package}.")


def _failed_on_index(error: Exception) -> bool:
    """Whether the model asked the default index for what only its own could give: a label, a level, a name."""
    frames = _frames(error)
    if not frames:
        return False
    last = frames[-1][0]
    looked_up = isinstance(error, KeyError) or last.f_locals.get("level") is not None
    in_range = any(type(value) is pd.RangeIndex for value in last.f_locals.values())
    return looked_up and in_range and _is_in_package(last, "pandas")


def _with_index_names(data: Any, error: Exception) -> Iterator[pd.DataFrame]:
    """The columns that the model missed may be those that `reset_index` makes of the index."""
    if isinstance(data, pd.DataFrame) and isinstance(error, KeyError) and error.args:
        names = re.findall(r"'([^']+)'", str(error.args[0])) or [error.args[0]]  # one key, or pandas' list of them
        days = next(_indexes(len(data)))
        yield data.set_axis(pd.MultiIndex.from_arrays([days] * len(names), names=names))


def originals(data: Any) -> Iterator[Any]:
    """Other forms that the example may have had before it was stored."""
    if not isinstance(data, pd.DataFrame):
        for restore in (_as_datetimes, _as_float32, _as_bytes, _with_number_keys):
            yield _restore_nested(restore, data)
        return
    dated = _each_column(data, _as_datetimes)
    for index in _indexes(len(data)):
        yield dated.set_axis(index)
    yield data.set_axis(next(_indexes(len(data))))
    yield dated
    for kinds in ("O", "Oiu"):
        yield dated.astype(dict.fromkeys(_possible_categories(dated, kinds), "category"))
    for restore in (_as_float32, _as_bytes, _as_arrays):
        yield _each_column(data, restore)


def _indexes(size: int) -> Iterator[pd.Index]:
    days = pd.date_range("2024-01-01", periods=size)
    labels = pd.Index([f"row-{row}" for row in range(size)])
    yield from (days, days.tz_localize("UTC"), days.to_period(), days - days.min(), labels)
    yield pd.MultiIndex.from_arrays([labels, days])


def _possible_categories(frame: pd.DataFrame, kinds: str) -> list[Any]:
    """The columns of these kinds that may have been categories."""
    columns = [(label, column) for label, column in frame.items() if column.dtype.kind in kinds]
    return [label for label, column in columns if all(map(pd.api.types.is_scalar, column))]


def _each_column(frame: pd.DataFrame, restore: Callable[[Any], Any]) -> pd.DataFrame:
    columns = [pd.Series(_restore_if_possible(restore, column.to_numpy()), column.index) for _, column in frame.items()]
    return pd.DataFrame(dict(enumerate(columns))).set_axis(frame.columns, axis=1)


def _restore_nested(restore: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        value = {key: _restore_nested(restore, item) for key, item in value.items()}
    elif isinstance(value, list):
        value = [_restore_nested(restore, item) for item in value]
    return _restore_if_possible(restore, value)


def _restore_if_possible(restore: Callable[[Any], Any], value: Any) -> Any:
    """Each of the functions below raises for a value that cannot have been of its kind."""
    try:
        return restore(value)
    except (ValueError, TypeError, AttributeError):
        return value


def _as_datetimes(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return pd.Timestamp(_date_text(value))
    texts = [None if pd.isna(cell) else _date_text(cell) for cell in value.flat]
    datetimes = pd.to_datetime(texts, format="ISO8601")
    return datetimes.array if datetimes.tz else datetimes.to_numpy().reshape(value.shape)


def _date_text(value: Any) -> str:
    if not _ISO_DATE.fullmatch(value):
        raise ValueError
    return value


def _as_float32(value: Any) -> Any:
    return value.astype(np.float32) if value.dtype == np.float64 else value


def _as_bytes(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.array([_as_bytes(cell) for cell in value.flat], object).reshape(value.shape)
    return base64.b64decode(value.replace("\n", ""), validate=True)


def _as_arrays(value: Any) -> Any:
    if not any(isinstance(cell, list) for cell in value):
        return value
    return np.fromiter((np.array(cell) if isinstance(cell, list) else cell for cell in value), object, len(value))


def _with_number_keys(value: Any) -> Any:
    return {int(key): item for key, item in value.items()}
