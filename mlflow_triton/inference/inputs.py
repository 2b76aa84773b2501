"""From what users have to arrays of the types and shapes that a model takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..runtime import DataError, casts
from ..runtime.codec.frames import is_numeric_block
from ..schema import DTYPES
from ..transports import tensors
from .spec import ModelSpec, TensorSpec


def normalise(data: Any) -> Any:
    """Arrow tables and tritonclient's inputs, as the pandas and NumPy values that they stand for."""
    if isinstance(data, (pd.DataFrame, pd.Series, np.ndarray, dict, str, bytes)):
        return data
    if isinstance(data, (list, tuple)) and data and type(data[0]).__name__ == "InferInput":
        return {each.name(): _from_infer_input(each) for each in data}
    if hasattr(data, "to_pandas"):
        return data.to_pandas()
    if isinstance(data, Mapping):
        return dict(data)
    return _from_array_like(data) if hasattr(data, "__array__") and not isinstance(data, np.generic) else data


def _from_array_like(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _from_infer_input(given: Any) -> np.ndarray:
    raw = given._get_binary_data() if hasattr(given, "_get_binary_data") else given._get_content()
    if raw is not None:
        return tensors.to_array(given.datatype(), given.shape(), raw)
    if getattr(given, "_data", None) is None:
        raise DataError(f"The InferInput {given.name()!r} holds no data. Call set_data_from_numpy on it.")
    return np.array(given._data, DTYPES[given.datatype()]).reshape(given.shape())


def to_arrays(data: Any, spec: ModelSpec) -> dict[str, np.ndarray]:
    by_rows = False
    if isinstance(data, pd.DataFrame):
        data, by_rows = _from_frame(data, spec)
    elif isinstance(data, list) and data and isinstance(data[0], dict):
        data, by_rows = _from_frame(pd.DataFrame(data, dtype=object), spec)
    elif not isinstance(data, dict):
        data = {_only_input(spec, f"a bare {type(data).__name__}"): data}
    if data.keys() != spec.inputs.keys():
        missing = [name for name, tensor in spec.inputs.items() if not tensor.optional and name not in data]
        if missing or not data.keys() <= spec.inputs.keys():
            raise DataError(f"{spec.expects}, but got the inputs {list(data)}.")
    return {name: conform(value, spec.inputs[name], by_rows) for name, value in data.items()}


def _only_input(spec: ModelSpec, got: str) -> str:
    names = [name for name, tensor in spec.inputs.items() if not tensor.optional] or list(spec.inputs)
    if len(names) != 1:
        raise DataError(f"{spec.expects}, but got {got}. Name each input.")
    return names[0]


def _from_frame(frame: pd.DataFrame, spec: ModelSpec) -> tuple[dict[str, Any], bool]:
    """The value of each input, and whether those values have the frame's rows."""
    labels = {str(label): position for position, label in enumerate(frame.columns)}
    if frame.shape[1] == 1 and len(frame) and isinstance(frame.index[0], str) and frame.index[0] in spec.inputs:
        return frame.iloc[:, 0].to_dict(), False  # NVIDIA's form: one row for each input
    if len(labels) < frame.shape[1]:
        raise DataError(f"The frame has two columns of one name: {list(frame.columns)}.")
    named = {name: frame.iloc[:, labels[name]] for name in spec.inputs if name in labels}
    if named:
        return named, True
    name = _only_input(spec, f"the columns {list(labels)}")
    features = [str(column["name"]) for column in spec.signature.get("inputs", ()) if "name" in column]
    if len(features) > 1 and not isinstance(frame.columns, pd.RangeIndex):
        if not set(features) <= set(labels):
            raise DataError(f"{spec.name!r} expects the columns {features}, but got {list(labels)}.")
        if features != list(labels):
            frame = frame.iloc[:, [labels[feature] for feature in features]]
    if frame.shape[1] == 1:
        return {name: frame.iloc[:, 0]}, True
    if is_numeric_block(frame) or not frame.shape[1]:
        return {name: frame.to_numpy()}, True
    # Column by column: one mixed array would round large integers.
    datatype = spec.inputs[name].datatype
    columns = [_typed(_as_array(column, label), datatype, f"{name}[{label}]") for label, column in frame.items()]
    return {name: np.stack(columns, axis=1)}, True


def conform(value: Any, tensor: TensorSpec, by_rows: bool = False) -> np.ndarray:
    array = _typed(_as_array(value, tensor.name), tensor.datatype, tensor.name)
    return array if _fits(array.shape, tensor.shape) else array.reshape(_completed(array.shape, tensor, by_rows))


def _as_array(value: Any, name: Any) -> np.ndarray:
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(value), np.array(None), value.data.astype(object))
    elif isinstance(value, (pd.Series, pd.Index, pd.api.extensions.ExtensionArray)):
        plain = isinstance(value.dtype, np.dtype) or not value.isna().any()
        array = value.to_numpy() if plain else value.to_numpy(object, na_value=None)
    elif hasattr(value, "__array__"):
        array = _from_array_like(value)
    else:
        array = casts.from_python(value, name)
    if array.dtype.kind == "O" and array.ndim == 1 and len(array) and isinstance(array[0], (list, tuple, np.ndarray)):
        return casts.from_python(array.tolist(), name)  # a column whose cells are rows
    return array


def _typed(array: np.ndarray, datatype: str, name: str) -> np.ndarray:
    if datatype != "BYTES":
        return casts.to_numbers(array, DTYPES[datatype], name, datatype)
    if array.dtype.kind not in "OSUT":
        casts.refuse(array, np.ones(array.shape, bool), name, "BYTES")
    return array.astype(object, copy=False)


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(shape) == len(wanted) and all(want == got or want < 0 for want, got in zip(wanted, shape))


def _completed(shape: tuple[int, ...], tensor: TensorSpec, by_rows: bool) -> tuple[int, ...]:
    """The shape with a missing batch or trailing dimension added, if only one way of adding it fits."""
    if shape == (0,) and tensor.shape[0] < 0:
        return (0, *(max(dim, 1) for dim in tensor.shape[1:]))
    candidates = {(*shape, 1)} if by_rows else {(*shape, 1), (1, *shape), (1, *shape, 1)}
    fitting = [each for each in candidates if _fits(each, tensor.shape)]
    if len(fitting) == 1:
        return fitting[0]
    choice = f", which could mean {' or '.join(str(list(each)) for each in sorted(fitting))}" if fitting else ""
    raise DataError(f"Input {tensor.name!r} takes the shape {list(tensor.shape)}, but got {list(shape)}{choice}.")
