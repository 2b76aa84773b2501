"""Any model gives the answers that it gives locally."""

import datetime as dt
import json
import urllib.request
import uuid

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

pytestmark = pytest.mark.starts_early

IRIS, SPECIES = load_iris(return_X_y=True, as_frame=True)
MIXED = IRIS.assign(site=["north", "south", None] * 50, count=np.arange(150))
MIXED.iloc[1, 0] = np.nan
CATEGORICAL = MIXED.astype({"site": "category"})


class Query(pydantic.BaseModel):
    text: str


class Served:
    """A deployed model, with its local copy."""

    def __init__(self, client, path):
        self.client = client
        self.name = f"m{uuid.uuid4().hex[:8]}"
        self.created = client.create_deployment(self.name, path, config=THIS_PYTHON)
        self.local = mlflow.pyfunc.load_model(path)

    def predict(self, data, params=None):
        return self.client.predict(self.name, data, params=params)["predictions"]

    def assert_as_local(self, data, params=None):
        assert_same(self.predict(data, params), self.local.predict(data, params=params))


def call_plainly(triton, model, tensors, outputs=(), **options):
    """Call a model with NVIDIA's own client."""
    inputs = []
    for key, array in tensors.items():
        inputs.append(plain.InferInput(key, array.shape, plain.np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    wanted = [plain.InferRequestedOutput(name) for name in outputs]
    with plain.InferenceServerClient(triton.address) as http:
        return http.infer(model.name, inputs, outputs=wanted or None, **options)


def encoded_predictions(reply):
    return codec.loads(reply.as_numpy("mlflow_response").item())["predictions"]


def text_tensor(values):
    return np.array(values, object).reshape(-1, 1)


@pytest.fixture(scope="class")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pyfunc")


@pytest.mark.core
class TestAPipelineWithTextAndGaps:
    ROWS = MIXED.dropna()

    @pytest.fixture(scope="class")
    def model(self, client, folder):
        columns = make_column_transformer((OneHotEncoder(), ["site"]), remainder=SimpleImputer())
        labels = np.array(["a", "bb", "c"])[SPECIES]
        pipeline = make_pipeline(columns, LogisticRegression(max_iter=50)).fit(MIXED, labels)
        return Served(client, save_sklearn(folder, pipeline, input_example=MIXED[:6]))

    @pytest.fixture
    def tensors(self):
        return {label: self.ROWS[[label]].to_numpy(object if label == "site" else None) for label in self.ROWS}

    def test_it_is_deployed_as_a_python_function(self, model):
        assert model.created["flavor"] == "python_function"

    @pytest.mark.parametrize(
        "data",
        [MIXED, MIXED[7:8], MIXED[MIXED.columns[::-1]].assign(extra=1)],
        ids=["all rows", "one row", "other columns"],
    )
    def test_the_answer_is_the_local_one(self, model, data):
        model.assert_as_local(data)

    def test_a_plain_client_gets_it_as_a_tensor(self, triton, model, tensors):
        answer = call_plainly(triton, model, tensors).as_numpy("output_0")
        assert [cell.decode() for cell in answer.ravel()] == model.local.predict(self.ROWS).tolist()

    def test_a_missing_column_is_the_callers_fault(self, model):
        with pytest.raises(InvalidInput, match=r"does not fit.*missing inputs \['count'\]") as caught:
            model.predict(MIXED.drop(columns="count"))
        assert caught.value.error_code == "INVALID_PARAMETER_VALUE"

    def test_a_missing_tensor_is_a_plain_clients_fault(self, triton, model, tensors):
        del tensors["count"]
        with pytest.raises(plain.InferenceServerException, match=r"\[400\].*lacks the inputs \['count'\]"):
            call_plainly(triton, model, tensors)


@pytest.mark.slow
@pytest.mark.core
class TestAWrongOutputSignature:
    @pytest.fixture(scope="class")
    def model(self, client, folder):
        estimator = LogisticRegression(max_iter=50).fit(IRIS, SPECIES)
        signature = infer_signature(IRIS, estimator.predict(IRIS))
        return Served(client, save_sklearn(folder, estimator, signature=signature, pyfunc_predict_fn="predict_proba"))

    @pytest.fixture
    def tensors(self):
        return {label: IRIS[[label]].to_numpy() for label in IRIS}

    @pytest.mark.parametrize(
        "data",
        [IRIS, IRIS[:1], pd.DataFrame(np.ascontiguousarray(IRIS), columns=IRIS.columns, copy=False)],
        ids=["all rows", "one row", "row-major"],
    )
    def test_the_answer_is_the_local_one(self, model, data):
        model.assert_as_local(data)

    def test_a_plain_client_gets_it_as_json(self, triton, model, tensors):
        answer = json.loads(call_plainly(triton, model, tensors).as_numpy("mlflow_response").item())["predictions"]
        assert answer["shape"] == [150, 3]
        assert answer["values"] == model.local.predict(IRIS).ravel().tolist()

    def test_a_plain_client_that_wants_the_tensor_is_told_what_to_ask_for(self, triton, model, tensors):
        with pytest.raises(plain.InferenceServerException, match="Ask for 'mlflow_response'"):
            call_plainly(triton, model, tensors, ["output_0"])


@pytest.mark.core
class TestAnEchoWithoutASignature:
    @pytest.fixture(scope="class")
    def model(self, client, folder):
        return Served(client, save_pyfunc(folder, "return model_input"))

    @pytest.mark.parametrize("kind", VALUES)
    def test_every_kind_of_value_comes_back(self, model, kind):
        assert_same(model.predict(VALUES[kind]), VALUES[kind])

    @pytest.mark.parametrize(
        "kind", ["masked", "namedtuple", "Counter", "np.matrix", "dict subclass", "frame subclass", "attrs"]
    )
    def test_a_subclass_or_extra_state_comes_back(self, model, kind):
        assert everything_in(model.predict(WITH_MORE[kind])) == everything_in(WITH_MORE[kind])

    def test_a_frame_can_be_sent_as_json_by_hand(self, triton, model):
        frame = {"$": "frame", "columns": ["a", "b"], "arrays": [[1, 2], ["x", None]]}
        tensor = {"name": "mlflow_request", "datatype": "BYTES", "shape": [1, 1], "data": [json.dumps({"data": frame})]}
        url = f"http://{triton.address}/v2/models/{model.name}/infer"
        with urllib.request.urlopen(url, json.dumps({"inputs": [tensor]}).encode()) as reply:
            answer = json.loads(json.load(reply)["outputs"][0]["data"][0])["predictions"]
        assert [array["values"] for array in answer["arrays"]] == frame["arrays"]


COLUMNS = {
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


@pytest.mark.core
class TestEveryKindOfColumnAndParam:
    FRAME = pd.DataFrame({label: values for label, (_, values) in COLUMNS.items()})

    @pytest.fixture(scope="class")
    def model(self, client, folder):
        required = [ColSpec(kind, label) for label, (kind, _) in COLUMNS.items()]
        inputs = Schema([*required, ColSpec("string", "note", required=False)])
        defaults = {"cut": 0.5, "tags": ["a"], "since": dt.datetime(2020, 1, 1), "extra": {"deep": {"n": 1}}}
        signature = ModelSignature(inputs, params=infer_signature(params=defaults).params)
        body = "return {'frame': model_input, 'params': params}"
        return Served(client, save_pyfunc(folder, body, signature=signature))

    @pytest.mark.parametrize("optional", [{}, {"note": ["x", None]}], ids=["required", "optional too"])
    def test_the_model_gets_what_it_gets_locally(self, model, optional):
        params = {"tags": ["b", "c"], "since": dt.datetime(2024, 5, 6, 7), "extra": {"deep": {"n": 2}}}
        model.assert_as_local(self.FRAME.assign(**optional), params)

    def test_a_misspelt_param_gets_one_warning(self, model, caplog):
        for _ in range(2):
            model.predict(self.FRAME, {"Cut": 0.1, "tags": ["b"]})
        said = [record.getMessage() for record in caplog.records if record.name.startswith("mlflow_triton")]
        assert said == [
            f"{model.name!r} ignores the params ['Cut']. Its signature has ['cut', 'tags', 'since', 'extra']."
        ]

    def test_a_plain_client_can_send_them_as_tensors(self, triton, model):
        tensors = {str(label): self.FRAME[[label]].to_numpy() for label in ('a "b" é', 7, "flag", "blob")}
        for label in ("list", "object", "map", "any"):
            tensors[label] = text_tensor([json.dumps(cell) for cell in self.FRAME[label]])
        tensors["when"] = text_tensor([moment.isoformat() for moment in self.FRAME["when"]])
        reply = call_plainly(triton, model, tensors, parameters={"cut": 0.25})
        assert_same(encoded_predictions(reply), model.predict(self.FRAME, {"cut": 0.25}))

    def test_a_param_of_the_wrong_type_is_the_callers_fault(self, model):
        with pytest.raises(InvalidInput, match="cut"):
            model.predict(self.FRAME, {"cut": "high"})


@pytest.mark.slow
class TestNamedTensors:
    @pytest.fixture(scope="class")
    def data(self):
        return {"image": np.ones((2, 3, 2), np.float32), "words": np.array(["a", "bc"])}

    @pytest.fixture(scope="class")
    def model(self, client, folder, data):
        result = {"total": np.ones(2, np.float32), "shout": np.array(["A", "BC"])}
        body = "return {'total': model_input['image'].sum(axis=(1, 2)), 'shout': np.char.upper(model_input['words'])}"
        return Served(client, save_pyfunc(folder, body, signature=infer_signature(data, result)))

    def test_the_answer_is_the_local_one(self, model, data):
        model.assert_as_local(data)

    def test_a_plain_client_gets_each_tensor(self, triton, model, data):
        reply = call_plainly(triton, model, {"image": data["image"], "words": text_tensor(["a", "bc"])})
        assert reply.as_numpy("total").tolist() == [[6], [6]]
        assert reply.as_numpy("shout").tolist() == [[b"A"], [b"BC"]]


@pytest.mark.extended
class TestAMask:
    @pytest.fixture(scope="class")
    def model(self, client, folder):
        signature = infer_signature(np.ones(2, np.float32), np.ones(2, np.float32))
        return Served(client, save_pyfunc(folder, "return np.ma.masked_equal(model_input, 3)", signature=signature))

    def test_it_outlasts_the_cast_to_the_signature(self, model):
        assert model.predict(WITH_MORE["masked"]).tolist() == [1, None, None]

    def test_a_plain_client_gets_it_in_place_of_a_tensor(self, triton, model):
        reply = call_plainly(triton, model, {"input_0": np.array([[1], [3]], np.float32)})
        assert encoded_predictions(reply).tolist() == [1, None]


@pytest.mark.slow
@pytest.mark.core
class TestTypeHintsWithPydantic:
    @pytest.fixture(scope="class")
    def model(self, client, folder):
        path = save_pyfunc(
            folder,
            "return [Reply(size=len(each.text), cost=7) for each in model_input]",
            head="def predict(self, model_input: list[Query]) -> list[Reply]:",
            preamble="from pydantic import BaseModel, Field\nclass Query(BaseModel): text: str\n"
            "class Reply(BaseModel):\n size: int\n cost: int = Field(0, exclude=True)",
        )
        return Served(client, path)

    def test_the_answer_is_the_local_one(self, model):
        model.assert_as_local([{"text": "four"}, {"text": ""}])

    def test_the_callers_own_objects_go_in_and_no_excluded_field_comes_out(self, client, model):
        assert client.predict(model.name, [Query(text="four")]).to_json() == '{"predictions":[{"size":4}]}'

    def test_a_plain_client_sends_and_gets_json(self, triton, model):
        reply = call_plainly(triton, model, {"input_0": text_tensor(['{"text": "abc"}'])})
        assert json.loads(reply.as_numpy("output_0").item()) == {"size": 3}

    def test_a_missing_field_is_the_callers_fault(self, model):
        with pytest.raises(InvalidInput, match="text"):
            model.predict([{"wrong": 1}])


class TestCodeAndArtifacts:
    @pytest.fixture(scope="class")
    def model(self, client, folder):
        write_files(folder, {"pricing/__init__.py": "RATE = 3", "base.txt": "10"})
        path = save_pyfunc(
            folder,
            "import pricing\nreturn model_input['n'] * pricing.RATE + self.base",
            load="self.base = int(open(context.artifacts['base']).read()) if context.artifacts else 0",
            code_paths=[str(folder / "pricing")],
            artifacts={"base": str(folder / "base.txt")},
        )
        return Served(client, path)

    def test_they_travel_with_the_model(self, model):
        model.assert_as_local(pd.DataFrame({"n": [1, 2]}, index=["x", "y"]))

    def test_importing_the_code_writes_no_bytecode_into_the_release(self, triton, model):
        model.predict(pd.DataFrame({"n": [1]}))
        assert list((triton.repository / model.name).glob("1/*/**/__pycache__")) == []

    def test_the_runtime_beside_them_is_one_file(self, triton, model):
        ours = sorted(path.name for path in (triton.repository / model.name).glob("1/r1-*/*"))
        assert ours == ["manifest.json", "mlflow_triton_runtime.zip", "model"]


@pytest.mark.extended
class TestPyTorch:
    DATA = IRIS.to_numpy(np.float32)

    @pytest.fixture(scope="class")
    def model(self, client, folder):
        import torch

        path = str(new_path(folder))
        network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
        mlflow.pytorch.save_model(network, path, input_example=self.DATA[:2], pip_requirements=[])
        return Served(client, path)

    @pytest.mark.parametrize("rows", [150, 1])
    def test_the_answer_is_the_local_one(self, model, rows):
        model.assert_as_local(self.DATA[:rows])

    def test_lists_are_cast_to_the_signatures_type(self, model):
        assert_same(model.predict(self.DATA.tolist()), model.predict(self.DATA))


@pytest.mark.extended
def test_a_model_that_reads_its_index_deploys_with_a_warning(client, triton, tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0]}, pd.date_range("2024-01-01", periods=2))
    model = Served(client, save_pyfunc(tmp_path, "return model_input.index.day.to_numpy()", input_example=frame))
    model.assert_as_local(frame)
    assert b"The input example is not checked: MLflow stored it without its index" in triton.log.read_bytes()


@pytest.mark.slow
def test_unnamed_columns_and_one_answer_for_all_rows(client, tmp_path):
    signature = ModelSignature(Schema([ColSpec("double"), ColSpec("string")]))
    path = save_pyfunc(tmp_path, "return f'{model_input.iloc[:, 0].sum()} {list(model_input)}'", signature=signature)
    model = Served(client, path)
    model.assert_as_local(pd.DataFrame({"p": [1.0, 2.0], "q": ["a", "b"]}))
    model.assert_as_local([[1.5, "a"]])


@pytest.mark.slow
def test_xgboost_with_a_category_column(client, tmp_path):
    import xgboost

    path = str(new_path(tmp_path))
    trees = xgboost.XGBClassifier(n_estimators=5, enable_categorical=True).fit(CATEGORICAL, SPECIES)
    mlflow.xgboost.save_model(trees, path, input_example=CATEGORICAL[:3], pip_requirements=[])
    Served(client, path).assert_as_local(CATEGORICAL)


@pytest.mark.extended
def test_lightgbm_with_a_category_column(client, tmp_path):
    import lightgbm

    path = str(new_path(tmp_path))
    trees = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(CATEGORICAL, SPECIES)
    options = {"pip_requirements": [], "serialization_format": "cloudpickle"}
    mlflow.lightgbm.save_model(trees, path, input_example=CATEGORICAL[:3], **options)
    Served(client, path).assert_as_local(CATEGORICAL)
