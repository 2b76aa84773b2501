"""The encoding of NumPy values."""

from __future__ import annotations

import functools
import math
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import DataError, casts
from . import limits

if TYPE_CHECKING:
    from .messages import Decoder, Encoder

TAGS = {"ndarray", "masked_array", "scalar", "records", "structured"}
_ONE_TYPE = re.compile(r"[<>|=]?[A-Za-z?]\w{0,30}(\[\w{1,20}\])?", re.ASCII)  # NumPy's parser takes far more


def is_numpy_value(value: Any) -> bool:
    """Whether `encode_special` takes it. Other subclasses of ndarray go as any subclass does."""
    if isinstance(value, np.generic):
        return type(value).__module__.partition(".")[0] in ("numpy", "ml_dtypes")
    if not isinstance(value, np.ndarray):
        return False
    return type(value) in (np.memmap, np.ma.MaskedArray) or value is np.ma.masked


def encode_special(value: Any, encoder: Encoder) -> dict[str, Any]:
    if isinstance(value, np.generic):
        return {"$": "scalar", "array": encode(np.asarray(value), encoder)}
    if isinstance(value, np.memmap):  # only a place to keep the values
        return encode(np.asarray(value), encoder)
    if value is np.ma.masked:
        return {"$": "masked_array"}
    if type(value.data) not in (np.ndarray, np.memmap):
        raise DataError(f"A masked {type(value.data).__name__} cannot be sent. Mask a plain array.")
    data = encode(np.asarray(value.data), encoder)
    mask = None if value.mask is np.ma.nomask else encode(np.asarray(value.mask), encoder)
    fill = None if value._fill_value is None else encode(np.asarray(value._fill_value), encoder)
    masking = {"mask": mask, "fill": fill, "hard": bool(value.hardmask)}
    # A reader that knows no masks may take the data if nothing is masked, and must refuse it otherwise.
    return {"$": "masked_array", "data": data, **masking} if casts.has_masked(value) else {**data, **masking}


def encode(array: np.ndarray, encoder: Encoder) -> dict[str, Any]:
    dtype = array.dtype
    if dtype.metadata or hasattr(dtype, "na_object"):
        raise DataError(f"An array of {dtype} with metadata or a missing value of its own cannot be sent.")
    if dtype.names:
        return _encode_records(array, encoder)
    node = {"$": "ndarray", "dtype": dtype.str, "shape": array.shape}
    if dtype.kind == "T":
        node["dtype"] = "T"
    if dtype.kind == "V" and dtype.type is not np.void:
        node["dtype"] = dtype.name  # bfloat16 and its kin
    if dtype.kind in "OT" or (not encoder.binary and dtype.kind in "biufU" and dtype.type is not np.longdouble):
        return {**node, "values": encoder.items(array.ravel().tolist())}
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        # Keeping the order saves a transposition, and BLAS rounds differently in each order.
        node["order"] = "F"
        array = array.T
    return {**node, **encoder.raw(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)}


def _encode_records(array: np.ndarray, encoder: Encoder) -> dict[str, Any]:
    dtype: Any = array.dtype
    if len(dtype.fields) != len(dtype.names):
        raise DataError("A structured array whose fields have titles cannot be sent.")
    has_subarrays = any(dtype[name].shape for name in dtype.names)
    return {
        "$": "structured" if has_subarrays else "records",
        "fields": encoder({name: array[name] for name in dtype.names}),
        "shape": array.shape,
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
        "record": dtype.type is np.record,
    }


def decode(node: dict[str, Any], decoder: Decoder) -> Any:
    tag = node["$"]
    if tag == "scalar":
        return decoder.expect({"$": "ndarray", **node["array"]}, np.ndarray)[()]
    if tag == "masked_array":
        return _masked(decoder.expect(node["data"], np.ndarray), node, decoder) if "data" in node else np.ma.masked
    array = _plain(node, decoder) if tag == "ndarray" else _records(node, decoder)
    if "mask" in node:
        return _masked(array, node, decoder)
    if "pandas" in node:
        import pandas as pd

        return pd.Series(array, dtype=array.dtype, copy=False).array
    return array


@functools.lru_cache(maxsize=256)
def _dtype(text: str) -> np.dtype:
    if not _ONE_TYPE.fullmatch(text):
        raise DataError(f"The dtype {text[:50]!r} is not the name of one NumPy type.")
    return np.dtype(text)


def _shape(node: dict[str, Any]) -> list[int]:
    shape = node["shape"] if type(node["shape"]) is list else [node["shape"]]
    if len(shape) > 64 or not all(type(side) is int and -1 <= side < 2**63 for side in shape):
        raise DataError("The shape of an array is not a list of sizes.")
    return shape


def _plain(node: dict[str, Any], decoder: Decoder) -> np.ndarray:
    dtype = _dtype(node["dtype"])
    shape = _shape(node)
    if 0 in shape:
        if dtype.itemsize > 16:  # NumPy sets one cell aside for a buffer, even if the array has none
            decoder.budget.spend(dtype.itemsize, f"the type {dtype.str}")
        decoder.budget.spend_on_empty(shape)
    if "values" in node:
        return _from_values(decoder.expect(node["values"], list), dtype, decoder).reshape(shape)
    if 0 in shape:
        return np.empty(shape, dtype)
    array = np.frombuffer(decoder.raw(node), dtype)
    if not (array.flags.writeable and array.flags.aligned):
        array = array.copy()
    return array.reshape(shape, order=node.get("order", "C"))


def _from_values(values: list[Any], dtype: np.dtype, decoder: Decoder) -> np.ndarray:
    if dtype.kind == "O":
        return np.fromiter(values, object, len(values))
    if dtype.kind in "SU" or dtype.type is np.void:
        return limits.text_array(values, dtype, decoder.budget)
    if dtype.kind in "biu":  # np.array would cut 1.5 to 1
        return casts.to_numbers(casts.from_python(values, "values"), dtype, "values")
    return np.array(values, dtype)


def _records(node: dict[str, Any], decoder: Decoder) -> np.ndarray:
    fields = decoder.expect(node["fields"], dict)
    shape = tuple(_shape(node)) if "shape" in node else next(iter(fields.values())).shape
    if any(type(field) is not np.ndarray or field.shape[: len(shape)] != shape for field in fields.values()):
        raise DataError("The fields of a structured array are not arrays of its shape.")
    formats = [(field.dtype, field.shape[len(shape) :]) for field in fields.values()]
    layout = {key: node[key] for key in ("offsets", "itemsize", "aligned") if key in node}
    description: Any = {"names": list(fields), "formats": formats, **layout}
    dtype = np.dtype((np.record, description) if node.get("record") else description)
    decoder.budget.spend(max(math.prod(shape), 1) * dtype.itemsize, "its structured array")
    array = np.zeros(shape, dtype)
    for name, field in fields.items():
        array[name] = field
    return array


def _masked(data: np.ndarray, node: dict[str, Any], decoder: Decoder) -> Any:
    mask = np.ma.nomask if node["mask"] is None else decoder.expect(node["mask"], np.ndarray)
    if mask is not np.ma.nomask and mask.shape != data.shape:
        raise DataError("A mask has another shape than its array.")
    fill = None if node["fill"] is None else decoder.expect(node["fill"], np.ndarray)
    array: Any = np.ma.MaskedArray(data, mask, hard_mask=bool(node["hard"]), shrink=False)
    if fill is not None and fill.ndim:
        raise DataError("The fill value of a masked array is not a scalar.")
    array._fill_value = fill  # the setter would refuse NumPy's own default, 999999, for an int8
    return array
