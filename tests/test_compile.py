"""compile=onnx on a server: the same answers with no worker, or a refusal. unit/test_converter.py has more models."""

import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import sklearn
import tritonclient.http
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder, StandardScaler
from support import backends
from support.compilable import CLASSES, IRIS, NAMES, SAMPLES, SPECIES, TRAINING, assert_answers_as_the_original
from support.forks import cli
from support.models import assert_same, new_path, save_sklearn
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from mlflow_triton.errors import InvalidInput, LoadFailed

pytestmark = [pytest.mark.any_server, pytest.mark.starts_early]

COMPILE = {"env": sys.executable, "compile": "onnx"}
REVERSED = IRIS[IRIS.columns[::-1]]


def assert_deployed_alike(client, name, path, data):
    assert_answers_as_the_original(lambda rows: client.predict(name, rows)["predictions"], path, data)


def scaled_classifier(frame, labels):
    return make_pipeline(StandardScaler(), LogisticRegression()).fit(frame, labels)


@pytest.mark.extended
class TestInItsOwnEnvironmentOnAUsersFile:
    NAME = "own_environment"

    @pytest.fixture(scope="class")
    def path(self, tmp_path_factory):
        return save_sklearn(
            tmp_path_factory.mktemp("own_environment"),
            scaled_classifier(IRIS, NAMES),
            signature=mlflow.models.infer_signature(IRIS),
            pip_requirements=[f"mlflow-skinny=={mlflow.__version__}", f"scikit-learn=={sklearn.__version__}"],
        )

    @pytest.fixture(scope="class", autouse=True)
    def said(self, triton, path):
        rows = Path(path).with_name("rows.csv")
        IRIS.to_csv(rows, sep=";", decimal=",")
        options = ["-C", "compile=onnx", "-C", f"compile_data={rows}"]
        return cli("mlflow-triton", "deploy", path, "--name", self.NAME, *options, env=triton.env).stderr

    def test_the_conversion_is_announced(self, said):
        assert f"Converting '{self.NAME}' to ONNX" in said

    def test_it_runs_without_a_worker(self, client):
        assert client.describe(self.NAME).config["backend"] == "onnxruntime"

    def test_the_comparison_is_recorded(self, client):
        details = client.get_deployment(self.NAME)["details"]
        assert details == {"max_difference": 0, "rows_compared": 150, "tolerance": 1e-4}

    def test_it_gives_string_labels_for_columns_in_any_order(self, client, path):
        assert_deployed_alike(client, self.NAME, path, REVERSED)

    def test_no_rows_get_no_labels(self, client):
        assert_same(client.predict(self.NAME, IRIS[:0])["predictions"], NAMES[:0])

    def test_a_missing_column_is_refused(self, client):
        with pytest.raises(InvalidInput, match="missing inputs"):
            client.predict(self.NAME, IRIS.iloc[:, 1:])


@pytest.mark.slow
def test_compiling_a_live_model_reports_its_other_tensors(client, name, tmp_path):
    path = save_sklearn(tmp_path, scaled_classifier(IRIS, NAMES), input_example=IRIS)
    client.create_deployment(name, path, config={"env": sys.executable})
    assert client.update_deployment(name, config={"max_batch_size": 0, "dry_run": True})["interface_changes"] == []
    (change,) = client.update_deployment(name, config=COMPILE)["interface_changes"]
    (tensor,) = client.describe(name).inputs
    assert change.startswith("for plain Triton clients, input sepal length (cm) (FP64 [-1, 1]) is gone")
    assert f"input {tensor} (FP64 [-1, 4]) is new" in change


@pytest.mark.slow
def test_a_client_follows_someone_elses_update_to_other_columns_and_labels(client, triton, name, tmp_path):
    first = save_sklearn(tmp_path, scaled_classifier(IRIS, NAMES), input_example=IRIS)
    client.create_deployment(name, first, config=COMPILE)
    client.predict(name, IRIS)
    second = scaled_classifier(REVERSED, np.char.add(NAMES, " iris"))
    triton.client().update_deployment(name, save_sklearn(tmp_path, second, input_example=REVERSED))
    assert_same(client.predict(name, IRIS)["predictions"], second.predict(REVERSED))


@pytest.mark.extended
@pytest.mark.parametrize(
    "sample",
    [
        "text column and probabilities",
        "xgboost classifier",
        "lightgbm labels in a pipeline",
        "forest with two outputs and missing values",
        "text in any script",
    ],
)
def test_each_kind_of_input_and_output_crosses_the_server(client, name, tmp_path, sample):
    path, rows = SAMPLES[sample](tmp_path)
    client.create_deployment(name, path, config=COMPILE)
    assert_deployed_alike(client, name, path, rows)


@pytest.mark.extended
class TestPyTorchInMLflowsDefaultForm:
    NAME = "compiled_network"
    DATA = IRIS.to_numpy(np.float32)

    @pytest.fixture(scope="class", autouse=True)
    def path(self, client, tmp_path_factory):
        import torch

        path = str(new_path(tmp_path_factory.mktemp("network")))
        network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
        mlflow.pytorch.save_model(network, path, input_example=self.DATA[:5], pip_requirements=[])
        client.create_deployment(self.NAME, path, config=COMPILE)
        return path

    def test_it_answers_as_the_original(self, client, path):
        assert_deployed_alike(client, self.NAME, path, self.DATA)

    def test_the_difference_is_only_rounding(self, client):
        assert client.get_deployment(self.NAME)["details"]["max_difference"] < 1e-5

    def test_a_gpu_is_kept_from_tf32(self, client):
        accelerators = client.describe(self.NAME).config["optimization"]["execution_accelerators"]
        assert accelerators["gpu_execution_accelerator"] == [{"name": "cuda", "parameters": {"use_tf32": "0"}}]


@pytest.mark.slow
def test_a_refusal_leaves_nothing_behind(client, triton, name, tmp_path):
    model = make_pipeline(FunctionTransformer(np.log1p), LogisticRegression()).fit(IRIS, SPECIES)
    with pytest.raises(InvalidInput, match="cannot take this model"):
        client.create_deployment(name, save_sklearn(tmp_path, model, input_example=IRIS), config=COMPILE)
    assert not (triton.repository / name).exists()


class TestValuesThatTheOriginalRefuses:
    """ONNX's own operators would give an answer to these."""

    NAME = "strict"
    ROW = pd.Series({"age": 30.0, "visits": 2, "city": "city 1"})

    @pytest.fixture(scope="class", autouse=True)
    def original(self, client, tmp_path_factory):
        frame = TRAINING[["age", "city"]].fillna(40).assign(visits=CLASSES)[self.ROW.index]
        columns = make_column_transformer((OrdinalEncoder(), ["city"]), (StandardScaler(), ["age", "visits"]))
        model = make_pipeline(columns, LogisticRegression()).fit(frame, CLASSES)
        path = save_sklearn(tmp_path_factory.mktemp("strict"), model, input_example=frame[:5])
        client.create_deployment(self.NAME, path, config=COMPILE)
        return mlflow.pyfunc.load_model(path)

    def two_rows(self, column, value):
        return pd.DataFrame([dict(self.ROW), {**self.ROW, column: value}])

    def test_an_ordinary_row_is_answered(self, client, original):
        frame = self.two_rows("city", "city 2")
        assert_same(client.predict(self.NAME, frame)["predictions"], original.predict(frame))

    @pytest.mark.parametrize(
        ("column", "value", "original_error", "said"),
        [
            ("age", np.nan, ValueError, "'age' takes no missing value, but row 1"),
            ("age", np.inf, ValueError, "'age' takes no infinite value, but row 1"),
            ("visits", 2.5, mlflow.MlflowException, "'visits' takes no fractional value, but row 1"),
        ],
    )
    def test_the_client_refuses_a_number_and_names_its_row(self, client, original, column, value, original_error, said):
        with pytest.raises(original_error):
            original.predict(self.two_rows(column, value))
        with pytest.raises(InvalidInput, match=said):
            client.predict(self.NAME, self.two_rows(column, value))

    @pytest.mark.embedded_only
    def test_a_new_category_is_invalid_input(self, client, original):
        with pytest.raises(ValueError, match="unknown categories"):
            original.predict(self.two_rows("city", "a new city"))
        with pytest.raises(InvalidInput, match="category of city"):
            client.predict(self.NAME, self.two_rows("city", "a new city"))

    def test_missing_text_is_refused(self, client):
        with pytest.raises(InvalidInput, match="city"):
            client.predict(self.NAME, self.two_rows("city", None))

    @pytest.mark.parametrize(
        ("column", "value", "said"),
        [
            ("age", np.nan, "takes no missing value in age"),
            ("age", np.inf, "takes no infinite value in age"),
            ("visits", 2.5, "takes no fractional value in visits"),
            ("city", "a new city", "has not seen this category of city"),
        ],
    )
    def test_the_server_refuses_them_from_any_client(self, client, triton, column, value, said):
        row = {**self.ROW, column: value}
        tensors = []
        for entry in client.describe(self.NAME).recipe["inputs"]:
            array = np.array([[row[entry["key"]]]], entry["dtype"])
            tensor = tritonclient.http.InferInput(entry["tensor"], [1, 1], np_to_triton_dtype(array.dtype))
            tensors.append(tensor.set_data_from_numpy(array))
        with (
            tritonclient.http.InferenceServerClient(triton.address) as plain,
            pytest.raises(InferenceServerException, match=said),
        ):
            plain.infer(self.NAME, tensors)


@pytest.mark.slow
def test_a_server_that_computes_less_exactly_gets_no_release(name, tmp_path):
    model = LogisticRegression(max_iter=500).fit(IRIS, SPECIES)
    path = save_sklearn(tmp_path, model, input_example=IRIS[:5], pyfunc_predict_fn="predict_proba")
    with backends.server(tmp_path, onnxruntime=backends.ONNX_IN_HALF_PRECISION) as server:
        with pytest.raises(LoadFailed, match="On the server.*answers differ"):
            server.client().create_deployment(name, path, config={**COMPILE, "check_example": False})
        assert not (server.repository / name).exists()
