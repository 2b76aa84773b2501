"""One MLflow model, called as `mlflow.pyfunc` calls it."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import traceback
from collections.abc import Generator
from typing import Any, Callable, NoReturn

import mlflow.pyfunc
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from .. import DataError, casts, rows
from ..codec import classes, limits
from ..codec.frames import column_types, is_numeric_block
from ..mlflow_types import NUMBER_DTYPES
from .numbers import Numbers
from .tensors import Port, label_of

_NUMBERS = ("boolean", *NUMBER_DTYPES)
_DOES_NOT_FIT = "The input does not fit the model's signature."
_INPUT_CHECKS = ("_enforce_schema", "_enforce_params_schema", "_convert_input")
_OUR_FILES = (__file__, contextlib.__file__)  # these are on the stack before MLflow's own


class Scorer:
    """Call it with data and params. It raises DataError if the input is at fault, and else what the model raised."""

    def __init__(self, path: str, ports: list[Port], model_config: dict[str, Any] | None = None) -> None:
        overrides = {"model_config": model_config} if model_config else {}  # early versions of MLflow lack it
        self.model = mlflow.pyfunc.load_model(path, suppress_warnings=True, **overrides)
        meta = self.model.metadata
        _allow_function_tools(self.model)
        self.takes_list = hasattr(meta, "_is_signature_from_type_hint") and bool(meta._is_signature_from_type_hint())
        self.hinted = classes.in_hint(_input_hint(self.model))
        self.param_names = {spec.name for spec in meta.get_params_schema() or []}
        self.ports = [] if self.takes_list else ports
        self._number_types = {
            label_of(port, position): np.dtype(port["dtype"])
            for position, port in enumerate(self.ports)
            if port["kind"] in _NUMBERS
        }
        self.numbers = Numbers.of(ports)
        self.shortcut: Callable[[Any], Any] | None = None
        """A quicker way to the answer, from what `prepare` gives. If it raises, the model itself answers."""
        self.empty_result: Any = np.empty(0)
        self._matches_signature = functools.lru_cache(maxsize=256)(self._compare_with_signature)
        # MLflow rebuilds a frame column by column to check it, which costs more than most models do.
        self._unchecked = copy.copy(self.model)
        self._unchecked._model_meta = copy.copy(meta)
        self._unchecked._model_meta.get_input_schema = lambda: None

    def __call__(self, data: Any, params: dict[str, Any] | None) -> Any:
        try:
            data, is_exact = self._fit_to_signature(data)
            if is_exact and self.shortcut and not params:
                answer = self._by_shortcut(self._prepare_exact(data))
                if answer is not None:
                    return answer
            return self._predict(data, params, is_exact)
        except Exception:
            if rows.count(data) == 0:  # scikit-learn, for one, refuses an empty input
                return self.empty_result
            raise

    def rows(self, matrix: np.ndarray, params: dict[str, Any] | None) -> Any:
        """The answer to the frame that has the signature's columns side by side in this matrix."""
        assert self.numbers is not None
        answer = self._by_shortcut(self.numbers.matrix(matrix)) if self.shortcut and not params else None
        if answer is not None:
            return answer
        frame = self.numbers.data(matrix)
        return self._predict(frame, params, self._is_exact(frame)) if len(frame) else self(frame, params)

    def prepare(self, data: Any) -> Any:
        """What a shortcut would be given for this data, or None if it would not be asked."""
        data, is_exact = self._fit_to_signature(data)
        return self._prepare_exact(data) if is_exact else None

    def data_of(self, prepared: Any) -> Any:
        """What `prepare` was given."""
        return self.numbers.data(prepared) if self.numbers else prepared

    def prepared(self, data: Any) -> Any:
        """The answer to what `prepare` has given."""
        return self.rows(data, None) if self.numbers else self(data, None)

    def stream(self, data: Any, params: dict[str, Any] | None) -> Generator[Any, None, None]:
        data, _ = self._fit_to_signature(data)
        try:
            yield from self.model.predict_stream(data, params=params)
        except Exception as error:
            self._raise_by_fault(error)

    def _prepare_exact(self, data: Any) -> Any:
        return self.numbers.matrix(data) if self.numbers else data

    def _by_shortcut(self, prepared: Any) -> Any:
        if prepared is None or self.shortcut is None or self.param_names:
            return None
        try:
            return self.shortcut(prepared)
        except Exception:
            return None

    def _fit_to_signature(self, data: Any) -> tuple[Any, bool]:
        """The data to give to MLflow, and whether its check would hand that on unchanged."""
        if self._is_exact(data):
            return data, True
        try:
            data = self._cast_to_signature(data)
        except DataError:
            raise
        except (ValueError, TypeError) as error:  # ragged text, for one
            raise DataError(f"{_DOES_NOT_FIT} {error}") from error
        return data, self._is_exact(data)

    def _is_exact(self, data: Any) -> bool:
        if type(data) is pd.DataFrame:
            labels = tuple(data.columns.tolist())
            return not data.attrs and self._matches_signature(labels, tuple(column_types(data)))
        if type(data) is not np.ndarray or len(self.ports) != 1 or data.dtype.kind not in "biuf":
            return False
        (port,) = self.ports
        is_tensor = port["kind"] == "tensor" and port["name"] is None and data.dtype.name == port["dtype"]
        return is_tensor and data.ndim > 0 and port["shape"] == [-1, *data.shape[1:]]

    def _predict(self, data: Any, params: dict[str, Any] | None, is_exact: bool) -> Any:
        try:
            if is_exact and type(data) is pd.DataFrame:
                return self._unchecked.predict(_as_mlflow_lays_out(data), params=params)
            return self.model.predict(data, params=params)
        except Exception as error:
            self._raise_by_fault(error)

    def _raise_by_fault(self, error: Exception) -> NoReturn:
        refusal = _refusal(error, self.takes_list)
        if refusal:
            raise DataError(refusal) from error
        if isinstance(error, DataError):  # the model's, not ours
            raise ValueError(str(error)) from error
        raise error

    def _compare_with_signature(self, names: tuple[Any, ...], dtypes: tuple[Any, ...]) -> bool:
        """Whether a frame's names and types alone show that MLflow's check would hand it on unchanged."""
        wanted = tuple(port["name"] for port in self.ports)
        return bool(names) and names == wanted and all(map(_is_exactly, dtypes, self.ports))

    def _cast_to_signature(self, data: Any) -> Any:
        """Cast numbers to the signature's types where no meaning is lost: JSON has no float32."""
        if not self.ports:
            return data
        first = self.ports[0]
        if first["kind"] == "tensor":
            if first["name"] is None or not isinstance(data, dict):
                return _as_tensor(data, first) if len(self.ports) == 1 else data
            ports = {port["name"]: port for port in self.ports}
            return {key: _as_tensor(item, ports[key]) if key in ports else item for key, item in data.items()}
        limits.check_table(data)  # we or MLflow will make a frame of it
        if len(self._number_types) == len(self.ports) and isinstance(data, (dict, list, np.ndarray)):
            data = self._as_frame(data)
        if not isinstance(data, pd.DataFrame) or not data.columns.is_unique:
            return data
        result = data.copy(deep=False)
        for position, (label, dtype) in enumerate(zip(data.columns, column_types(data))):
            wanted = self._number_types.get(position if first["name"] is None else label)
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
        if isinstance(frame.columns, pd.RangeIndex) and frame.shape[1] == len(self._number_types):
            frame.columns = list(self._number_types)
        return frame


def _allow_function_tools(model: Any) -> None:
    """A ResponsesAgent's signature lets a tool have only a type. Its request class, which checks too, knows better."""
    if type(model._model_impl).__module__ == "mlflow.pyfunc.loaders.responses_agent":
        from mlflow.types.schema import AnyType, Array, ColSpec, Schema

        signature = model.metadata.signature
        tools = ColSpec(Array(AnyType()), "tools", required=False)
        signature.inputs = Schema([tools if each.name == "tools" else each for each in signature.inputs.inputs])


def _input_hint(model: Any) -> Any:
    python_model = getattr(model._model_impl, "python_model", None)
    return getattr(getattr(python_model, "predict_type_hints", None), "input", None)


def _refusal(error: Exception, type_hinted: bool) -> str | None:
    """Why MLflow refused the input, or None if the failure is the model's.

    A model can raise any class with any code and text, so we go by whose code was running.
    """
    if _is_from_check(error):
        return f"{_DOES_NOT_FIT} {error}"
    if not isinstance(error, MlflowException) or not all(map(_is_mlflow, _stack_of(error))):
        return None
    if isinstance(error.__context__, Exception) and _is_from_check(error.__context__):
        return f"{_DOES_NOT_FIT} {error.__context__}"  # the outer one prints all the data
    # A flavor's wrapper has checks of its own. An error that it raises for another may stand for the model's.
    if error.error_code in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST") and (type_hinted or error.__context__ is None):
        return f"MLflow refused the input. {error.message}"
    return None


def _stack_of(error: Exception) -> list[Any]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_mlflow(frame: Any) -> bool:
    """By the module's name, since a pickled model carries MLflow's check of type hints without its file's name."""
    return str(frame.f_globals.get("__name__")).startswith("mlflow.") or frame.f_code.co_filename in _OUR_FILES


def _is_from_check(error: Exception) -> bool:
    """Whether the call reached one of MLflow's checks of the input before any other code."""
    return any(frame.f_code.co_name in _INPUT_CHECKS for frame in itertools.takewhile(_is_mlflow, _stack_of(error)))


def _needs_cast(column: pd.Series, wanted: np.dtype) -> bool:
    if column.dtype == object:  # MLflow takes these as they are: booleans with gaps, for one
        return wanted.kind != "b" and not column.isna().all()
    return isinstance(column.dtype, (np.dtype, pd.StringDtype))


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
        if not isinstance(value, list):
            return value
        return np.array(value, object) if port["dtype"] == "object" else limits.text_array(value, port["dtype"])
    if isinstance(value, list):
        value = casts.from_python(value, port["tensor"])
    elif isinstance(value, pd.DataFrame) and port["name"] is None and value.shape[1] > 1:
        value = value.to_numpy()
    if not isinstance(value, np.ndarray) or (value.dtype == object and -1 in port["shape"][1:]):
        return value  # sparse, ragged, or a frame that MLflow reshapes itself
    return casts.to_numbers(value, np.dtype(port["dtype"]), port["tensor"])
