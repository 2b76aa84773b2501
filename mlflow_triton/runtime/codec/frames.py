"""The encoding of pandas values. It reads the same under pandas 2 and 3."""

from __future__ import annotations

import datetime as dt
import functools
import re
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .. import DataError
from . import limits, zones

if TYPE_CHECKING:
    from .messages import Decoder, Encoder

_TEXT = pd.Index(["text"]).dtype  # object before pandas 3, then "str"
_BUFFERS_FROM = 256
_MISSING = {"NA": pd.NA, "NaT": pd.NaT}
_NULLABLE = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
# pandas' parsers of types and frequencies take far more, and some of it reaches the file system.
_STRING_TYPE = re.compile(r"str|string(\[\w{1,20}\])?", re.ASCII)
_PERIOD_TYPE = re.compile(r"period\[[\w-]{1,30}\]", re.ASCII)
_FREQUENCY = re.compile(r"[\w-]{1,30}", re.ASCII)


def encode(value: Any, inner: Encoder) -> Any:
    if isinstance(value, pd.DataFrame):
        node = {"$": "frame", "columns": _labels(value.columns, inner), "index": _index(value.index, inner)}
        node.update(_extras(value, inner))
        if is_numeric_block(value):
            return {**node, "block": inner(value.to_numpy())}
        return {**node, "arrays": [_array(column, inner) for _, column in value.items()]}
    if isinstance(value, pd.Series):
        node = {"$": "series", "array": _array(value, inner), "index": _index(value.index, inner)}
        return {**node, "name": inner(value.name), **_extras(value, inner)}
    if isinstance(value, pd.Index):
        return _index(value, inner)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        node = _array(pd.Series(value, dtype=value.dtype), inner)
        return {**node, "pandas": True} if node["$"] == "ndarray" else node
    if value is pd.NA or value is pd.NaT:
        return {"$": "NA" if value is pd.NA else "NaT"}
    if isinstance(value, (pd.Timestamp, pd.Timedelta, pd.Period, pd.Interval)):
        return {"$": "item", "array": _array(pd.Series([value]), inner)}
    raise DataError(f"A {type(value).__name__} cannot be sent.")


def _extras(value: Any, inner: Encoder) -> dict[str, Any]:
    extras = {} if value.flags.allows_duplicate_labels else {"unique_labels": True}
    try:
        return {**extras, "attrs": inner(value.attrs)} if value.attrs else extras
    except DataError as error:
        raise DataError(f"The attrs of a {type(value).__name__} cannot be sent. {error}") from error


def is_numeric_block(frame: pd.DataFrame) -> bool:
    """Whether all columns have the same NumPy number type."""
    dtypes = set(column_types(frame))
    return len(dtypes) == 1 and all(isinstance(each, np.dtype) and each.kind in "biuf" for each in dtypes)


def column_types(frame: pd.DataFrame) -> list[Any]:
    try:
        return frame._mgr.get_dtypes().tolist()  # a tenth of the time of the public way
    except AttributeError:
        return frame.dtypes.tolist()


def _labels(columns: pd.Index, inner: Encoder) -> Any:
    if columns.dtype == _TEXT and columns.name is None:
        labels = np.asarray(columns).tolist()
        if set(map(type, labels)) == {str}:
            return labels
    return _index(columns, inner)


def _index(index: pd.Index, inner: Encoder) -> dict[str, Any]:
    if type(index).__module__.partition(".")[0] != "pandas":
        raise DataError(f"An index of the class {type(index).__name__} cannot be sent. Use one of pandas' own.")
    if isinstance(index, pd.RangeIndex):
        return {"$": "range", "range": [index.start, index.stop, index.step], "name": inner(index.name)}
    if isinstance(index, pd.MultiIndex):
        return {
            "$": "multi",
            "levels": [_index(index.get_level_values(n), inner) for n in range(index.nlevels)],
        }
    return {"$": "index", "array": _array(index, inner), "name": inner(index.name), "freq": _frequency(index)}


def _frequency(index: Any) -> str | None:
    if not isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) or index.freq is None:
        return None
    if not _FREQUENCY.fullmatch(index.freqstr) or pd.tseries.frequencies.to_offset(index.freqstr) != index.freq:
        raise DataError(f"The frequency {index.freq!r} cannot be sent: its name does not say all. Set freq to None.")
    return index.freqstr


def _array(column: Any, inner: Encoder) -> Any:
    """Encode the values of a Series or an Index."""
    dtype, array = column.dtype, column.array
    if isinstance(dtype, np.dtype):
        return inner(column.to_numpy())
    if isinstance(dtype, pd.StringDtype):
        node = {"$": "strings", "dtype": f"string[{dtype.storage}]" if dtype.na_value is pd.NA else "str"}
        if dtype.storage == "pyarrow" and len(array) >= _BUFFERS_FROM and inner.binary:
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
        return {"$": "zoned", "utc": inner(array.tz_convert(None).to_numpy()), "zone": zones.encode(dtype.tz)}
    if isinstance(dtype, pd.ArrowDtype):
        from . import arrow

        return {"$": "arrow", "ipc": arrow.dumps(array)}
    if isinstance(dtype, pd.PeriodDtype):
        return {"$": "period", "dtype": str(dtype), "ordinals": inner(array.asi8)}
    if isinstance(dtype, pd.IntervalDtype):
        sides = [_index(array.left, inner), _index(array.right, inner)]
        return {"$": "interval", "sides": sides, "closed": array.closed}
    if isinstance(dtype, pd.SparseDtype):
        return {"$": "thin", "array": inner(array.to_dense()), "fill": inner(dtype.fill_value)}
    if type(array) in _NULLABLE:
        values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return {"$": "masked", "array": inner(values), "missing": inner(array.isna())}
    raise DataError(f"A column of type {dtype} cannot be sent.")


def _string_buffers(array: Any) -> dict[str, np.ndarray]:
    import pyarrow as pa

    texts = array.__arrow_array__().cast(pa.large_string()).combine_chunks()
    offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]
    utf8 = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return {"utf8": utf8, "offsets": offsets - offsets[0], "missing": np.asarray(array.isna())}


def decode(node: dict[str, Any], inner: Decoder) -> Any:
    tag = node["$"]
    if tag == "frame":
        return _with_extras(_frame(node, inner), node, inner)
    if tag == "series":
        labels = {"index": _optional_index(node.get("index"), inner), "name": inner(node.get("name"))}
        return _with_extras(_series(_column(node["array"], inner), **labels), node, inner)
    if tag == "range":
        index = pd.RangeIndex(*node["range"], name=inner(node["name"]))
        inner.budget.spend(limits.POINTER * len(index), f"a range of {len(index):,} labels")
        return index
    if tag == "multi":
        return pd.MultiIndex.from_arrays([_keys(level, inner) for level in node["levels"]])
    if tag == "index":
        array = _column(node["array"], inner)
        index = pd.Index(array, dtype=array.dtype, name=inner(node["name"]), tupleize_cols=False)
        if index.dtype == object:
            limits.check_keys(index.to_numpy())
        return type(index)(index, freq=_matching(_FREQUENCY, node["freq"], "frequency")) if node["freq"] else index
    if tag == "item":
        return _series(_column(node["array"], inner)).iloc[0]
    if tag in _MISSING:
        return _MISSING[tag]
    return _extension_array(node, inner)


def _with_extras(value: Any, node: dict[str, Any], inner: Decoder) -> Any:
    if "attrs" in node:
        value.attrs = inner.expect(node["attrs"], dict)
    if node.get("unique_labels"):
        value.flags.allows_duplicate_labels = False
    return value


def _matching(pattern: re.Pattern[str], text: str, what: str) -> str:
    if not pattern.fullmatch(text):
        raise DataError(f"The {what} {text[:50]!r} is not one of the encoding.")
    return text


def _column(node: Any, inner: Decoder) -> Any:
    """One value for each row. pandas would repeat a scalar, and align a Series or a dict."""
    values = inner(node)
    is_array = type(values) is np.ndarray or isinstance(values, (pd.Index, pd.api.extensions.ExtensionArray))
    if not (values.ndim == 1 if is_array else type(values) is list):
        raise DataError("A column or an index is not a list or an array of one dimension.")
    return values


def _keys(node: Any, inner: Decoder) -> Any:
    """A column that pandas will put in a hash table."""
    values = _column(node, inner)
    if type(values) is list or (type(values) is np.ndarray and values.dtype == object):  # an index has been checked
        limits.check_keys(values)
    return values


def _optional_index(node: Any, inner: Decoder) -> Any:
    return None if node is None else _keys(node, inner)


def _extension_array(node: dict[str, Any], inner: Decoder) -> Any:
    tag = node["$"]
    if tag == "strings":
        return _strings(node, inner)
    if tag == "category":
        codes, categories = _column(node["codes"], inner), _keys(node["categories"], inner)
        return pd.Categorical.from_codes(codes, categories, node["ordered"])
    if tag == "zoned":
        return _zoned(inner.expect(node["utc"], np.ndarray), node["zone"])
    if tag == "arrow":
        from . import arrow

        return pd.arrays.ArrowExtensionArray(arrow.loads(node["ipc"], inner.budget))
    if tag == "period":
        dtype = pd.api.types.pandas_dtype(_matching(_PERIOD_TYPE, node["dtype"], "type"))
        return pd.arrays.PeriodArray(_column(node["ordinals"], inner), dtype=dtype)
    if tag == "interval":
        left, right = (_column(side, inner) for side in node["sides"])
        return pd.arrays.IntervalArray.from_arrays(left, right, closed=node["closed"])
    if tag == "thin":
        return pd.arrays.SparseArray(inner.expect(node["array"], np.ndarray), fill_value=inner(node["fill"]))
    if tag == "masked":
        values = inner.expect(node["array"], np.ndarray)
        kinds = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
        return kinds.get(values.dtype.kind, pd.arrays.IntegerArray)(values, inner.expect(node["missing"], np.ndarray))
    raise DataError(f"The tag {str(tag)[:50]!r} is not a type of the encoding.")


def _zoned(utc: np.ndarray, zone: Any) -> Any:
    zone = zones.checked(zone) if isinstance(zone, str) else dt.timezone(dt.timedelta(seconds=zone))
    moments = pd.array(utc).tz_localize("UTC").tz_convert(zone)
    if moments.tz is None:  # dateutil's answer to a name that it lacks
        raise DataError(f"The time zone {zone!r} is not a name in the tz database.")
    return moments


def _strings(node: dict[str, Any], inner: Decoder) -> Any:
    dtype = _matching(_STRING_TYPE, node["dtype"], "type")
    as_objects = dtype == "str" and not isinstance(_TEXT, pd.StringDtype)
    values = node.get("values")
    if values is None:
        utf8, offsets, missing = _checked_string_buffers(node, inner)
        if not as_objects and pd.api.types.pandas_dtype(dtype).storage == "pyarrow":
            import pyarrow as pa

            buffers = [pa.py_buffer(part) for part in (np.packbits(~missing, bitorder="little"), offsets, utf8)]
            texts = pa.Array.from_buffers(pa.large_string(), len(missing), buffers)
            texts.validate(full=True)
            empty: Any = pd.array([], dtype)  # before pandas 2.2, its Arrow type has offsets of 32 bits
            return empty.dtype.__from_arrow__(pa.chunked_array([texts.cast(empty.__arrow_array__().type)]))
        data, edges = utf8.tobytes(), offsets.tolist()
        values = [None if gap else data[start:stop].decode() for start, stop, gap in zip(edges, edges[1:], missing)]
    values = np.fromiter(values, object, len(values))
    if as_objects:
        values[pd.isna(values)] = np.nan
    return values if as_objects else pd.array(values, dtype=dtype)


def _checked_string_buffers(node: dict[str, Any], inner: Decoder) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    utf8, offsets, missing = (inner.expect(node[key], np.ndarray) for key in ("utf8", "offsets", "missing"))
    if (
        (utf8.dtype, offsets.dtype, missing.dtype) != (np.uint8, np.int64, np.bool_)
        or (utf8.ndim, missing.ndim, offsets.shape) != (1, 1, (missing.size + 1,))
        or not 0 <= offsets[0] <= offsets[-1] <= len(utf8)
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise DataError("The offsets of a column of strings do not divide its bytes among its rows.")
    return utf8, offsets, missing


def _series(array: Any, **labels: Any) -> pd.Series:
    # The explicit dtype stops pandas 3 from turning object columns into "str".
    return pd.Series(array, dtype=getattr(array, "dtype", None), copy=False, **labels)


@functools.lru_cache(maxsize=64)
def _column_index(labels: tuple[str, ...]) -> pd.Index:
    return pd.Index(labels)


def _column_labels(node: Any, inner: Decoder) -> Any:
    # Only text is cached, since 1, 1.0 and True are one key, and only so much that the cache stays small.
    if type(node) is list and set(map(type, node)) == {str} and len(node) + sum(map(len, node)) < 100_000:
        return _column_index(tuple(node)).view()
    return _keys(node, inner)


def _block(node: Any, inner: Decoder) -> Any:
    block = inner(node)
    if type(block) is list:
        limits.check_table(block)
    elif type(block) is not np.ndarray:
        raise DataError("The block of a frame is not an array.")
    return block


def _frame(node: dict[str, Any], inner: Decoder) -> pd.DataFrame:
    columns, index = _column_labels(node["columns"], inner), _optional_index(node.get("index"), inner)
    if "block" in node:
        block = _block(node["block"], inner)
        if index is not None and len(index) != len(block):  # pandas would repeat a single row, or fill in none
            raise DataError(f"A frame has {len(block)} rows and {len(index)} labels for them.")
        return pd.DataFrame(block, index=index, columns=columns, copy=False)
    arrays = [_column(array, inner) for array in node["arrays"]]
    if len(set(map(len, arrays))) > 1:
        raise DataError("The columns of a frame have different lengths.")
    frame = pd.DataFrame(
        {n: _series(a) if getattr(a, "dtype", None) == np.object_ else a for n, a in enumerate(arrays)}
    )
    frame.columns = columns
    if index is not None:
        frame.index = index
    return frame
