"""One MLflow model, called as `mlflow.pyfunc` calls it."""

from __future__ import annotations

import copy
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from . import BadInput, casts, rows, shortcuts
from .frames import column_types, is_numeric_block
from .tensors import Port

_NUMBERS = ("boolean", "integer", "long", "float", "double")


class Scorer:
    def __init__(self, path: str, ports: list[Port]) -> None:
        self.model = mlflow.pyfunc.load_model(path, suppress_warnings=True)
        meta = self.model.metadata
        self.wants_list = bool(getattr(meta, "_is_signature_from_type_hint", bool)())
        self.param_names = {spec.name for spec in meta.get_params_schema() or []}
        self._ports = [] if self.wants_list else ports
        self._numbers = {
            position if port["name"] is None else port["name"]: np.dtype(port["dtype"])
            for position, port in enumerate(self._ports)
            if port["kind"] in _NUMBERS
        }
        floats = {port["kind"] for port in self._ports} in ({"double"}, {"float"})
        self._takes_array = floats and shortcuts.takes_array(self.model, list(self._numbers))
        self.no_rows: Any = np.empty(0)
        self._proven: dict[Any, bool] = {}
        # MLflow rebuilds a frame column by column to check it, which costs more than most models do.
        self._unchecked = copy.copy(self.model)
        self._unchecked._model_meta = copy.copy(meta)
        self._unchecked._model_meta.get_input_schema = lambda: None

    def __call__(self, data: Any, params: dict[str, Any] | None) -> Any:
        try:
            return self._predict(data, params)
        except Exception:
            if rows.count(data) == 0:  # scikit-learn, for one, refuses an empty input
                return self.no_rows
            raise

    def _predict(self, data: Any, params: dict[str, Any] | None) -> Any:
        try:
            if isinstance(data, pd.DataFrame) and self._matches_signature(data):
                if self._takes_array and not (params or self.param_names):
                    return self.model._predict_fn(np.asfortranarray(data.to_numpy()))
                return self._unchecked.predict(_as_mlflow_lays_out(data), params=params)
            return self.model.predict(self._conform(data), params=params)
        except MlflowException as error:
            text = error.message
            if text.startswith("Failed to enforce schema of data"):  # goes on to print all the data
                text = "The input does not fit the model's signature. " + text.rpartition("'. Error: ")[2]
            elif error.error_code not in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST"):
                raise
            raise BadInput(text) from error
        except Exception as error:
            if any(kind.__name__ == "ValidationError" for kind in type(error).__mro__) and self.wants_list:
                raise BadInput(str(error)) from error
            raise

    def _matches_signature(self, frame: pd.DataFrame) -> bool:
        """Whether names and types alone show that MLflow's check would hand the frame on unchanged."""
        names, dtypes = np.asarray(frame.columns).tolist(), column_types(frame)
        key = (*names, *dtypes)
        if key not in self._proven:
            if len(self._proven) > 256:
                self._proven.clear()
            self._proven[key] = (
                bool(names)
                and names == [port["name"] for port in self._ports]
                and all(map(_is_exactly, dtypes, self._ports))
            )
        return self._proven[key]

    def _conform(self, data: Any) -> Any:
        """Cast numbers to the signature's types where no meaning is lost: JSON has no float32."""
        if not self._ports:
            return data
        first = self._ports[0]
        if first["kind"] == "tensor":
            if first["name"] is None or not isinstance(data, dict):
                return _as_tensor(data, first) if len(self._ports) == 1 else data
            ports = {port["name"]: port for port in self._ports}
            return {key: _as_tensor(item, ports[key]) if key in ports else item for key, item in data.items()}
        if len(self._numbers) == len(self._ports) and isinstance(data, (dict, list, np.ndarray)):
            data = self._as_frame(data)
        if not isinstance(data, pd.DataFrame) or not data.columns.is_unique:
            return data
        result = data.copy(deep=False)
        for position, (label, dtype) in enumerate(zip(data.columns, column_types(data))):
            wanted = self._numbers.get(position if first["name"] is None else label)
            if wanted is not None and dtype != wanted and _needs_cast(data[label], wanted):
                result[label] = casts.to_numbers(data[label].to_numpy(), wanted, label)
        return result

    def _as_frame(self, data: Any) -> Any:
        """Rows of numbers as a frame, named by position if they come without names."""
        try:
            single = isinstance(data, dict) and not any(map(pd.api.types.is_list_like, data.values()))
            frame = pd.DataFrame([data] if single else data)
        except ValueError:
            return data
        if isinstance(frame.columns, pd.RangeIndex) and frame.shape[1] == len(self._numbers):
            frame.columns = list(self._numbers)
        return frame


def _needs_cast(column: pd.Series, wanted: np.dtype) -> bool:
    if column.dtype == object:  # MLflow takes these as they are: booleans with gaps, for one
        return wanted.kind != "b" and not column.isna().all()
    return isinstance(column.dtype, np.dtype) or isinstance(column.dtype, pd.StringDtype)  # noqa: SIM101


def _is_exactly(dtype: Any, port: Port) -> bool:
    if port["kind"] == "string":
        return isinstance(dtype, pd.StringDtype) or (dtype == np.object_ and pd.__version__ < "3")
    return port["kind"] in _NUMBERS and dtype == np.dtype(port["dtype"])


def _as_mlflow_lays_out(frame: pd.DataFrame) -> pd.DataFrame:
    """MLflow's check leaves numbers column by column in memory, and BLAS rounds by layout."""
    if len(frame) > 1 and is_numeric_block(frame):
        block = frame.to_numpy()
        if not block.flags.f_contiguous:
            return pd.DataFrame(np.asfortranarray(block), frame.index, frame.columns, copy=False)
    return frame


def _as_tensor(value: Any, port: Port) -> Any:
    if port["dtype"] in ("str", "bytes", "object"):
        return np.array(value, port["dtype"]) if isinstance(value, list) else value
    name, dtype = port["tensor"], np.dtype(port["dtype"])
    if isinstance(value, list):
        value = casts.from_python(value, name)
    elif isinstance(value, pd.DataFrame) and port["name"] is None and value.shape[1] > 1:
        value = value.to_numpy()
    if not isinstance(value, np.ndarray) or (value.dtype == object and -1 in port["shape"][1:]):
        return value  # sparse, ragged, or a frame that MLflow reshapes itself
    return casts.to_numbers(value, dtype, name)
