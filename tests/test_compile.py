"""compile=onnx: the same answers with no worker, or a refusal."""

import sys

import lightgbm
import mlflow
import numpy as np
import pytest
import sklearn
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from support.models import assert_same, new_path, save_sklearn

from mlflow_triton.errors import InvalidInput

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
