"""One corpus of good and bad requests, sent to `mlflow models serve` and to the gateway."""

import io
import json

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from sklearn.linear_model import LogisticRegression
from support.agents import save_agent
from support.gateways import Gateway, scoring_server
from support.models import THIS_PYTHON, X, save_onnx, save_pyfunc, save_sklearn, scale_graph

JSON = "application/json"
CSV = "text/csv"
PARQUET = "application/vnd.apache.parquet"
NUMBERS = pd.DataFrame({"a": [0.1, 2.0, -3.0, 4.5], "b": [1.0, 0.0, 0.3, -1.0]})
ROW = {"id": 1, "x": 0.3, "s": "007", "ok": True, "at": "2024-01-02T03:04:05"}

# It answers with what it was given, so that any difference in reading shows.
ECHO = """
if isinstance(model_input, pd.DataFrame):
    word = model_input["s"].iloc[0] if "s" in model_input and len(model_input) else None
    if word == "raise":
        raise ValueError("refused")
    if word in ("RESOURCE_DOES_NOT_EXIST", "INTERNAL_ERROR"):
        raise mlflow.MlflowException("refused", getattr(mlflow.protos.databricks_pb2, word))
    types, index = model_input.dtypes.to_dict(), list(model_input.index)
    return model_input.assign(types=str(types), index=str(index), params=str(params))
return {"got": repr(model_input), "array": np.array([[1.5, np.nan]], np.float32), "bytes": b"\\xff"}
"""


def parquet(frame):
    file = io.BytesIO()
    frame.to_parquet(file)
    return PARQUET, file.getvalue()


def records(*rows, **more):
    return {"dataframe_records": list(rows), **more}


def split(columns, data, **more):
    return {"dataframe_split": {"columns": columns, "data": data, **more}}


FOR_ANY_MODEL = [
    (JSON, b""),
    (JSON, b"{"),
    (JSON, b"[1, 2]"),
    (JSON, b'"text"'),
    (JSON, b"{}"),
    ("text/plain", b"1"),
    ("application/json; charset=latin-1", b"{}"),
    ("application/json; format=pandas-split", b"{}"),
    {"columns": ["a"], "data": [[1]]},
    {"dataframe_records": {"a": 1}},
    {"dataframe_split": [1]},
    {"dataframe_split": {"columns": ["a"]}},
    (CSV, b""),
    (PARQUET, b"not parquet"),
]
CORPUS = {
    "table": [
        records(ROW),
        records(ROW, {**ROW, "s": None, "x": None}),
        records({**ROW, "x": 1, "note": "optional", "blob": "/w=="}),
        records({**ROW, "unknown": 1}),
        records({**ROW, "s": 7}),
        records({**ROW, "id": 2**53 + 1}),
        records(ROW, params={"scale": 2.5}),
        records(ROW, params={"scale": "much"}),
        records(ROW, params={"unknown": 1}),
        records(ROW, params=[1]),
        records({**ROW, "x": "many"}),
        records({**ROW, "id": None}),
        records({**ROW, "at": "soon"}),
        records({"id": 1}),
        records(),
        records({**ROW, "s": "raise"}),
        records({**ROW, "s": "RESOURCE_DOES_NOT_EXIST"}),
        records({**ROW, "s": "INTERNAL_ERROR"}),
        {**records(ROW), "inputs": ROW},
        split(list(ROW), [list(ROW.values())]),
        split(list(ROW)[::-1], [list(ROW.values())[::-1]], index=["first"]),
        split(list(ROW), [[1]]),
        {"instances": [ROW, ROW]},
        {"inputs": ROW},
        {"inputs": {key: [value, value] for key, value in ROW.items()}},
        ("application/json; charset=UTF-8", json.dumps(records({**ROW, "s": "é"}), ensure_ascii=False).encode()),
        (CSV, b"id,x,s,ok\n1,0.3,007,true\n2,,,False\n"),
        (CSV, b"id,x,s,ok\nmany,0.3,007,true\n"),
        (CSV, b"id;x\n1;2\n"),
        parquet(pd.DataFrame([ROW]).astype({"at": "datetime64[ns]"})),
        parquet(pd.DataFrame([{**ROW, "x": 1}]).drop(columns="at")),
    ],
    "sklearn": [
        split(["a", "b"], NUMBERS.to_numpy().tolist()),
        split(["a", "b"], [[1, 2]], index=[0]),
        split(["b", "a"], [[1, 2]]),
        split(["a", "b"], [[1, None]]),
        split(["a", "b"], [[True, "2"]]),
        split(["a"], [[1]]),
        {"dataframe_split": {"data": [[1, 2]]}},
        records({"b": 1, "a": -2.5}),
        {"inputs": [[1.0, 2.0]]},
        {"inputs": {"a": [1, 2], "b": [3, 4]}},
        {"instances": [{"a": 1, "b": 2}]},
        (CSV, NUMBERS.to_csv(index=False).encode()),
        (CSV, NUMBERS.to_csv().encode()),
        parquet(NUMBERS),
    ],
    "tensor": [
        {"inputs": [[1, 2], [3, 4]]},
        {"instances": [[1, 2]]},
        {"inputs": [1, 2]},
        {"inputs": [[1, 2, 3]]},
        {"inputs": [[1], [2, 3]]},
        {"inputs": [["a", "b"]]},
        {"inputs": {"x": [[1, 2]]}},
        split(["a", "b"], [[1, 2]]),
    ],
    "unsigned": [
        {"inputs": [[1, 2.5]]},
        {"inputs": ["a", "b"]},
        {"inputs": "text"},
        {"inputs": {"a": [1], "b": "x"}},
        {"instances": [{"a": 1}, {"a": 2}]},
        {"prompt": "bare", "n": 2},
        records(ROW, params={"ignored": 1}),
        (CSV, b"a,b\n007,x\n"),
    ],
    "hinted": [{"inputs": ["a", "b"]}, {"inputs": []}, {"inputs": [1]}, {"inputs": "a"}, {"instances": ["a"]}],
    "chat": [
        {"messages": [{"role": "user", "content": "hi there"}]},
        {"messages": [{"role": "user", "content": "hi"}], "stream": True, "custom_inputs": {"a": 1}},
        {"inputs": {"messages": [{"role": "user", "content": "hi"}]}},
        {"messages": [{"role": "user", "content": "fail"}]},
        {"messages": [{"content": "hi"}]},
        {"messages": "hi"},
        {"prompt": "hi"},
    ],
    "onnx": [
        {"inputs": {"INPUT0": X.tolist()}},
        {"inputs": X.tolist()},
        {"instances": [{"INPUT0": X[0].tolist()}]},
        {"inputs": {"INPUT0": [[1, 2]]}},
        {"inputs": {"other": X.tolist()}},
    ],
}


def save(kind, folder):
    if kind == "table":
        types = {"id": "long", "x": "double", "s": "string", "ok": "boolean"}
        optional = {"at": "datetime", "note": "string", "blob": "binary"}
        columns = [ColSpec(each, name, required=name in types) for name, each in {**types, **optional}.items()]
        signature = ModelSignature(Schema(columns), params=ParamSchema([ParamSpec("scale", "double", 1.0)]))
        return save_pyfunc(folder, ECHO, signature=signature)
    if kind == "sklearn":
        return save_sklearn(folder, LogisticRegression().fit(NUMBERS, [0, 1, 0, 1]), input_example=NUMBERS)
    if kind == "tensor":
        return save_pyfunc(folder, ECHO, signature=ModelSignature(Schema([TensorSpec(np.dtype("float32"), (-1, 2))])))
    if kind == "hinted":
        head = "def predict(self, model_input: list[str], params=None) -> list[str]:"
        return save_pyfunc(folder, "return [each.upper() for each in model_input]", head=head)
    if kind == "onnx":
        return save_onnx(folder, scale_graph(2), signature=infer_signature({"INPUT0": X}))
    return save_agent(folder, "chat_agent") if kind == "chat" else save_pyfunc(folder, ECHO)


@pytest.fixture(scope="module")
def gateway(triton):
    with Gateway(triton.address, "--model", "corpus-table") as gateway:
        yield gateway


def outcome(url, case):
    content_type, body = case if isinstance(case, tuple) else (JSON, json.dumps(case))
    reply = requests.post(url, data=body, headers={"Content-Type": content_type}, timeout=60)
    if reply.status_code == 200:
        return 200, reply.headers["Content-Type"], reply.text
    return reply.status_code, reply.json()["error_code"] if reply.status_code != 415 else None


@pytest.mark.parametrize(
    "kind", [each if each == "table" else pytest.param(each, marks=pytest.mark.slow) for each in CORPUS]
)
def test_the_gateway_answers_as_mlflows_server_does(client, gateway, tmp_path, kind):
    model = save(kind, tmp_path)
    client.create_deployment(f"corpus-{kind}", model, config=None if kind == "onnx" else THIS_PYTHON)
    path = "/invocations" if kind == "table" else f"/serving-endpoints/corpus-{kind}/invocations"
    with scoring_server(model) as port:
        cases = CORPUS[kind] + FOR_ANY_MODEL
        theirs = {str(case): outcome(f"http://127.0.0.1:{port}/invocations", case) for case in cases}
        others = {each: requests.get(f"http://127.0.0.1:{port}{each}", timeout=60) for each in ("/ping", "/version")}
    assert {status for status, *_ in theirs.values()} >= {200, 400, 415}
    ours = {str(case): outcome(gateway.url + path, case) for case in cases}
    assert {case: (ours[case], theirs[case]) for case in ours if ours[case] != theirs[case]} == {}
    if kind == "table":
        assert {each: gateway.get(each).text for each in others} == {each: reply.text for each, reply in others.items()}
        assert others["/version"].text == mlflow.__version__
