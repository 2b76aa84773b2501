"""The two shapes of a result, each with a `to_json` that keeps every digit."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from mlflow.deployments import PredictionsResponse

from ..errors import InvalidState
from ..runtime import json_values

T = TypeVar("T")

# The whole of a refusal by runtime/casts.py. A worker can send it only as text.
_REFUSAL = re.compile(r"(Input [^\n]+? takes [^,\n]+, but )row ([0-9]+)( holds [^\n]*\.)")
_PLAIN_FRAME = pd.DataFrame()


class Predictions(PredictionsResponse):
    """The result of a pyfunc model: a dict in which `r["predictions"]` is what the model's own `predict` returns.

    Attributes:
        release: The release that answered.
    """

    release: str | None = None

    def to_json(self, path: Any = None) -> str | None:
        """Return the result as JSON with every digit, or write it to `path`, which may also be an open file."""
        return _write(jsonable(dict(self)), path)


class Outputs(pd.DataFrame):
    """The result of an `onnx` or `triton` model: a DataFrame in which `r["outputs"][NAME]` is an array.

    `r.attrs["release"]` is the release that answered, if the model's config names one.
    """

    @property
    def release(self) -> str | None:
        """The release that answered, as for `Predictions`."""
        return self.attrs.get("release")

    def _constructor_sliced_from_mgr(self, mgr: Any, axes: Any) -> pd.Series:
        """pandas builds a subclass's column twice, which takes a tenth of a small call's time."""
        return _PLAIN_FRAME._constructor_sliced_from_mgr(mgr, axes)

    def to_json(self, path_or_buf: Any = None, **options: Any) -> str | None:
        """Return the result as JSON with every digit, or write it. With any of pandas' options, pandas writes it."""
        if options:
            return super().to_json(path_or_buf, **options)
        return _write({label: jsonable(dict(column.items())) for label, column in self.items()}, path_or_buf)


@functools.lru_cache(maxsize=256)
def _index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def outputs(arrays: dict[str, np.ndarray], release: str | None = None) -> Outputs:
    cells = np.fromiter(arrays.values(), object, len(arrays)).reshape(-1, 1)
    result = Outputs(cells, _index(tuple(arrays)).view(), _index(("outputs",)).view(), np.dtype(object), False)
    if release:
        result.attrs["release"] = release
    return result


def predictions(value: Any, release: str | None) -> Predictions:
    result = Predictions(predictions=value)
    result.release = release
    return result


def renumbered(message: str, offset: int) -> str:
    """A refusal of one chunk of a request, with the row counted from the start of the whole."""
    found = _REFUSAL.fullmatch(message)
    return f"{found[1]}row {int(found[2]) + offset}{found[3]}" if found else message


def unnumbered(message: str) -> str:
    """A refusal of a request of one row."""
    found = _REFUSAL.fullmatch(message)
    return f"{found[1]}it{found[3]}" if found else message


def _in_our_errors(convert: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(convert)
    def converting(value: Any, **options: Any) -> T:
        try:
            return convert(value, **options)
        except json_values.NameTwice as error:
            raise InvalidState(str(error)) from error

    return converting


dumps = _in_our_errors(json_values.dumps)
jsonable = _in_our_errors(json_values.jsonable)


def _write(value: Any, target: Any) -> str | None:
    text = dumps(value, separators=(",", ":"))
    if target is None:
        return text
    if isinstance(target, (str, os.PathLike)):
        with open(target, "w", encoding="utf-8") as file:
            file.write(text)
    else:
        target.write(text)
    return None
