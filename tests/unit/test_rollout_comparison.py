"""How far two answers are apart, as a router sees them: encoded, and without pandas."""

import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.values import EVERY_COLUMN, NESTED, VALUES, Answer

from mlflow_triton.layouts.pyfunc import runtime_files
from mlflow_triton.runtime import RESPONSE
from mlflow_triton.runtime.codec import replies
from mlflow_triton.runtime.router import comparison

INF = math.inf


def gaps(live, candidate, binary=True):
    encoded = [
        {RESPONSE: np.array([[replies.dumps(value, release, binary)]], object)}
        for value, release in ((live, "r1"), (candidate, "r2"))
    ]
    return comparison.of_replies(*encoded, ()).tolist()


def frame(**columns):
    return pd.DataFrame(columns)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    ("live", "candidate", "expected"),
    [
        (np.array([0.5, 100.0, np.nan, 1.0]), np.array([0.75, 110.0, np.nan, np.nan]), [0.25, 0.1, 0, INF]),
        (np.array([[1.0, 2.0], [INF, 0]]), np.array([[1.5, 2.5], [INF, 0]]), [0.5, 0]),
        (np.array([10**9, 1]), np.array([10**9 + 1, 1]), [INF, 0]),
        (np.array([1.0, 2.0]), np.array([1, 3]), [0, 0.5]),
        (np.array(["cat", "dog"]), ["cat", "cow"], [0, INF]),
        (np.zeros(2), np.zeros(3), [INF, INF]),
        (np.zeros((2, 1)), np.zeros((2, 2)), [INF, INF]),
        (np.zeros(0), np.zeros(0), []),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), np.ma.array([1.0, 9.0], mask=[0, 1]), [0, 0]),
        (frame(p=[0.5, 0.5], q=[0.0, 0.0]), frame(p=[0.5, 0.25], q=[0.0, 0.5]), [0, 0.5]),
        (frame(p=[0.5, 0.5], label=["a", "b"]), frame(label=["a", "c"], p=[0.75, 0.5]), [0.25, INF]),
        (frame(p=[1.0]), frame(q=[1.0]), [INF]),
        (frame(text=["a"] * 300), frame(text=["a"] * 299 + [None]), [0] * 299 + [INF]),
        (pd.Series(pd.Categorical(["a", "b"])), pd.Series(pd.Categorical(["a", "c"], ["c", "a"])), [0, INF]),
        (pd.Series([1.0, None], dtype="Float64"), pd.Series([1.5, None], dtype="Float64"), [0.5, 0]),
        ([{"p": 0.5, "label": "a"}] * 2, [{"p": 0.25, "label": "a"}, {"p": 0.5}], [0.25, INF]),
        ([Answer(label="a", scores=[0.5])], [Answer(label="a", scores=[0.25])], [0.25]),
        ({"text": "hi", "scores": [0.5, 1.0]}, {"text": "hi", "scores": [0.5, 0.5]}, [0.5]),
        ("yes", "no", [INF]),
        ([True], [0.5], [INF]),
    ],
)
def test_each_row_has_its_largest_gap(live, candidate, expected, binary):
    assert gaps(live, candidate, binary) == pytest.approx(expected)


@pytest.mark.parametrize("column", [each for each in EVERY_COLUMN if each != "arrow"], ids=str)
def test_each_type_of_column_is_compared_by_row(column):
    live = EVERY_COLUMN[[column]]
    assert [gap > 0 for gap in gaps(live, live.iloc[[2, 1, 2]])] == [True, False, False]


@pytest.mark.parametrize("key", VALUES)
def test_each_kind_of_value_agrees_with_itself(key):
    assert not any(gaps(VALUES[key], VALUES[key]))


@given(NESTED, NESTED)
def test_any_two_values_have_gaps_and_a_value_has_none_to_itself(live, candidate):
    assert all(gap >= 0 for gap in gaps(live, candidate))
    assert not any(gaps(live, live))


@given(arrays(float, (3, 2)), arrays(float, (3, 2)), st.booleans())
def test_lists_have_the_gaps_of_arrays(live, candidate, binary):
    assert gaps(live.tolist(), candidate.tolist(), binary) == pytest.approx(gaps(live, candidate, binary))


def test_only_the_cells_of_a_json_column_are_decoded():
    live, candidate = ({"out": np.array([[text]], object)} for text in (b'{"p": 0.5}', b'{"p": 0.25}'))
    assert comparison.of_replies(live, candidate, {"out"}).tolist() == [0.25]
    assert comparison.of_replies(live, candidate, ()).tolist() == [INF]


def test_a_frame_is_read_without_pandas(tmp_path):
    (tmp_path / "runtime.zip").write_bytes(*runtime_files().values())
    (tmp_path / "reply").write_bytes(replies.dumps(EVERY_COLUMN, "r1"))
    program = """
import sys
sys.path.insert(0, "runtime.zip")
sys.modules["pandas"] = sys.modules["pyarrow"] = None
from mlflow_triton_runtime.router import values
print(len(values.read(open("reply", "rb").read())["predictions"]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"{EVERY_COLUMN.shape[1]}\n", done.stderr
