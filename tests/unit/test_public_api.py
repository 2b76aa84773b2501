"""What the package exports, and how it is typed and described."""

import importlib.metadata
import inspect
import re
import typing

import pytest

import mlflow_triton
from mlflow_triton import PredictOptions, TritonPlugin, lifecycle
from mlflow_triton.errors import InvalidInput

pytestmark = pytest.mark.core
METHODS = [each for name, each in vars(TritonPlugin).items() if callable(each) and not name.startswith("_")]
PLUMBING = ("explain", "predict_async", "predictor")  # their docstrings point to that of predict
DICTS = ["Change", "DeploymentResult", "DeploymentStatus", "FailedAttempt", "HistoryEntry", "Plan", "ReplicaStatus"]
DICTS += ["Figures", "RolloutStatus", "RunningRollout"]


def described(thing):
    return set(re.findall(r"^    \**(\w+): ", inspect.getdoc(thing), re.MULTILINE))


def test_the_exported_names():
    others = ["Endpoint", "ModelKind", "ModelSpec", "Outputs", "PredictOptions", "Predictions", "Sequence"]
    others += ["Settings", "Stream", "Summary"]
    others += ["TensorSpec", "TritonError", "TritonPlugin", "__version__", "transform"]
    assert sorted(mlflow_triton.__all__) == sorted(DICTS + others)


@pytest.mark.parametrize("name", [name for name in mlflow_triton.__all__ if name != "__version__"])
def test_an_export_is_what_it_is_called(name):
    assert getattr(mlflow_triton, name).__name__ == name


def test_the_version_is_the_installed_one():
    assert mlflow_triton.__version__ == importlib.metadata.version("mlflow-triton")


@pytest.mark.parametrize("function", [TritonPlugin.predict, mlflow_triton.transform])
def test_every_argument_has_a_name(function):
    kinds = {each.kind for each in inspect.signature(function).parameters.values()}
    assert inspect.Parameter.VAR_KEYWORD not in kinds


@pytest.mark.parametrize("function", [*METHODS, mlflow_triton.transform], ids=lambda each: each.__name__)
def test_the_annotations_resolve_and_cover_the_result(function):
    assert typing.get_type_hints(function)["return"] is not typing.Any


@pytest.mark.parametrize(
    "function",
    [each for each in [*METHODS, mlflow_triton.transform] if each.__name__ not in PLUMBING],
    ids=lambda each: each.__name__,
)
def test_every_argument_is_described(function):
    assert set(inspect.signature(function).parameters) - {"self"} <= described(function)


@pytest.mark.parametrize("name", DICTS)
def test_every_key_of_a_result_is_described(name):
    kind = getattr(mlflow_triton, name)
    inherited = described(mlflow_triton.Change) if kind is mlflow_triton.HistoryEntry else set()
    assert described(kind) | inherited == set(kind.__annotations__)


def test_predict_options_are_the_keyword_arguments_of_predict():
    parameters = inspect.signature(TritonPlugin.predict).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords == {"df", *PredictOptions.__annotations__}


def test_a_misspelt_argument_names_the_nearest():
    with pytest.raises(InvalidInput, match="'tmeout'. The nearest is 'timeout'"):
        TritonPlugin().predict("m", [1], tmeout=1)


@pytest.mark.parametrize(
    "uri",
    [
        "models:/churn/3",
        "models:/churn@champion",
        "models:/churn/Production",
        "{folder}/churn/",
        "file://{folder}/churn",
    ],
)
def test_a_deployment_is_named_after_its_model(uri, tmp_path):
    (tmp_path / "churn").mkdir()
    assert lifecycle.name_for(uri.format(folder=tmp_path), None) == "churn"


@pytest.mark.parametrize("uri", ["runs:/1234/model", "s3://bucket/churn", "models:/two words/1"])
def test_a_uri_without_a_usable_name_asks_for_one(uri):
    with pytest.raises(InvalidInput, match="Choose one with --name"):
        lifecycle.name_for(uri, None)
