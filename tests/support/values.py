"""One value of every kind that a pyfunc model takes or gives."""

import dataclasses
import datetime as dt
import decimal
import uuid
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic


class Answer(pydantic.BaseModel):
    label: str
    scores: list[float]


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    tags: tuple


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
