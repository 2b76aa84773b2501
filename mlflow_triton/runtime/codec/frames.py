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

TEXT_DTYPE = pd.Index(["text"]).dtype  # object before pandas 3, then "str"
_BUFFERS_FROM = 256
_MISSING = {"NA": pd.NA, "NaT": pd.NaT}
_NULLABLE = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
# pandas' parsers of types and frequencies take far more, and some of it reaches the file system.
_STRING_TYPE = re.compile(r"str|string(\[\w{1,20}\])?", re.ASCII)
_PERIOD_TYPE = re.compile(r"period\[[\w-]{1,30}\]", re.ASCII)
_FREQUENCY = re.compile(r"[\w-]{1,30}", re.ASCII)


def encode(value: Any, encoder: Encoder) -> Any:
    if isinstance(value, pd.DataFrame):
        node = {"$": "frame", "columns": _labels(value.columns, encoder), "index": _index(value.index, encoder)}
        node.update(_extras(value, encoder))
        if is_numeric_block(value):
            return {**node, "block": encoder(value.to_numpy())}
        return {**node, "arrays": [_array(column, encoder) for column in column_arrays(value)]}
    if isinstance(value, pd.Series):
        node = {"$": "series", "array": _array(value, encoder), "index": _index(value.index, encoder)}
        return {**node, "name": encoder(value.name), **_extras(value, encoder)}
    if isinstance(value, pd.Index):
        return _index(value, encoder)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        node = _array(pd.Series(value, dtype=value.dtype), encoder)
        return {**node, "pandas": True} if node["$"] == "ndarray" else node
    if value is pd.NA or value is pd.NaT:
        return {"$": "NA" if value is pd.NA else "NaT"}
    if isinstance(value, (pd.Timestamp, pd.Timedelta, pd.Period, pd.Interval)):
        return {"$": "item", "array": _array(pd.Series([value]), encoder)}
    raise DataError(f"A {type(value).__name__} cannot be sent.")


def _extras(value: Any, encoder: Encoder) -> dict[str, Any]:
    extras = {} if value.flags.allows_duplicate_labels else {"unique_labels": True}
    try:
        return {**extras, "attrs": encoder(value.attrs)} if value.attrs else extras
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


def column_arrays(frame: pd.DataFrame) -> list[Any]:
    """Each column as a NumPy or pandas array, which must not be changed."""
    try:
        return list(frame._iter_column_arrays())  # the public way builds a Series for each
    except AttributeError:
        return [column.values if isinstance(column.dtype, np.dtype) else column.array for _, column in frame.items()]


def has_text_labels(columns: pd.Index) -> bool:
    """Whether the index is of the kind that pandas makes of a list of strings."""
    return columns.name is None and columns.dtype == TEXT_DTYPE


def _labels(columns: pd.Index, encoder: Encoder) -> Any:
    if has_text_labels(columns):
        labels = columns.tolist()
        if set(map(type, labels)) == {str}:
            return labels
    return _index(columns, encoder)


def _index(index: pd.Index, encoder: Encoder) -> dict[str, Any]:
    if type(index).__module__.partition(".")[0] != "pandas":
        raise DataError(f"An index of the class {type(index).__name__} cannot be sent. Use one of pandas' own.")
    if isinstance(index, pd.RangeIndex):
        return {"$": "range", "range": [index.start, index.stop, index.step], "name": encoder(index.name)}
    if isinstance(index, pd.MultiIndex):
        levels = [_index(index.get_level_values(n), encoder) for n in range(index.nlevels)]
        return {"$": "multi", "levels": levels}
    return {"$": "index", "array": _array(index, encoder), "name": encoder(index.name), "freq": _frequency(index)}


def _frequency(index: Any) -> str | None:
    if not isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) or index.freq is None:
        return None
    if not _FREQUENCY.fullmatch(index.freqstr) or pd.tseries.frequencies.to_offset(index.freqstr) != index.freq:
        raise DataError(f"The frequency {index.freq!r} cannot be sent: its name does not say all. Set freq to None.")
    return index.freqstr


def _array(column: Any, encoder: Encoder) -> Any:
    """Encode the values of a Series, an Index or an array."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return encoder(np.asarray(column))
    array = getattr(column, "array", column)
    if isinstance(dtype, pd.StringDtype):
        node = {"$": "strings", "dtype": f"string[{dtype.storage}]" if dtype.na_value is pd.NA else "str"}
        if dtype.storage == "pyarrow" and len(array) >= _BUFFERS_FROM and encoder.binary:
            return {**node, **{key: encoder(part) for key, part in _string_buffers(array).items()}}
        return {**node, "values": array.to_numpy(object, na_value=None).tolist()}
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _index(dtype.categories, encoder)
        return {"$": "category", "codes": encoder(array.codes), "categories": categories, "ordered": dtype.ordered}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"$": "zoned", "utc": encoder(array.tz_convert(None).to_numpy()), "zone": zones.encode(dtype.tz)}
    if isinstance(dtype, pd.ArrowDtype):
        from . import arrow

        return {"$": "arrow", "ipc": arrow.dumps(array)}
    if isinstance(dtype, pd.PeriodDtype):
        return {"$": "period", "dtype": str(dtype), "ordinals": encoder(array.asi8)}
    if isinstance(dtype, pd.IntervalDtype):
        sides = [_index(array.left, encoder), _index(array.right, encoder)]
        return {"$": "interval", "sides": sides, "closed": array.closed}
    if isinstance(dtype, pd.SparseDtype):
        return {"$": "thin", "array": encoder(array.to_dense()), "fill": encoder(dtype.fill_value)}
    if type(array) in _NULLABLE:
        values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return {"$": "masked", "array": encoder(values), "missing": encoder(array.isna())}
    raise DataError(f"A column of type {dtype} cannot be sent.")


def _string_buffers(array: Any) -> dict[str, np.ndarray]:
    import pyarrow as pa

    texts = array.__arrow_array__().cast(pa.large_string()).combine_chunks()
    offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]
    utf8 = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return {"utf8": utf8, "offsets": offsets - offsets[0], "missing": np.asarray(array.isna())}


def decode(node: dict[str, Any], decoder: Decoder) -> Any:
    tag = node["$"]
    if tag == "frame":
        return _with_extras(_frame(node, decoder), node, decoder)
    if tag == "series":
        labels = {"index": _optional_index(node.get("index"), decoder), "name": decoder(node.get("name"))}
        return _with_extras(_series(_column(node["array"], decoder), **labels), node, decoder)
    if tag == "range":
        index = pd.RangeIndex(*node["range"], name=decoder(node["name"]))
        decoder.budget.spend(limits.POINTER_BYTES * len(index), f"a range of {len(index):,} labels")
        return index
    if tag == "multi":
        return pd.MultiIndex.from_arrays([_keys(level, decoder) for level in node["levels"]])
    if tag == "index":
        array = _column(node["array"], decoder)
        index = pd.Index(array, dtype=array.dtype, name=decoder(node["name"]), tupleize_cols=False)
        if index.dtype == object:
            limits.check_keys(index.to_numpy())
        return type(index)(index, freq=_matching(_FREQUENCY, node["freq"], "frequency")) if node["freq"] else index
    if tag == "item":
        return _series(_column(node["array"], decoder)).iloc[0]
    if tag in _MISSING:
        return _MISSING[tag]
    return _extension_array(node, decoder)


def _with_extras(value: Any, node: dict[str, Any], decoder: Decoder) -> Any:
    if "attrs" in node:
        value.attrs = decoder.expect(node["attrs"], dict)
    if node.get("unique_labels"):
        value.flags.allows_duplicate_labels = False
    return value


def _matching(pattern: re.Pattern[str], text: str, what: str) -> str:
    if not pattern.fullmatch(text):
        raise DataError(f"The {what} {text[:50]!r} is not one of the encoding.")
    return text


def _column(node: Any, decoder: Decoder) -> Any:
    """One value for each row. pandas would repeat a scalar, and align a Series or a dict."""
    values = decoder(node)
    is_array = type(values) is np.ndarray or isinstance(values, (pd.Index, pd.api.extensions.ExtensionArray))
    if not (is_array and values.ndim == 1) and type(values) is not list:
        raise DataError("A column or an index is not a list or an array of one dimension.")
    return values


def _keys(node: Any, decoder: Decoder) -> Any:
    """A column that pandas will put in a hash table."""
    values = _column(node, decoder)
    if type(values) is list or (type(values) is np.ndarray and values.dtype == object):  # an index has been checked
        limits.check_keys(values)
    return values


def _optional_index(node: Any, decoder: Decoder) -> Any:
    return None if node is None else _keys(node, decoder)


def _extension_array(node: dict[str, Any], decoder: Decoder) -> Any:
    tag = node["$"]
    if tag == "strings":
        return _strings(node, decoder)
    if tag == "category":
        codes = _column(node["codes"], decoder)
        return pd.Categorical.from_codes(codes, _keys(node["categories"], decoder), node["ordered"])
    if tag == "zoned":
        return _zoned(decoder.expect(node["utc"], np.ndarray), node["zone"])
    if tag == "arrow":
        from . import arrow

        return pd.arrays.ArrowExtensionArray(arrow.loads(node["ipc"], decoder.budget))
    if tag == "period":
        dtype = pd.api.types.pandas_dtype(_matching(_PERIOD_TYPE, node["dtype"], "type"))
        return pd.arrays.PeriodArray(_column(node["ordinals"], decoder), dtype=dtype)
    if tag == "interval":
        left, right = (_column(side, decoder) for side in node["sides"])
        return pd.arrays.IntervalArray.from_arrays(left, right, closed=node["closed"])
    if tag == "thin":
        return pd.arrays.SparseArray(decoder.expect(node["array"], np.ndarray), fill_value=decoder(node["fill"]))
    if tag == "masked":
        values = decoder.expect(node["array"], np.ndarray)
        kinds = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
        return kinds.get(values.dtype.kind, pd.arrays.IntegerArray)(values, decoder.expect(node["missing"], np.ndarray))
    raise DataError(f"The tag {str(tag)[:50]!r} is not a type of the encoding.")


def _zoned(utc: np.ndarray, zone: Any) -> Any:
    zone = zones.checked(zone) if isinstance(zone, str) else dt.timezone(dt.timedelta(seconds=zone))
    moments = pd.array(utc).tz_localize("UTC").tz_convert(zone)
    if moments.tz is None:  # dateutil's answer to a name that it lacks
        raise DataError(f"The time zone {zone!r} is not a name in the tz database.")
    return moments


def _strings(node: dict[str, Any], decoder: Decoder) -> Any:
    dtype = _matching(_STRING_TYPE, node["dtype"], "type")
    as_objects = dtype == "str" and not isinstance(TEXT_DTYPE, pd.StringDtype)
    values = node.get("values")
    if values is None:
        utf8, offsets, missing = _checked_string_buffers(node, decoder)
        if not as_objects and pd.api.types.pandas_dtype(dtype).storage == "pyarrow":
            import pyarrow as pa

            buffers = [pa.py_buffer(part) for part in (np.packbits(~missing, bitorder="little"), offsets, utf8)]
            texts = pa.Array.from_buffers(pa.large_string(), len(missing), buffers)
            texts.validate(full=True)
            empty: Any = pd.array([], dtype)  # before pandas 2.2, its Arrow type has offsets of 32 bits
            return empty.dtype.__from_arrow__(pa.chunked_array([texts.cast(empty.__arrow_array__().type)]))
        data = utf8.tobytes()
        edges = offsets.tolist()
        values = [None if gap else data[start:stop].decode() for start, stop, gap in zip(edges, edges[1:], missing)]
    values = np.fromiter(values, object, len(values))
    if not as_objects:
        return pd.array(values, dtype=dtype)
    values[pd.isna(values)] = np.nan
    return values


def _checked_string_buffers(node: dict[str, Any], decoder: Decoder) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    utf8, offsets, missing = (decoder.expect(node[key], np.ndarray) for key in ("utf8", "offsets", "missing"))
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


def _column_labels(node: Any, decoder: Decoder) -> Any:
    # Only text is cached, since 1, 1.0 and True are one key, and only so much that the cache stays small.
    if type(node) is list and set(map(type, node)) == {str} and len(node) + sum(map(len, node)) < 100_000:
        return _column_index(tuple(node)).view()
    return _keys(node, decoder)


def _block(node: Any, decoder: Decoder) -> Any:
    block = decoder(node)
    if type(block) is list:
        limits.check_table(block)
    elif type(block) is not np.ndarray:
        raise DataError("The block of a frame is not an array.")
    return block


def _frame(node: dict[str, Any], decoder: Decoder) -> pd.DataFrame:
    columns = _column_labels(node["columns"], decoder)
    index = _optional_index(node.get("index"), decoder)
    if "block" in node:
        block = _block(node["block"], decoder)
        if index is not None and len(index) != len(block):  # pandas would repeat a single row, or fill in none
            raise DataError(f"A frame has {len(block)} rows and {len(index)} labels for them.")
        return pd.DataFrame(block, index=index, columns=columns, copy=False)
    arrays = [_column(array, decoder) for array in node["arrays"]]
    if len(set(map(len, arrays))) > 1:
        raise DataError("The columns of a frame have different lengths.")
    arrays = [_series(array) if getattr(array, "dtype", None) == np.object_ else array for array in arrays]
    frame = pd.DataFrame(dict(enumerate(arrays)))
    frame.columns = columns
    if index is not None:
        frame.index = index
    return frame
