"""compile=onnx: the same answers with no worker, or a refusal."""

import os
import sys
from pathlib import Path

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import sklearn
import tritonclient.http
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from support import backends
from support.models import assert_same, new_path, save_sklearn, write_files
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from mlflow_triton.errors import InvalidInput, LoadFailed, TritonError

IRIS, SPECIES = load_iris(return_X_y=True, as_frame=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[SPECIES]
COMPILE = {"env": sys.executable, "compile": "onnx"}


def check(client, name, path, data, config=COMPILE):
    client.create_deployment(name, path, config=config)
    assert client.describe(name).config["backend"] == "onnxruntime"
    local = mlflow.pyfunc.load_model(path)
    for rows in (data, data[3:4]):
        got, expected = client.predict(name, rows)["predictions"], local.predict(rows)
        if expected.dtype.kind == "f":
            assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
            np.testing.assert_allclose(got, expected, atol=1e-4)
        else:
            assert_same(got, expected)
    return client.get_deployment(name)["details"]


def test_a_pipeline_with_string_labels_in_its_own_environment_on_a_users_file(client, triton, name, tmp_path):
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(IRIS, NAMES)
    requirements = [f"mlflow-skinny=={mlflow.__version__}", f"scikit-learn=={sklearn.__version__}"]
    path = save_sklearn(tmp_path, model, signature=mlflow.models.infer_signature(IRIS), pip_requirements=requirements)
    with pytest.raises(InvalidInput, match="no input example.*compile_data"):
        client.create_deployment(name, path, config=COMPILE)
    IRIS.to_csv(tmp_path / "rows.csv", sep=";", decimal=",")
    details = check(
        client, name, path, IRIS[IRIS.columns[::-1]], {"compile": "onnx", "compile_data": tmp_path / "rows.csv"}
    )
    assert details == {"max_difference": 0, "rows_compared": 150, "tolerance": 1e-4}
    assert_same(client.predict(name, IRIS[:0])["predictions"], NAMES[:0])
    flipped = IRIS[IRIS.columns[::-1]]
    other = save_sklearn(tmp_path, model.fit(flipped, np.char.add(NAMES, " iris")), input_example=flipped)
    client.predict(name, IRIS)
    triton.client().update_deployment(name, other, config=COMPILE)  # by someone else, with other columns and labels
    assert_same(client.predict(name, IRIS)["predictions"], model.predict(flipped))
    with pytest.raises(InvalidInput, match="missing inputs"):
        client.predict(name, IRIS.iloc[:, 1:])


def test_text_columns_probabilities_and_boosted_trees_in_a_pipeline(client, name, tmp_path):
    frame = IRIS.assign(site=["north", "south", "east"] * 50)
    columns = make_column_transformer((OneHotEncoder(), ["site"]), (StandardScaler(), list(IRIS)))
    model = make_pipeline(columns, lightgbm.LGBMClassifier(n_estimators=1, num_leaves=2, verbose=-1)).fit(frame, NAMES)
    check(client, name, save_sklearn(tmp_path, model, input_example=frame, pyfunc_predict_fn="predict_proba"), frame)


@pytest.mark.parametrize("kind", ["xgboost classifier", "xgboost booster", "lightgbm booster"])
def test_boosted_trees(client, name, tmp_path, kind):
    frame, path = IRIS.set_axis(list("abcd"), axis=1), str(new_path(tmp_path))
    frame.iloc[::7, 2] = np.nan
    model = {
        "xgboost classifier": lambda: xgboost.XGBClassifier(n_estimators=5).fit(frame, SPECIES),
        "xgboost booster": lambda: xgboost.train(
            {"objective": "binary:logistic"}, xgboost.DMatrix(frame, SPECIES == 1), 5
        ),
        "lightgbm booster": lambda: lightgbm.train({"verbose": -1}, lightgbm.Dataset(frame, SPECIES), 5),
    }[kind]()
    getattr(mlflow, kind.split()[0]).save_model(model, path, input_example=frame[:20], pip_requirements=[])
    check(client, name, path, frame)


def test_pytorch_in_mlflows_default_form(client, name, tmp_path):
    import torch

    data, path = IRIS.to_numpy(np.float32), str(new_path(tmp_path))
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    mlflow.pytorch.save_model(network, path, input_example=data[:5], pip_requirements=[])
    assert check(client, name, path, data)["max_difference"] < 1e-5
    (cuda,) = client.describe(name).config["optimization"]["execution_accelerators"]["gpu_execution_accelerator"]
    assert cuda == {"name": "cuda", "parameters": {"use_tf32": "0"}}


def test_a_mismatch_or_an_unsupported_step_changes_nothing(client, triton, name, tmp_path):
    forest = save_sklearn(
        tmp_path, RandomForestRegressor(7, random_state=0).fit(IRIS, IRIS.sum(axis=1) / 3), input_example=IRIS
    )
    custom = make_pipeline(FunctionTransformer(np.log1p), LogisticRegression()).fit(IRIS, SPECIES)
    with pytest.raises(InvalidInput, match=r"answers differ.*Row \d+ gets.*largest difference is .*tolerance=0"):
        client.create_deployment(name, forest, config={**COMPILE, "tolerance": 0})
    with pytest.raises(InvalidInput, match="cannot take this model.*FunctionTransformer"):
        client.create_deployment(name, save_sklearn(tmp_path, custom, input_example=IRIS), config=COMPILE)
    assert not (triton.repository / name).exists()


NUMBERS = ["age", "income", "balance"]


def customers(count, seed):
    """A frame whose first five rows are complete, and a class for each row that depends on what is missing."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.normal(40, 12, count).round(),
            "income": random.lognormal(10, 1, count).round(2),
            "balance": random.normal(size=count),
            "city": random.choice([f"city {number}" for number in range(30)], count),
        }
    )
    missing = (random.random((count, 3)) < 0.1) & (np.arange(count) >= 5)[:, None]
    score = (frame["age"] - 40) / 12 + frame["balance"] + 1.5 * missing.sum(axis=1) + random.normal(size=count)
    frame[NUMBERS] = frame[NUMBERS].mask(missing)
    return frame, np.digitize(score, [0, 1.5])


TRAINING, CLASSES = customers(1500, seed=0)
LIVE = customers(5000, seed=1)[0]
LIVE.loc[::50, "city"] = "a new city"


def prepared(last, encoder=None, **options):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((encoder, ["city"]), (numbers, NUMBERS), **options)
    return make_pipeline(columns, last).fit(TRAINING, CLASSES)


@pytest.fixture(scope="module")
def pipelines():
    boosted = {"n_estimators": 20, "n_jobs": 1}
    return {
        "lightgbm": prepared(lightgbm.LGBMClassifier(verbose=-1, **boosted)),
        "xgboost on a sparse matrix": prepared(xgboost.XGBClassifier(**boosted), sparse_threshold=1),
        "histograms": prepared(HistGradientBoostingClassifier(max_iter=10), sparse_threshold=0),
        "forest with tied votes": prepared(RandomForestClassifier(10, random_state=0)),
    }


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("lightgbm", "predict"),
        ("lightgbm", "predict_proba"),
        ("xgboost on a sparse matrix", "predict_proba"),
        ("histograms", "predict_proba"),
        ("forest with tied votes", "predict"),
    ],
)
def test_five_complete_rows_are_enough_for_a_pipeline(client, name, tmp_path, pipelines, kind, method):
    path = save_sklearn(tmp_path, pipelines[kind], input_example=TRAINING[:5], pyfunc_predict_fn=method)
    check(client, name, path, LIVE)


def test_a_forest_with_two_outputs_sends_missing_values_where_scikit_learn_does(client, name, tmp_path):
    forest = RandomForestClassifier(6, random_state=0).fit(TRAINING[NUMBERS], np.c_[CLASSES, CLASSES == 1])
    check(client, name, save_sklearn(tmp_path, forest, input_example=TRAINING[NUMBERS][:5]), LIVE[NUMBERS])


@pytest.mark.parametrize(
    "step",
    [
        Binarizer(threshold=0.3),
        KBinsDiscretizer(10, strategy="uniform", encode="ordinal"),
        make_column_transformer((KBinsDiscretizer(5, strategy="uniform"), ["share"]), remainder="passthrough"),
    ],
)
def test_a_value_beside_a_threshold_stays_on_its_side(client, name, tmp_path, step):
    frame = pd.DataFrame({"share": np.arange(11) * 0.1, "other": np.arange(11) / 10})
    model = make_pipeline(step, Ridge()).fit(frame, np.arange(11.0))
    check(client, name, save_sklearn(tmp_path, model, input_example=frame[-2:] - 0.05), frame)


def test_text_in_any_script_needs_no_installed_locale(client, name, tmp_path):
    random = np.random.default_rng(0)
    words = ["good", "Bad", "École", "très", "a", "ПРИВЕТ", "it's"]
    frame = pd.DataFrame({"review": [" ".join(random.choice(words, 4)) for _ in range(200)]})
    columns = make_column_transformer((TfidfVectorizer(ngram_range=(1, 2)), "review"))
    model = make_pipeline(columns, LogisticRegression()).fit(frame, frame["review"].str.contains("très"))
    example = pd.DataFrame({"review": ["good Bad"]})
    check(client, name, save_sklearn(tmp_path, model, input_example=example, pyfunc_predict_fn="predict_proba"), frame)


def test_a_difference_on_generated_rows_names_the_column(client, name, tmp_path):
    """ONNX's trees cannot take zero for missing, and the rows of compile_data hold no zero."""
    frame = pd.DataFrame({"steady": 1.0, "visits": np.arange(600) % 12 * 1.0})
    model = lightgbm.LGBMRegressor(zero_as_missing=True, n_estimators=5, verbose=-1)
    model.fit(frame, frame["visits"].replace(0, 11))
    path = save_sklearn(tmp_path, model, signature=mlflow.models.infer_signature(frame))
    frame[1:12].to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(InvalidInput, match=r"on a generated row, where column 'visits' is -?0.0\. "):
        client.create_deployment(name, path, config={**COMPILE, "compile_data": tmp_path / "rows.csv"})


STRICT_ROW = {"age": 30.0, "visits": 2, "city": "city 1"}
REFUSED_LOCALLY = [("age", np.nan), ("age", np.inf), ("visits", 2.5), ("city", "a new city")]


@pytest.fixture(scope="module")
def strict(client, tmp_path_factory):
    """A deployment, and its original, which raises where ONNX's own operators give an answer."""
    frame = TRAINING[["age", "city"]].fillna(40).assign(visits=CLASSES)[list(STRICT_ROW)]
    columns = make_column_transformer((OrdinalEncoder(), ["city"]), (StandardScaler(), ["age", "visits"]))
    model = make_pipeline(columns, LogisticRegression()).fit(frame, CLASSES)
    path = save_sklearn(tmp_path_factory.mktemp("strict"), model, input_example=frame[:5])
    client.create_deployment("strict", path, config=COMPILE)
    return "strict", mlflow.pyfunc.load_model(path)


@pytest.mark.parametrize(("column", "value"), REFUSED_LOCALLY)
def test_a_value_that_the_original_refuses_is_refused(client, strict, column, value):
    name, original = strict
    frame = pd.DataFrame([STRICT_ROW, {**STRICT_ROW, column: value}])
    with pytest.raises((ValueError, mlflow.MlflowException)):
        original.predict(frame)
    with pytest.raises(TritonError, match=rf"'{column}' takes no \w+ value, but row 1|category of {column}"):
        client.predict(name, frame)


@pytest.mark.parametrize(("column", "value"), REFUSED_LOCALLY)
def test_such_a_value_is_refused_from_any_client(client, triton, strict, column, value):
    row, tensors = {**STRICT_ROW, column: value}, []
    for entry in client.describe(strict[0]).recipe["inputs"]:
        array = np.array([[row[entry["key"]]]], entry["dtype"])
        tensor = tritonclient.http.InferInput(entry["tensor"], [1, 1], np_to_triton_dtype(array.dtype))
        tensors.append(tensor.set_data_from_numpy(array))
    with (
        tritonclient.http.InferenceServerClient(triton.address) as plain,
        pytest.raises(InferenceServerException, match=f"The model .* {column}'"),
    ):
        plain.infer(strict[0], tensors)


def test_missing_text_is_refused(client, strict):
    with pytest.raises(InvalidInput, match="city"):
        client.predict(strict[0], pd.DataFrame([STRICT_ROW, {**STRICT_ROW, "city": None}]))


def test_a_compiled_scikit_learn_model_stays_on_the_cpu(triton, strict):
    assert "KIND_CPU" in (triton.repository / strict[0] / "config.pbtxt").read_text()


def test_a_server_that_computes_less_exactly_gets_no_release(name, tmp_path):
    model = LogisticRegression(max_iter=500).fit(IRIS, SPECIES)
    path = save_sklearn(tmp_path, model, input_example=IRIS[:5], pyfunc_predict_fn="predict_proba")
    with backends.server(tmp_path, onnxruntime=backends.ONNX_IN_HALF_PRECISION) as server:
        with pytest.raises(LoadFailed, match="On the server.*answers differ"):
            server.client().create_deployment(name, path, config={**COMPILE, "check_example": False})
        assert not (server.repository / name).exists()


def test_the_converter_runs_apart_from_the_current_folder(client, name, tmp_path, monkeypatch, capsys):
    forest = save_sklearn(tmp_path, RandomForestRegressor(2).fit(IRIS, SPECIES), input_example=IRIS[:5])
    write_files(Path(forest), {f"{module}.py": "raise SystemExit(3)" for module in ("importlib", "onnx", "json")})
    monkeypatch.chdir(forest)
    client.create_deployment(name, ".", config={**COMPILE, "env": os.path.relpath(sys.executable), "dry_run": True})
    assert "Compiled to ONNX" in capsys.readouterr().out
