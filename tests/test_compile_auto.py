"""`compile=auto` chooses an engine for each size of request, keeps the answers, and never refuses."""

import logging
import platform

import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.models import THIS_PYTHON, assert_same, new_path, save_pyfunc, save_sklearn

from mlflow_triton.errors import ModelFailed
from mlflow_triton.layouts import auto
from mlflow_triton.runtime.constants import MODEL_ITSELF
from mlflow_triton.runtime.worker import engines

AUTO = {**THIS_PYTHON, "compile": "auto"}
RANDOM = np.random.default_rng(0)
# Few distinct values, so that many of them lie exactly on a split.
NUMBERS = pd.DataFrame(RANDOM.normal(size=(5000, 6)).round(1), columns=list("abcdef"))
LABELS = (NUMBERS.a + NUMBERS.b * NUMBERS.c + RANDOM.normal(size=5000) > 0).astype(int)
MIXED = NUMBERS[["a", "b"]].assign(plan=RANDOM.choice(["free", "team"], 5000))


def create(client, name, path, **options):
    """Returns what the user is told."""
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("mlflow_triton").addHandler(handler)
    try:
        client.create_deployment(name, path, config={**AUTO, **options})
    finally:
        logging.getLogger("mlflow_triton").removeHandler(handler)
    return "\n".join(said)


class TestAPipelineWithACategory:
    @pytest.fixture(scope="class")
    def deployed(self, client, tmp_path_factory):
        columns = make_column_transformer((OneHotEncoder(), ["plan"]), remainder=StandardScaler())
        model = make_pipeline(columns, LogisticRegression()).fit(MIXED, LABELS)
        path = save_sklearn(tmp_path_factory.mktemp("auto"), model, input_example=MIXED[:50])
        return create(client, "auto_mixed", path), mlflow.pyfunc.load_model(path)

    def test_create_says_what_it_has_measured(self, deployed):
        """Which engine wins depends on the machine, so only their times must be there."""
        (line, *_) = [line for line in deployed[0].splitlines() if "compile=auto uses" in line]
        assert "onnxruntime on one thread" in line
        assert "the model itself" in line

    @pytest.mark.parametrize("count", [1, 5000])
    def test_the_labels_are_the_local_ones(self, client, deployed, count):
        assert_same(client.predict("auto_mixed", MIXED[:count])["predictions"], deployed[1].predict(MIXED[:count]))

    def test_the_model_refuses_in_its_own_words(self, client, deployed):
        with pytest.raises(ModelFailed, match="unknown categories"):
            client.predict("auto_mixed", MIXED[:1].assign(plan="gold"))

    def test_plain_clients_see_the_workers_tensors(self, client, deployed):
        assert list(client.predictor("auto_mixed").describe().inputs) == [*MIXED, "mlflow_request"]


def save_xgboost(folder, model):
    path = str(new_path(folder))
    requirements = [f"xgboost-cpu=={xgboost.__version__}", "scikit-learn"]
    mlflow.xgboost.save_model(model, path, input_example=NUMBERS[:100], pip_requirements=requirements)
    return path


@pytest.mark.extended
class TestXGBoostInABuiltEnvironment:
    @pytest.fixture(scope="class")
    def deployed(self, client, tmp_path_factory):
        model = xgboost.XGBClassifier(n_estimators=100).fit(NUMBERS.mask(NUMBERS > 2), LABELS)
        path = save_xgboost(tmp_path_factory.mktemp("auto"), model)
        return create(client, "auto_trees", path, env="build"), mlflow.pyfunc.load_model(path)

    def test_every_engine_is_installed_and_passes(self, deployed):
        assert "onnxruntime" in deployed[0]
        assert ("oneDAL out" in deployed[0]) == (platform.machine() != "x86_64")

    @pytest.mark.parametrize("count", [1, 30, 5000])
    def test_the_labels_are_the_local_ones(self, client, deployed, count):
        frame = NUMBERS.mask(NUMBERS < -2)[:count]
        assert_same(client.predict("auto_trees", frame)["predictions"], deployed[1].predict(frame))


@pytest.mark.slow
def test_with_no_tolerance_the_answers_keep_every_bit(client, name, tmp_path):
    path = save_xgboost(tmp_path, xgboost.XGBRegressor(n_estimators=50).fit(NUMBERS, LABELS))
    create(client, name, path, tolerance=0)
    for count in (1, 5000):
        expected = mlflow.pyfunc.load_model(path).predict(NUMBERS[:count])
        assert_same(client.predict(name, NUMBERS[:count])["predictions"], expected)


@pytest.mark.slow
def test_a_model_that_cannot_be_converted_is_served_as_it_is(client, name, tmp_path):
    said = create(client, name, save_pyfunc(tmp_path, "return model_input.a.to_numpy()", input_example=NUMBERS[:2]))
    assert "compile=auto leaves onnxruntime out" in said
    assert_same(client.predict(name, NUMBERS)["predictions"], NUMBERS.a.to_numpy())


@pytest.mark.extended
def test_a_model_whose_requirements_rule_the_engines_out_is_served_as_it_is(client, name, tmp_path):
    path = save_xgboost(tmp_path, xgboost.XGBClassifier(n_estimators=5).fit(NUMBERS, LABELS))
    with open(f"{path}/constraints.txt", "w") as constraints, open(f"{path}/requirements.txt", "a") as requirements:
        constraints.write("scikit-learn-intelex<0\nonnxruntime<0\n")
        requirements.write("\n-c constraints.txt\n")
    assert "compile=auto uses the model itself" in create(client, name, path, env="build")
    assert_same(client.predict(name, NUMBERS)["predictions"], mlflow.pyfunc.load_model(path).predict(NUMBERS))


def test_the_findings_name_each_range_of_sizes():
    seconds = [{"the model itself": own, "onnxruntime": other} for own, other in [(3e-4, 2e-5)] * 2 + [(1e-3, 2e-3)]]
    chosen = ["onnxruntime", "onnxruntime", "the model itself"]
    assert auto.findings({"sizes": [1, 4, 16], "seconds": seconds, "chosen": chosen, "left_out": {"x": "why"}}) == [
        "compile=auto leaves x out: why.",
        "compile=auto uses onnxruntime from 1 to 8 rows. It takes 0.02 ms for 4 rows (the model itself 0.3 ms).",
        "compile=auto uses the model itself from 9 rows on. It takes 1 ms for 16 rows (onnxruntime 2 ms).",
    ]


@pytest.mark.parametrize(
    ("timed", "previous", "expected"),
    [
        pytest.param({"a": (0.7, 0.7)}, MODEL_ITSELF, "a", id="quicker"),
        pytest.param({"a": (0.9, 0.9)}, "a", MODEL_ITSELF, id="within the noise"),
        pytest.param({"a": (0.7, 1.4)}, "a", MODEL_ITSELF, id="quicker only while a second core is free"),
        pytest.param({"a": (0.1, 1.4)}, MODEL_ITSELF, "a", id="far quicker on many cores"),
        pytest.param({"a": (0.6, 1.2), "b": (0.75, 0.75)}, "a", "b", id="the quickest does not count"),
        pytest.param({"a": (0.5, 0.5), "b": (0.52, 0.52)}, "b", "b", id="all but tied"),
        pytest.param({"a": (0.5, 0.5), "b": (0.7, 0.7)}, "b", "a", id="overtaken"),
    ],
)
def test_an_engine_must_clearly_beat_the_model(timed, previous, expected):
    """Each engine has its time and its CPU time, as shares of the model's."""
    timed = {MODEL_ITSELF: (1, 1), **timed}
    seconds = {name: each[0] for name, each in timed.items()}
    cpu_seconds = {name: each[1] for name, each in timed.items()}
    assert engines.pick(seconds, cpu_seconds, previous) == expected
