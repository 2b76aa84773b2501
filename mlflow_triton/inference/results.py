"""The two shapes of a result, each with a `to_json` that keeps every digit."""

from __future__ import annotations

import base64
import dataclasses
import enum
import functools
import json
import math
import os
import re
from typing import Any

import numpy as np
import pandas as pd
from mlflow.deployments import PredictionsResponse

from ..errors import InvalidState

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


def dumps(value: Any, **options: Any) -> str:
    """`json.dumps`, with null for NaN and the infinities, which JSON does not have."""
    try:
        return json.dumps(value, allow_nan=False, default=jsonable, **options)
    except ValueError:
        return json.dumps(_finite(jsonable(value)), **options)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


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


def jsonable(value: Any) -> Any:
    """A value as JSON can hold it. Frames become records, and bytes that are not UTF-8 {"b64": ...}."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, pd.DataFrame):
        columns = [jsonable(column) for _, column in value.items()]
        names = _distinct([*map(str, value.columns)])
        return [dict(zip(names, row)) for row in zip(*columns)]
    if isinstance(value, (pd.Series, pd.Index)):
        plain = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"
        return value.tolist() if plain else jsonable(value.to_numpy(object, na_value=None))
    if isinstance(value, (np.ndarray, np.generic)):
        return _array(value)
    if isinstance(value, dict) and not hasattr(value, "toarray"):  # a sparse matrix can be a dict
        names = _distinct([key if isinstance(key, str) else str(jsonable(key)) for key in value])
        return dict(zip(names, map(jsonable, value.values())))
    if isinstance(value, (list, tuple, set, frozenset)):
        return [jsonable(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}
    return _object(value)


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise InvalidState(f"The result has a name twice among {names[:20]}, so JSON would lose a value.")
    return names


def _array(array: Any) -> Any:
    if array.dtype.names and array.ndim:
        return [_array(record) for record in array]
    if array.dtype.names:
        return jsonable(dict(zip(array.dtype.names, array.item())))
    if array.dtype.kind in "mM":
        return array.astype(str).tolist()
    if array.dtype.char in "gG":  # Python has no such type to give them as
        array = array.astype(float if array.dtype.kind == "f" else complex)
    if array.dtype.kind == "V":
        array = array.astype(np.float32)
    return array.tolist() if array.dtype.kind in "biufU" else jsonable(array.tolist())


def _object(value: Any) -> Any:
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, enum.Enum):
        return jsonable(value.value)
    if isinstance(value, bytearray):
        return jsonable(bytes(value))
    for base in (str, int, float):
        if isinstance(value, base):  # a subclass, whose own __str__ or __int__ may say something else
            return base.__getnewargs__(value)[0]  # type: ignore[arg-type]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return jsonable(dataclasses.asdict(value))
    for method in ("model_dump", "isoformat", "toarray", "tolist"):
        if hasattr(value, method):
            return jsonable(getattr(value, method)())
    return str(value)
