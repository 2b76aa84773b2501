"""One value of every kind that a pyfunc model takes or gives."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import uuid
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import scipy.sparse
from hypothesis import strategies as st


class Answer(pydantic.BaseModel):
    label: str
    scores: list[float]


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    tags: tuple


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.dates() | st.datetimes()
NESTED = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)
MOMENTS = pd.to_datetime(["2024-03-31 00:30:00.123456789", None, "1969-01-01 00:00:00.000000000"])
EVERY_COLUMN = pd.DataFrame(
    {
        "float": [0.1 + 0.2, np.nan, -np.inf],
        "big": np.array([2**53 + 1, -1, 0]),
        "small": np.array([1, 2, 3], np.uint8),
        "text": ["007", None, "nul\0 é😀"],
        "object": pd.Series(["a", None, 3], dtype=object),
        "object text": pd.Series(["a", "b", "c"], dtype=object),
        "string": pd.array(["a", None, ""], "string"),
        "bytes": [b"\xff\0", b"", None],
        "nullable": pd.array([2**53 + 1, None, 3], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
        "category": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
        "moment": MOMENTS,
        "zoned": MOMENTS.tz_localize("Europe/Berlin"),
        "offset": MOMENTS.tz_localize(dt.timezone(dt.timedelta(hours=5, minutes=30))),
        "utc": MOMENTS.tz_localize("UTC"),
        "span": pd.to_timedelta([1, None, 3], "s"),
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "bin": pd.cut([1, 5, 9], 2),
        "sparse": pd.arrays.SparseArray([0, 0, 1]),
        "arrow": pd.array([[1], None, [2, 3]], pd.ArrowDtype(pa.list_(pa.int8()))),
        "nested": [{"a": [1, {"b": None}]}, [1.5], np.arange(2)],
        7: [dt.date(2024, 2, 29), decimal.Decimal("1.10"), None],
    }
)
VALUES = {
    "vector": np.array([1e-12, np.nan, 3], np.float32),
    "matrix": np.arange(6).reshape(2, 3),
    "column-major": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "big-endian": np.arange(3, dtype=">i4"),
    "empty": np.empty((0, 3)),
    "unicode": np.array(["setosa", "é"]),
    "fixed bytes": np.array([b"ab", b"c"]),
    "objects": np.array(["a", None, b"b"], object),
    "dates": np.array(["2024-01-01", "NaT"], "datetime64[D]"),
    "records": np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]),
    "scalar": np.float32(0.1),
    "series": pd.Series([1.5, 2], ["a", "b"], name="score"),
    "every column": EVERY_COLUMN,
    "numbers": pd.DataFrame(np.eye(2), index=[10, 5]),
    "long text": pd.Series(["skip", "é\0", None, ""] * 200, dtype="string[pyarrow]")[1:],
    "long default text": pd.DataFrame({"t": ["é", "", "b"] * 200})[2:],
    "no rows": EVERY_COLUMN.iloc[:0],
    "no columns": pd.DataFrame(index=range(2)),
    "repeated names": pd.DataFrame([[1, "a"]], columns=["x", "x"]),
    "two levels": pd.DataFrame({("a", 1): [1.0]}, pd.MultiIndex.from_tuples([("k", 2)], names=["p", None])),
    "time index": pd.Series([1, 2], pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo", name="t")),
    "dict": {"a": np.arange(2), 3: None, "$": (1, {2})},
    "strings": ["a", "", "\ud800"],
    "dicts": [{"label": "x", "score": 0.3}],
    "nones": [None, None],
    "pydantic": [Answer(label="x", scores=[0.1])],
    "str": "just text",
    "big int": 2**80,
    "others": [
        dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")),
        dt.time(1, 2),
        dt.timedelta(days=-1, microseconds=1),
        uuid.UUID(int=1),
        pd.Timestamp("2024-01-01 00:00:00.000000001", tz="UTC"),
        pd.NaT,
        pd.NA,
        1 + 2j,
    ],
}


Pair = collections.namedtuple("Pair", "label score")


class Tagged(str):
    def __str__(self):
        return "not its value"


class Count(int):
    pass


class Ranked(list):
    __slots__ = ("total",)


class Report(dict):
    def __init__(self, needs_an_argument):
        super().__init__(needs_an_argument)


class Metres(np.ndarray):
    pass


class Table(pd.DataFrame):
    _metadata = ["source"]  # noqa: RUF012


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Box:
    side: float

    def __post_init__(self):
        self.area = self.side**2


def holding(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
WITH_MORE = {
    "masked": np.ma.masked_equal([1.0, 3.0, -999.0], -999.0),
    "hard mask": np.ma.array([[1, 2]], np.int8, mask=[[0, 1]], hard_mask=True),
    "masked, hiding nothing": np.ma.array([1, 2], fill_value=7),
    "masked records": np.ma.array(np.array([(1, 2.5)], "i4,f8"), mask=[(0, 1)]),
    "the masked constant": np.ma.masked,
    "np.matrix": np.eye(2).view(np.matrix),
    "recarray": np.rec.fromrecords([(1, 2.5)], names="a,b"),
    "subarrays": np.array([([1, 2, 3], 4)] * 2, [("v", "f4", (3,)), ("n", "i8")]),
    "aligned records": np.ones(2, np.dtype("i1,f8", align=True)),
    "one record": np.ones(1, "i1,f8")[0],
    "one record of a recarray": np.rec.fromrecords([(1, 2.5)], names="a,b")[0],
    "void": np.frombuffer(b"abcdef", "V3"),
    "long double": np.ones(2, np.longdouble) / 3,
    "array subclass": holding(np.ones(2).view(Metres), origin="sea level"),
    "namedtuple": Pair("x", 0.5),
    "OrderedDict": collections.OrderedDict(b=1, a=2),
    "Counter": collections.Counter("aab"),
    "defaultdict": collections.defaultdict(list, a=[1]),
    "dict subclass": holding(Report({"a": 1}), author="me"),
    "str subclass": holding(Tagged("text"), language="en"),
    "int subclass": Count(3),
    "list subclass": holding(Ranked([1, 2]), total=9),
    "bytearray": bytearray(b"ab"),
    "frame subclass": holding(Table({"a": [1]}), source="census"),
    "attrs": holding(pd.DataFrame({"a": [1]}), attrs={"unit": "kg"}),
    "series attrs": holding(pd.Series([1]), attrs={"unit": "kg"}),
    "unique labels": pd.Series([1]).set_flags(allows_duplicate_labels=False),
    "pandas array": pd.array(pd.to_datetime(["2024-01-01"])),
    "time with a zone": dt.time(2, 30, tzinfo=BERLIN, fold=1),
    "naive fold": dt.datetime(2024, 10, 27, 2, 30, fold=1),
    "skipped hour": dt.datetime(2024, 3, 31, 2, 30, tzinfo=BERLIN),
    "flags": Access.READ | Access.WRITE,
    "dataclass with more": Box(2.0),
    "sparse": scipy.sparse.csc_array(np.eye(2)),
}
"""Values that hold more than the plain value that they look like."""


def everything_in(value):
    """All that a value holds, as something that == compares. It shares no code with the encoding."""
    state = {name: getattr(value, name) for name in ("fold", "tzinfo", "default_factory") if hasattr(value, name)}
    if value is np.ma.masked or isinstance(value, enum.Enum):
        return id(value)
    if scipy.sparse.issparse(value):
        content = everything_in(value.toarray())
    elif isinstance(value, (pd.DataFrame, pd.Series)):
        content = value.to_dict(), value.attrs, value.flags.allows_duplicate_labels, getattr(value, "source", None)
    elif isinstance(value, pd.api.extensions.ExtensionArray):
        content = value.dtype, list(value)
    elif isinstance(value, np.ma.MaskedArray):
        content = everything_in(value.data), value.mask.tolist(), repr(value.fill_value), value.hardmask
    else:
        state.update(getattr(value, "__dict__", {}))
        state.update({name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)})
        content = _content(value)
    return type(value), content, {name: everything_in(item) for name, item in state.items()}


def _content(value):
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        if array.dtype.names:
            return value.dtype, array.shape, [_content(array[name]) for name in array.dtype.names]
        return value.dtype, array.shape, [repr(cell) for cell in array.flat]
    if isinstance(value, dict):
        return [(everything_in(key), everything_in(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [everything_in(item) for item in value]
    return value if isinstance(value, (set, frozenset)) else repr(value)
