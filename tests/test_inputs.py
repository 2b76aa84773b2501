"""predict takes what users have."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tritonclient.grpc
import tritonclient.http
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.models import assert_same

from mlflow_triton.errors import InvalidInput
from mlflow_triton.schema import DTYPES

pytestmark = pytest.mark.core
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
BLOBS = st.lists(st.binary(max_size=300) | st.text(max_size=5), min_size=1, max_size=40)


@pytest.fixture(scope="module")
def http(zoo):
    return zoo.client()


def as_bytes(values):
    return np.array([each.encode() if isinstance(each, str) else each for each in values], object)


@pytest.mark.parametrize("kind", [kind for kind in DTYPES if kind != "BYTES"])
@settings(max_examples=15)
@given(data=st.data())
def test_every_number_type_round_trips(caller, kind, data):
    dtype = DTYPES[kind]
    array = data.draw(arrays.arrays(np.uint16 if kind == "BF16" else dtype, st.integers(1, 9))).view(dtype)
    result = caller.predict("types", {f"in_{kind}": array})["outputs"]
    assert list(result.index) == [f"out_{kind}"]
    assert_same(result[f"out_{kind}"], array)


@given(BLOBS)
def test_strings_and_bytes_round_trip(caller, values):
    assert_same(caller.predict("types", {"in_BYTES": values})["outputs"]["out_BYTES"], as_bytes(values))


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return ROWS


@pytest.mark.parametrize(
    "data",
    [
        ROWS.tolist(),
        ROWS.astype(">f8"),
        np.asfortranarray(ROWS),
        np.repeat(ROWS, 2, axis=1)[:, ::2],
        {"in": ROWS.astype(int)},
        pd.DataFrame(ROWS),
        pd.DataFrame({"a": pd.array([0, 3], "Int8"), "b": [1.0, 4.0], "c": pd.array([2, 5], "int64[pyarrow]")}),
        pd.DataFrame({"in": list(ROWS), "id": ["a", "b"]}),
        pd.DataFrame({"inputs": {"in": ROWS}}),
        pa.table({"in": ROWS.tolist()}),
        pa.table(list(ROWS.T), names=list("abc")),
        ArrayLike(),
        [tritonclient.http.InferInput("in", [2, 3], "FP32").set_data_from_numpy(ROWS)],
        [tritonclient.http.InferInput("in", [2, 3], "FP32").set_data_from_numpy(ROWS, binary_data=False)],
        [tritonclient.grpc.InferInput("in", [2, 3], "FP32").set_data_from_numpy(ROWS)],
    ],
    ids=lambda data: type(data).__name__,
)
def test_each_form_of_one_input(http, data):
    assert_same(http.predict("rows", data)["outputs"]["out"], ROWS)


def test_columns_and_optional_inputs(http):
    frame = pd.DataFrame({"in_x": pd.array([0.5, None], "Float64"), "in_n": pd.array([2**53 + 1, 3], "Int64"), "id": 0})
    result = http.predict("table", frame.assign(in_s=pd.Categorical(["a\0", "é"])))["outputs"]
    assert_same(result["out_x"], np.array([[0.5], [np.nan]]))
    assert result["out_n"].tolist() == [[2**53 + 1], [3]]
    assert result["out_s"].tolist() == [[b"a\0"], ["é".encode()]]


def test_scalars(http):
    assert (
        http.predict("table", {"in_n": 3.0, "in_x": pd.Series([1])}).to_json()
        == '{"outputs":{"out_n":[[3]],"out_x":[[1.0]]}}'
    )


@pytest.mark.parametrize(
    ("kind", "values", "shown"),
    [
        ("INT32", [3.0, 3.5], "3.5"),
        ("INT64", [1, np.nan], "nan"),
        ("INT64", np.array([1, 2.0**63]), "9.22"),
        ("INT64", pd.array([1, None], "Int64"), "None"),
        ("INT8", [1, 300], "300"),
        ("UINT64", [2**64 - 1, -1], "-1"),
        ("FP16", [np.inf, 1e6], "1000000.0"),
        ("BF16", [1, 1e39], "1e"),
        ("FP32", [1, "2"], "'2'"),
        ("BOOL", [1, 2], "2"),
        ("BYTES", ["a", None], "None"),
        ("BYTES", ["a"] * 1 + [5] + ["b"] * 500, "5"),
        ("BYTES", pd.Series(["a", None] * 300), "(None|nan)"),
    ],
)
def test_a_cast_that_loses_meaning_names_the_input_and_row(http, kind, values, shown):
    with pytest.raises(InvalidInput, match=f"Input 'in_{kind}' takes {kind}, but row 1 holds {shown}"):
        http.predict("types", {f"in_{kind}": values})


@pytest.mark.parametrize(
    ("model", "data", "said"),
    [
        ("rows", {"inn": ROWS}, r"expects in FP32 \[-1, 3\], but got the inputs \['inn'\]"),
        ("rows", ROWS.T, r"takes the shape \[-1, 3\], but got \[3, 2\]"),
        ("rows", [[1, 2, 3], [1]], "rows of different lengths"),
        ("matrix", [1, 2], r"could mean \[1, 2\] or \[2, 1\]"),
        ("table", [1], "Name each input"),
        ("table", {"in_n": [1], "in_x": [1, 2]}, "different numbers of rows"),
        ("table", {"in_n": range(2500), "in_x": range(2500), "in_s": ["a"] * 2499 + [None]}, "row 2499 holds None"),
    ],
)
def test_wrong_names_and_shapes_show_what_is_expected(http, model, data, said):
    with pytest.raises(InvalidInput, match=said):
        http.predict(model, data)


def test_a_missing_batch_dimension_is_added(http):
    assert_same(http.predict("rows", ROWS[0])["outputs"]["out"], ROWS[:1])


@pytest.mark.parametrize("rows", [0, 8, 9, 101])
@pytest.mark.parametrize("model", ["rows", "chain"])
def test_any_number_of_rows(caller, model, rows):
    data = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
    assert_same(caller.predict(model, data)["outputs"]["out"], data)
