"""The encoding of pandas values. It reads the same under pandas 2 and 3."""

from __future__ import annotations

import base64
import datetime as dt
import functools
from typing import Any

import numpy as np
import pandas as pd

from . import BadInput
from .objects import Codec

_TEXT = pd.Index(["text"]).dtype  # object before pandas 3, then "str"
_BUFFERS_FROM = 256
_MISSING = {"NA": pd.NA, "NaT": pd.NaT}


def encode(value: Any, inner: Codec) -> Any:
    if isinstance(value, pd.DataFrame):
        node = {"$": "frame", "columns": _labels(value.columns, inner), "index": _index(value.index, inner)}
        if is_numeric_block(value):
            return {**node, "block": inner(value.to_numpy())}
        return {**node, "arrays": [_array(column, inner) for _, column in value.items()]}
    if isinstance(value, pd.Series):
        index = _index(value.index, inner)
        return {"$": "series", "array": _array(value, inner), "index": index, "name": inner(value.name)}
    if isinstance(value, pd.Index):
        return _index(value, inner)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return _array(pd.Series(value), inner)
    if value is pd.NA or value is pd.NaT:
        return {"$": "NA" if value is pd.NA else "NaT"}
    if isinstance(value, (pd.Timestamp, pd.Timedelta, pd.Period, pd.Interval)):
        return {"$": "item", "array": _array(pd.Series([value]), inner)}
    raise BadInput(f"A {type(value).__name__} cannot be sent.")


def is_numeric_block(frame: pd.DataFrame) -> bool:
    """Whether all columns have the same NumPy number type."""
    dtypes = set(column_types(frame))
    return len(dtypes) == 1 and all(isinstance(each, np.dtype) and each.kind in "biuf" for each in dtypes)


def column_types(frame: pd.DataFrame) -> list[Any]:
    try:
        return frame._mgr.get_dtypes().tolist()  # a tenth of the time of the public way
    except AttributeError:
        return frame.dtypes.tolist()


def _labels(columns: pd.Index, inner: Codec) -> Any:
    if columns.dtype == _TEXT and columns.name is None:
        labels = np.asarray(columns).tolist()
        if set(map(type, labels)) == {str}:
            return labels
    return _index(columns, inner)


def _index(index: pd.Index, inner: Codec) -> dict[str, Any]:
    if isinstance(index, pd.RangeIndex):
        return {"$": "range", "range": [index.start, index.stop, index.step], "name": inner(index.name)}
    if isinstance(index, pd.MultiIndex):
        return {
            "$": "multi",
            "levels": [_index(index.get_level_values(n), inner) for n in range(index.nlevels)],
        }
    frequency = index.freqstr if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) else None
    return {"$": "index", "array": _array(index, inner), "name": inner(index.name), "freq": frequency}


def _array(column: Any, inner: Codec) -> Any:
    """Encode the values of a Series or an Index."""
    dtype, array = column.dtype, column.array
    if isinstance(dtype, np.dtype):
        return inner(column.to_numpy())
    if isinstance(dtype, pd.StringDtype):
        node = {"$": "strings", "dtype": f"string[{dtype.storage}]" if dtype.na_value is pd.NA else "str"}
        if dtype.storage == "pyarrow" and len(array) >= _BUFFERS_FROM and getattr(inner, "binary", False):
            return {**node, **{key: inner(part) for key, part in _string_buffers(array).items()}}
        return {**node, "values": array.to_numpy(object, na_value=None).tolist()}
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _index(dtype.categories, inner)
        return {
            "$": "category",
            "codes": inner(array.codes),
            "categories": categories,
            "ordered": dtype.ordered,
        }
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"$": "zoned", "utc": inner(array.tz_convert(None).to_numpy()), "zone": _zone(dtype.tz)}
    if isinstance(dtype, pd.ArrowDtype):
        return {"$": "arrow", "ipc": _to_ipc(array)}
    if isinstance(dtype, pd.PeriodDtype):
        return {"$": "period", "dtype": str(dtype), "ordinals": inner(array.asi8)}
    if isinstance(dtype, pd.IntervalDtype):
        sides = [_index(array.left, inner), _index(array.right, inner)]
        return {"$": "interval", "sides": sides, "closed": array.closed}
    if isinstance(dtype, pd.SparseDtype):
        return {"$": "thin", "array": inner(array.to_dense()), "fill": inner(dtype.fill_value)}
    if hasattr(dtype, "numpy_dtype"):
        values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return {"$": "masked", "array": inner(values), "missing": inner(array.isna())}
    raise BadInput(f"A column of type {dtype} cannot be sent.")


def _string_buffers(array: Any) -> dict[str, np.ndarray]:
    import pyarrow as pa

    texts = pa.chunked_array(array.__arrow_array__()).cast(pa.large_string()).combine_chunks()
    offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]
    utf8 = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return {"utf8": utf8, "offsets": offsets - offsets[0], "missing": np.asarray(array.isna())}


def _strings(node: dict[str, Any], inner: Codec) -> Any:
    as_objects = node["dtype"] == "str" and not isinstance(_TEXT, pd.StringDtype)
    values = node.get("values")
    if values is None:
        utf8, offsets, missing = (inner(node[key]) for key in ("utf8", "offsets", "missing"))
        if not as_objects and pd.api.types.pandas_dtype(node["dtype"]).storage == "pyarrow":
            import pyarrow as pa

            buffers = [pa.py_buffer(part) for part in (np.packbits(~missing, bitorder="little"), offsets, utf8)]
            texts = pa.Array.from_buffers(pa.large_string(), len(missing), buffers)
            texts.validate(full=True)
            return pd.api.types.pandas_dtype(node["dtype"]).__from_arrow__(texts)
        data, edges = utf8.tobytes(), offsets.tolist()
        values = [None if gap else data[start:stop].decode() for start, stop, gap in zip(edges, edges[1:], missing)]
    values = np.fromiter(values, object, len(values))
    if as_objects:
        values[pd.isna(values)] = np.nan
    return values if as_objects else pd.array(values, dtype=node["dtype"])


def _zone(zone: Any) -> str | float:
    """The zone's name, or its offset in seconds if that is all there is to it."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name:
        return str(name)
    if hasattr(zone, "_filename"):
        return "dateutil/" + zone._filename.rpartition("zoneinfo/")[2]
    return float(zone.utcoffset(dt.datetime(2000, 1, 1)).total_seconds())


def _to_ipc(array: Any) -> str:
    import pyarrow as pa

    table, sink = pa.table({"": pa.array(array)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return base64.b64encode(sink.getvalue()).decode()


def decode(node: dict[str, Any], inner: Codec) -> Any:
    tag = node["$"]
    if tag == "frame":
        return _frame(node, inner)
    if tag == "series":
        return _series(inner(node["array"]), index=inner(node.get("index")), name=inner(node.get("name")))
    if tag == "range":
        return pd.RangeIndex(*node["range"], name=inner(node["name"]))
    if tag == "multi":
        return pd.MultiIndex.from_arrays(inner(node["levels"]))
    if tag == "index":
        array = inner(node["array"])
        index = pd.Index(array, dtype=array.dtype, name=inner(node["name"]), tupleize_cols=False)
        return type(index)(index, freq=node["freq"]) if node["freq"] else index
    if tag == "item":
        return _series(inner(node["array"])).iloc[0]
    if tag in _MISSING:
        return _MISSING[tag]
    return _extension_array(node, inner)


def _extension_array(node: dict[str, Any], inner: Codec) -> Any:
    tag = node["$"]
    if tag == "strings":
        return _strings(node, inner)
    if tag == "category":
        return pd.Categorical.from_codes(inner(node["codes"]), inner(node["categories"]), node["ordered"])
    if tag == "zoned":
        zone = node["zone"]
        zone = zone if isinstance(zone, str) else dt.timezone(dt.timedelta(seconds=zone))
        return pd.array(inner(node["utc"])).tz_localize("UTC").tz_convert(zone)
    if tag == "arrow":
        import pyarrow as pa

        table = pa.ipc.open_stream(base64.b64decode(node["ipc"])).read_all()
        table.validate(full=True)
        return pd.arrays.ArrowExtensionArray(table.column(0))
    if tag == "period":
        return pd.arrays.PeriodArray(inner(node["ordinals"]), dtype=pd.api.types.pandas_dtype(node["dtype"]))
    if tag == "interval":
        return pd.arrays.IntervalArray.from_arrays(*inner(node["sides"]), closed=node["closed"])
    if tag == "thin":
        return pd.arrays.SparseArray(inner(node["array"]), fill_value=inner(node["fill"]))
    if tag == "masked":
        values = inner(node["array"])
        kinds = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
        return kinds.get(values.dtype.kind, pd.arrays.IntegerArray)(values, inner(node["missing"]))
    raise BadInput(f"{tag!r} is not a type of the encoding.")


def _series(array: Any, **labels: Any) -> pd.Series:
    # The explicit dtype stops pandas 3 from turning object columns into "str".
    return pd.Series(array, dtype=getattr(array, "dtype", None), copy=False, **labels)


@functools.lru_cache(maxsize=64)
def _column_index(labels: tuple[Any, ...]) -> pd.Index:
    return pd.Index(labels)


def _frame(node: dict[str, Any], inner: Codec) -> pd.DataFrame:
    labels, index = node["columns"], inner(node.get("index"))
    columns = _column_index(tuple(labels)).view() if isinstance(labels, list) else inner(labels)
    if "block" in node:
        return pd.DataFrame(inner(node["block"]), index=index, columns=columns, copy=False)
    arrays = (inner(array) for array in node["arrays"])
    frame = pd.DataFrame(
        {n: _series(a) if getattr(a, "dtype", None) == np.object_ else a for n, a in enumerate(arrays)}
    )
    frame.columns = columns
    if index is not None:
        frame.index = index
    return frame
