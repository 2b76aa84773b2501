"""Each kind of request and answer as rows of the request log."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.models import infer_signature
from support.values import NESTED, VALUES

from mlflow_triton.layouts import ports
from mlflow_triton.runtime import codec, wire
from mlflow_triton.runtime.request_log.tables import TableMaker

FRAME = pd.DataFrame(
    {
        "age": np.array([30, 41], np.int32),
        "plan": ["free", "team"],
        "paid": [True, False],
        "since": pd.to_datetime(["2024-01-02", "2025-03-04"]),
        "spend": [1.5, 2.5],
    }
)
SCORES = np.array([0.25, 0.75])


class Answer(pydantic.BaseModel):
    label: str


def maker(inputs=None, outputs=None, params=None):
    stored = infer_signature(inputs, outputs, params).to_dict() if inputs is not None else {}
    signature = {side: json.loads(stored.get(side) or "[]") for side in ("inputs", "outputs", "params")}
    manifest = {side: ports.from_signature(signature[side], side[:-1]) for side in ("inputs", "outputs")}
    return TableMaker("r1", {**manifest, "registry_version": None, "log_sample": 1}, signature)


def encoded(data, result, params=None):
    message = {"encoded": codec.dumps({"data": data, "params": params})}
    return "id", 1e9, 0.5, "ok", message, {"encoded": codec.dumps({"predictions": result}, result=True)}


def failed(data, outcome="error"):
    return "id", 1e9, 0.5, outcome, {"encoded": codec.dumps({"data": data})}, {"error": "No."}


def plain(inputs, outputs, **parameters):
    message, reply = ({name: wire.pack_array(array) for name, array in side.items()} for side in (inputs, outputs))
    return "id", 1e9, 0.5, "ok", {"tensors": message, "parameters": json.dumps(parameters)}, {"tensors": reply}


def logged(made, *requests):
    """The columns that hold anything, after a round through Parquet."""
    file = io.BytesIO()
    pyarrow.parquet.write_table(made.table(list(requests)), file)
    columns = pyarrow.parquet.read_table(file).to_pydict()
    always = ("time", "request_id", "row", "release", "latency_seconds", "outcome")
    return {name: cells for name, cells in columns.items() if name not in always and cells != [None] * len(cells)}


@pytest.mark.parametrize(
    "data",
    [
        FRAME,
        FRAME[FRAME.columns[::-1]].assign(extra=1),
        FRAME.set_axis([7, 9]).astype({"plan": "category", "age": "int64"}),
        FRAME.to_dict("records"),
        FRAME.to_dict("list"),
        FRAME.assign(since=["2024-01-02", "2025-03-04"]),
    ],
)
def test_each_form_of_a_table_gives_the_same_columns(data):
    assert logged(maker(FRAME, SCORES), encoded(data, SCORES)) == {**FRAME.to_dict("list"), "output": [0.25, 0.75]}


def test_the_types_are_the_signatures_even_if_every_request_fails():
    schema = maker(FRAME, SCORES).table([failed("what?", "bad_input")]).schema
    assert schema == maker(FRAME, SCORES).table([encoded(FRAME, SCORES)]).schema
    expected = [pa.int32(), pa.string(), pa.bool_(), pa.timestamp("ns"), pa.float64(), pa.float64()]
    assert [schema.field(name).type for name in [*FRAME, "output"]] == expected


def test_requests_of_several_forms_keep_their_order():
    frame = FRAME[["spend"]]
    requests = [encoded(frame, SCORES), encoded({"spend": 3}, [1.0]), failed(frame * 2), encoded(frame * 3, SCORES)]
    found = logged(maker(frame, SCORES), *requests)
    assert found["spend"] == [1.5, 2.5, 3, 3, 5, 4.5, 7.5]
    assert found["output"] == [0.25, 0.75, 1, None, None, 0.25, 0.75]


def test_one_request_that_does_not_fit_is_kept_as_json_among_those_that_do():
    found = logged(maker(FRAME[["age"]], SCORES), *(failed([{"age": age}]) for age in (1, 2, "old", 4)))
    assert found["age"] == [1, 2, None, 4]
    assert found["inputs_json"] == [None, None, '[{"age": "old"}]', None]


@pytest.mark.parametrize("by_columns", [False, True])
def test_all_columns_in_one_tensor(by_columns):
    matrix = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    sent = matrix.T.reshape(matrix.shape) if by_columns else matrix
    request = plain({"mlflow_rows": sent}, {"output_0": matrix[:, :1]}, mlflow_by_columns=by_columns)
    found = logged(maker(pd.DataFrame(matrix, columns=["a", "b"]), SCORES), request, request)
    assert found == {"a": [1, 3, 5] * 2, "b": [2, 4, 6] * 2, "output": [1, 3, 5] * 2}


def test_a_plain_clients_tensors_and_params():
    inputs = {"plan": np.array([["é".encode()]], object), "since": np.array([[b"2024-01-02"]], object)}
    request = plain(inputs, {"output_0": np.array([[0.5]])}, cut=0.1, timeout=5)
    assert logged(maker(FRAME[["plan", "since"]], SCORES, {"cut": 0.5}), request) == {
        "plan": ["é"],
        "since": [pd.Timestamp("2024-01-02")],
        "output": [0.5],
        "params": ['{"cut": 0.1}'],
    }


def test_tensors_become_lists():
    images = np.arange(8, dtype=np.float16).reshape(2, 2, 2)
    result = {"best": np.array([1, 0]), "scores": np.eye(2)}
    assert logged(maker(images, result), encoded(images, result)) == {
        "input": images.tolist(),
        "output_best": [1, 0],
        "output_scores": [[1, 0], [0, 1]],
    }


def test_a_wrong_output_signature_gives_way_to_the_answer():
    made = maker(FRAME[["age"]], np.array([0, 1]))
    assert logged(made, encoded(FRAME, np.array([[0.2, 0.8], [1, 0]])))["output"] == [[0.2, 0.8], [1, 0]]


def test_without_a_signature_the_first_answered_request_gives_the_columns():
    data = FRAME.astype({"plan": "category"})
    found = logged(maker(), failed("what?"), encoded(data, pd.DataFrame({"label": ["a", "b"]})))
    assert found["plan"] == [None, "free", "team"]
    assert found["output_label"] == [None, "a", "b"]
    assert found["inputs_json"] == ['"what?"', None, None]


def test_an_answer_that_is_not_one_for_each_row_stands_once():
    found = logged(maker(FRAME[["age"]], SCORES), encoded(FRAME, {"mean": 35.5}))
    assert found == {"age": [30, 41], "outputs_json": ['{"mean": 35.5}', None]}


def test_a_chat_is_one_row():
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "user", "content": "Café?"}]}
    found = logged(maker(chat, {"label": "a"}), encoded(chat, Answer(label="greeting")))
    assert found == {"messages": [json.dumps(chat["messages"], ensure_ascii=False)], "output_label": ["greeting"]}


def test_a_name_that_is_taken_gets_a_prefix():
    frame = pd.DataFrame({"Time": [1.0], "day": [2.0], "output": [3.0], "a": [4.0], "A": [5.0]})
    found = logged(maker(frame, SCORES), encoded(frame, SCORES[:1]))
    assert list(found) == ["input_Time", "input_day", "input_output", "a", "input_A", "output"]


def test_a_request_that_cannot_be_read_is_kept():
    request = "id", 1e9, 0.5, "bad_input", {"encoded": b"{oops"}, {"error": "No."}
    assert logged(maker(FRAME, SCORES), request) == {"error": ["No."], "inputs_json": ['"{oops"']}


ANY = NESTED | st.sampled_from(list(VALUES)).map(VALUES.get)


@given(st.lists(st.tuples(ANY, ANY), min_size=1, max_size=3), st.booleans())
def test_any_request_gives_rows_that_can_be_written(pairs, has_signature):
    made = maker(FRAME, SCORES) if has_signature else maker()
    table = made.table([encoded(*pair) for pair in pairs])
    pyarrow.parquet.write_table(table, io.BytesIO())
    assert table["row"].to_pylist().count(0) == len(pairs)
