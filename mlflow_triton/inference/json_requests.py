"""JSON request files, read exactly, in every form that MLflow and KServe use."""

from __future__ import annotations

import base64
import json
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

from .. import text
from ..runtime import DataError, casts
from ..runtime.mlflow_types import NESTED_TYPES, NUMBER_DTYPES
from .spec import ModelSpec

MAX_FILE_BYTES = 2 << 30
_MLFLOW_KEYS = ("inputs", "instances", "dataframe_split", "dataframe_records")


def file_behind_mlflow_command(inputs: Any) -> Path | None:
    """The file of `mlflow deployments predict`, whose pandas reader changes "007", 0.3 and more."""
    if "mlflow.deployments.cli" not in sys.modules or not isinstance(inputs, pd.DataFrame):
        return None
    context = click.get_current_context(silent=True)
    if context is None or getattr(context.command.callback, "__module__", None) != "mlflow.deployments.cli":
        return None
    path = Path(context.params.get("input_path") or "")
    return path if path.is_file() and path.suffix not in (".gz", ".bz2", ".zip", ".xz") else None


def read(path: Path, spec: ModelSpec) -> tuple[Any, dict[str, Any] | None]:
    """The data and the params in a JSON file."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GB. Use `mlflow-triton transform`.")
    return loads(text.decode(path.read_bytes(), path), spec)


def loads(content: str | bytes, spec: ModelSpec) -> tuple[Any, dict[str, Any] | None]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"The file is not valid JSON: {error}") from error
    return interpret(document, spec)


def interpret(document: Any, spec: ModelSpec) -> tuple[Any, dict[str, Any] | None]:
    try:
        form, data, params = _unwrap(document, spec)
        data = _untag(data)
        if form == "dataframe_split":
            data = pd.DataFrame(data["data"], data.get("index"), data.get("columns"), dtype=object)
        elif form == "kserve":
            data = {each["name"]: casts.from_python(each["data"], each["name"]).reshape(each["shape"]) for each in data}
        elif form == "columns":
            data = pd.DataFrame(data, dtype=object).reset_index(drop=True)
        return (_for_pyfunc(form, data, spec) if spec.model_kind.is_pyfunc else data), params
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DataError(f"The JSON does not have the form that its keys announce: {error!r}") from error


def _unwrap(document: Any, spec: ModelSpec) -> tuple[str, Any, dict[str, Any] | None]:
    if not isinstance(document, dict):
        return "dataframe_records", document, None
    tensors = document.get("inputs")
    if tensors and isinstance(tensors, list) and all(map(_is_kserve_tensor, tensors)):
        return "kserve", tensors, document.get("parameters")
    forms = [key for key in _MLFLOW_KEYS if key in document]
    if len(forms) == 1 and set(document) <= {forms[0], "params", "signature_name"}:
        return forms[0], document[forms[0]], document.get("params")
    if len(forms) > 1:
        raise DataError(f"The JSON has both {' and '.join(forms)}. Keep one.")
    if {"columns", "data"} <= set(document) <= {"columns", "data", "index"}:
        return "dataframe_split", document, None
    nested = all(isinstance(value, dict) for value in document.values())
    if nested and len(document) == 1 and set(next(iter(document.values()))) & set(spec.inputs):
        return "inputs", next(iter(document.values())), None  # NVIDIA's plugin takes any outer key
    columns = spec.signature.get("inputs", [])
    is_table = nested and document and not any(column["type"] in ("object", "map", "any") for column in columns)
    form = "columns" if is_table else "inputs"  # the first is pandas' default
    return form, document, None


def _is_kserve_tensor(value: Any) -> bool:
    return isinstance(value, dict) and {"name", "shape", "datatype", "data"} <= set(value)


def _untag(value: Any) -> Any:
    """Turn {"b64": ...} into bytes."""
    if isinstance(value, dict):
        if set(value) == {"b64"}:
            return base64.b64decode(value["b64"], validate=True)
        return {key: _untag(item) for key, item in value.items()}
    if isinstance(value, list) and not {dict, list}.isdisjoint(map(type, value)):
        return [_untag(item) for item in value]
    return value


def _for_pyfunc(form: str, data: Any, spec: ModelSpec) -> Any:
    """What a model would be given locally, as far as its signature tells."""
    columns = spec.signature.get("inputs", [])
    records = isinstance(data, list) and bool(data) and all(isinstance(row, dict) for row in data)
    if columns and columns[0]["type"] == "tensor":
        if records:
            return {key: [row[key] for row in data] for key in data[0]}
        if form == "kserve" and "name" not in columns[0]:
            return next(iter(data.values()))
        return typed_frame(data, []) if isinstance(data, pd.DataFrame) else data
    named = bool(columns) and "name" in columns[0]
    if form == "kserve":
        data = pd.DataFrame({name: pd.Series(list(array.reshape(-1))) for name, array in data.items()})
    elif records and (named or (form == "dataframe_records" and not columns)):
        data = pd.DataFrame(data, dtype=object)
    elif isinstance(data, dict) and named and all(column["type"] not in NESTED_TYPES for column in columns):
        by_column = any(isinstance(value, list) for value in data.values())
        data = pd.DataFrame(data if by_column else [data], dtype=object)
    elif not columns and isinstance(data, list) and form != "dataframe_records":
        array = np.array(data, object)
        return np.array(data) if array.size and all(type(cell) in (int, float, bool) for cell in array.flat) else data
    return typed_frame(data, columns) if isinstance(data, pd.DataFrame) else data


def dates(column: pd.Series, label: Any) -> pd.Series:
    try:
        return pd.to_datetime(column, format="ISO8601")
    except ValueError:  # a value is no such date, or the zones differ
        moments = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
    unread = (moments.isna() & column.notna()).to_numpy()
    casts.refuse(column.to_numpy(object), unread, label, "dates written as YYYY-MM-DD (ISO 8601)")
    return moments.dt.tz_localize(None)


def typed_frame(frame: pd.DataFrame, columns: list[dict[str, Any]]) -> pd.DataFrame:
    """Give JSON's values the types that JSON lacks. The worker casts the numbers."""
    kinds = {str(column.get("name", position)): column["type"] for position, column in enumerate(columns)}
    if columns and isinstance(frame.columns, pd.RangeIndex) and frame.shape[1] == len(columns):
        frame.columns = list(kinds)
    names = {str(column.get("name", position)): column.get("name", position) for position, column in enumerate(columns)}
    typed = {}
    for label, column in frame.items():
        kind = kinds.get(str(label))
        if kind == "datetime":
            column = dates(column, label)
        elif kind == "binary":
            column = column.map(lambda cell: base64.b64decode(cell) if isinstance(cell, str) else cell)
        elif kind in NUMBER_DTYPES:
            column = pd.Series(casts.to_numbers(column.to_numpy(), np.dtype(NUMBER_DTYPES[kind]), label), column.index)
        elif kind == "string":
            values = column.to_numpy(object)
            not_text = np.array([not isinstance(cell, str) for cell in values]) & ~pd.isna(values)
            casts.refuse(values, not_text, label, "text")
            if column.notna().any():
                column = column.where(column.notna(), np.nan).infer_objects()
        else:
            column = pd.Series(column.tolist(), column.index)
        typed[names.get(str(label), label)] = column
    return pd.DataFrame(typed)
