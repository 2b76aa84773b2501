"""Any model gives the answers that it gives locally."""

import datetime as dt
import json
import urllib.request

import mlflow
import numpy as np
import pandas as pd
import pydantic
import pytest
import tritonclient.http as plain
from mlflow.models import ModelSignature, infer_signature
from mlflow.types.schema import AnyType, Array, ColSpec, Map, Object, Property, Schema
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.models import THIS_PYTHON, assert_same, new_path, save_pyfunc, save_sklearn, write_files
from support.values import VALUES, WITH_MORE, everything_in

from mlflow_triton.errors import InvalidInput
from mlflow_triton.runtime import codec

IRIS, SPECIES = load_iris(return_X_y=True, as_frame=True)
MIXED = IRIS.assign(site=["north", "south", None] * 50, count=np.arange(150))
MIXED.iloc[1, 0] = np.nan


class Query(pydantic.BaseModel):
    text: str


def serve(client, name, path, *inputs, params=None):
    """Deploy, and compare each input's answer with the local one."""
    assert client.create_deployment(name, path, config=THIS_PYTHON)["flavor"] == "python_function"
    local = mlflow.pyfunc.load_model(path)
    for data in inputs:
        assert_same(client.predict(name, data, params=params)["predictions"], local.predict(data, params=params))


def call_plainly(triton, name, tensors, outputs=None, **options):
    inputs = []
    for key, array in tensors.items():
        inputs.append(plain.InferInput(key, array.shape, plain.np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with plain.InferenceServerClient(triton.address) as http:
        return http.infer(name, inputs, outputs=outputs and [*map(plain.InferRequestedOutput, outputs)], **options)


@pytest.mark.core
def test_a_pipeline_with_text_and_gaps_for_our_client_and_a_plain_one(client, triton, name, tmp_path):
    columns = make_column_transformer((OneHotEncoder(), ["site"]), remainder=SimpleImputer())
    pipeline = make_pipeline(columns, LogisticRegression(max_iter=50)).fit(MIXED, np.array(["a", "bb", "c"])[SPECIES])
    path = save_sklearn(tmp_path, pipeline, input_example=MIXED[:6])
    serve(client, name, path, MIXED, MIXED[7:8], MIXED[MIXED.columns[::-1]].assign(extra=1))

    rows = MIXED.dropna()
    tensors = {label: rows[[label]].to_numpy(object if label == "site" else None) for label in rows}
    answer = call_plainly(triton, name, tensors).as_numpy("output_0")
    assert [cell.decode() for cell in answer.ravel()] == pipeline.predict(rows).tolist()
    with pytest.raises(plain.InferenceServerException, match=r"\[400\].*lacks the inputs \['count'\]"):
        call_plainly(triton, name, {key: value for key, value in tensors.items() if key != "count"})
    with pytest.raises(InvalidInput, match=r"does not fit.*missing inputs \['count'\]") as caught:
        client.predict(name, MIXED.drop(columns="count"))
    assert caught.value.error_code == "INVALID_PARAMETER_VALUE"


@pytest.mark.core
def test_a_wrong_output_signature_does_not_change_the_answer(client, triton, name, tmp_path):
    model = LogisticRegression(max_iter=50).fit(IRIS, SPECIES)
    signature = infer_signature(IRIS, model.predict(IRIS))
    path = save_sklearn(tmp_path, model, signature=signature, pyfunc_predict_fn="predict_proba")
    serve(
        client, name, path, IRIS, IRIS[:1], pd.DataFrame(np.ascontiguousarray(IRIS), columns=IRIS.columns, copy=False)
    )

    tensors = {label: IRIS[[label]].to_numpy() for label in IRIS}
    encoded = json.loads(call_plainly(triton, name, tensors).as_numpy("mlflow_response").item())["predictions"]
    assert (encoded["shape"], encoded["values"]) == ([150, 3], model.predict_proba(IRIS).ravel().tolist())
    with pytest.raises(plain.InferenceServerException, match="Ask for 'mlflow_response'"):
        call_plainly(triton, name, tensors, ["output_0"])


@pytest.mark.core
def test_every_kind_of_value_goes_in_and_comes_back_without_a_signature(client, triton, name, tmp_path):
    client.create_deployment(name, save_pyfunc(tmp_path, "return model_input"), config=THIS_PYTHON)
    for value in VALUES.values():
        assert_same(client.predict(name, value)["predictions"], value)
    for kind in ("masked", "namedtuple", "Counter", "np.matrix", "dict subclass", "frame subclass", "attrs"):
        assert everything_in(client.predict(name, WITH_MORE[kind])["predictions"]) == everything_in(WITH_MORE[kind])

    frame = {"$": "frame", "columns": ["a", "b"], "arrays": [[1, 2], ["x", None]]}
    tensor = {"name": "mlflow_request", "datatype": "BYTES", "shape": [1, 1], "data": [json.dumps({"data": frame})]}
    url = f"http://{triton.address}/v2/models/{name}/infer"
    with urllib.request.urlopen(url, json.dumps({"inputs": [tensor]}).encode()) as reply:
        answer = json.loads(json.load(reply)["outputs"][0]["data"][0])["predictions"]
    assert [array["values"] for array in answer["arrays"]] == frame["arrays"]


@pytest.mark.core
def test_every_kind_of_column_and_param(client, triton, name, tmp_path):
    columns = {
        'a "b" é': ("double", [0.5, np.nan]),
        7: ("long", [2**53 + 1, 0]),
        "when": ("datetime", pd.to_datetime(["2024-01-01 01:02:03", "2025-01-01 00:00:00"])),
        "blob": ("binary", [b"\xff\0", b""]),
        "flag": ("boolean", [True, False]),
        "list": (Array(Array(mlflow.types.DataType.long)), [[[1], [2]], [[3]]]),
        "object": (Object([Property("k", mlflow.types.DataType.string)]), [{"k": "x"}, {"k": "y"}]),
        "map": (Map(mlflow.types.DataType.double), [{"p": 1.5}, {"q": 2.5}]),
        "any": (AnyType(), [1, "two"]),
    }
    inputs = Schema([*(ColSpec(kind, label) for label, (kind, _) in columns.items()), ColSpec("string", "note", False)])
    defaults = {"cut": 0.5, "tags": ["a"], "since": dt.datetime(2020, 1, 1), "extra": {"deep": {"n": 1}}}
    signature = ModelSignature(inputs, params=infer_signature(params=defaults).params)
    path = save_pyfunc(tmp_path, "return {'frame': model_input, 'params': params}", signature=signature)
    frame = pd.DataFrame({label: values for label, (_, values) in columns.items()})
    params = {"tags": ["b", "c"], "since": dt.datetime(2024, 5, 6, 7), "extra": {"deep": {"n": 2}}}
    serve(client, name, path, frame, frame.assign(note=["x", None]), params=params)

    def text(values):
        return np.array(values, object).reshape(-1, 1)

    tensors = {str(label): frame[[label]].to_numpy() for label in ('a "b" é', 7, "flag", "blob")}
    tensors |= {label: text([*map(json.dumps, frame[label])]) for label in ("list", "object", "map", "any")}
    tensors["when"] = text([moment.isoformat() for moment in frame["when"]])
    reply = call_plainly(triton, name, tensors, parameters={"cut": 0.25}).as_numpy("mlflow_response")
    assert_same(
        codec.loads(reply.item())["predictions"], client.predict(name, frame, params={"cut": 0.25})["predictions"]
    )
    with pytest.raises(InvalidInput, match="cut"):
        client.predict(name, frame, params={"cut": "high"})


def test_named_tensors_in_and_out(client, triton, name, tmp_path):
    data = {"image": np.ones((2, 3, 2), np.float32), "words": np.array(["a", "bc"])}
    result = {"total": np.ones(2, np.float32), "shout": np.array(["A", "BC"])}
    body = "return {'total': model_input['image'].sum(axis=(1, 2)), 'shout': np.char.upper(model_input['words'])}"
    serve(client, name, save_pyfunc(tmp_path, body, signature=infer_signature(data, result)), data)
    reply = call_plainly(triton, name, {"image": data["image"], "words": np.array([["a"], ["bc"]], object)})
    assert (reply.as_numpy("total").tolist(), reply.as_numpy("shout").tolist()) == ([[6], [6]], [[b"A"], [b"BC"]])


def test_a_mask_outlasts_the_cast_to_the_signature_and_a_typed_output(client, triton, name, tmp_path):
    signature = infer_signature(np.ones(2, np.float32), np.ones(2, np.float32))
    path = save_pyfunc(tmp_path, "return np.ma.masked_equal(model_input, 3)", signature=signature)
    client.create_deployment(name, path, config=THIS_PYTHON)
    assert client.predict(name, WITH_MORE["masked"])["predictions"].tolist() == [1, None, None]
    reply = call_plainly(triton, name, {"input_0": np.array([[1], [3]], np.float32)})
    assert codec.loads(reply.as_numpy("mlflow_response").item())["predictions"].tolist() == [1, None]


def test_a_model_that_reads_its_index_deploys_with_a_warning(client, triton, name, tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0]}, pd.date_range("2024-01-01", periods=2))
    serve(client, name, save_pyfunc(tmp_path, "return model_input.index.day.to_numpy()", input_example=frame), frame)
    assert b"the input example is not checked: MLflow stored it without its index" in triton.log.read_bytes()


def test_unnamed_columns_and_one_answer_for_all_rows(client, name, tmp_path):
    signature = ModelSignature(Schema([ColSpec("double"), ColSpec("string")]))
    path = save_pyfunc(tmp_path, "return f'{model_input.iloc[:, 0].sum()} {list(model_input)}'", signature=signature)
    serve(client, name, path, pd.DataFrame({"p": [1.0, 2.0], "q": ["a", "b"]}), [[1.5, "a"]])


@pytest.mark.core
def test_a_type_hinted_model_takes_and_gives_pydantic_objects(client, triton, name, tmp_path):
    path = save_pyfunc(
        tmp_path,
        "return [Reply(size=len(each.text), cost=7) for each in model_input]",
        head="def predict(self, model_input: list[Query]) -> list[Reply]:",
        preamble="from pydantic import BaseModel, Field\nclass Query(BaseModel): text: str\n"
        "class Reply(BaseModel):\n size: int\n cost: int = Field(0, exclude=True)",
    )
    serve(client, name, path, [{"text": "four"}, {"text": ""}])
    assert client.predict(name, [Query(text="four")]).to_json() == '{"predictions":[{"size":4}]}'
    reply = call_plainly(triton, name, {"input_0": np.array([['{"text": "abc"}']], object)})
    assert json.loads(reply.as_numpy("output_0").item()) == {"size": 3}
    with pytest.raises(InvalidInput, match="text"):
        client.predict(name, [{"wrong": 1}])


def test_code_and_artifacts_travel_with_the_model(client, triton, name, tmp_path):
    write_files(tmp_path, {"pricing/__init__.py": "RATE = 3", "base.txt": "10"})
    path = save_pyfunc(
        tmp_path,
        "import pricing\nreturn model_input['n'] * pricing.RATE + self.base",
        load="self.base = int(open(context.artifacts['base']).read()) if context.artifacts else 0",
        code_paths=[str(tmp_path / "pricing")],
        artifacts={"base": str(tmp_path / "base.txt")},
    )
    serve(client, name, path, pd.DataFrame({"n": [1, 2]}, index=["x", "y"]))
    assert not list((triton.repository / name).glob("1/*/**/__pycache__"))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_with_a_category_column(client, name, tmp_path, library):
    module, path = __import__(library), str(new_path(tmp_path))
    frame = MIXED.astype({"site": "category"})
    if library == "xgboost":
        model, options = module.XGBClassifier(n_estimators=5, enable_categorical=True), {}
    else:
        model, options = module.LGBMClassifier(n_estimators=5, verbose=-1), {"serialization_format": "cloudpickle"}
    save = getattr(mlflow, library).save_model
    save(model.fit(frame, SPECIES), path, input_example=frame[:3], pip_requirements=[], **options)
    serve(client, name, path, frame)


def test_pytorch(client, name, tmp_path):
    import torch

    data, path = IRIS.to_numpy(np.float32), str(new_path(tmp_path))
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    mlflow.pytorch.save_model(network, path, input_example=data[:2], pip_requirements=[])
    serve(client, name, path, data, data[:1])
    assert_same(client.predict(name, data.tolist())["predictions"], client.predict(name, data)["predictions"])
