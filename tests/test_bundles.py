"""The `triton` flavor."""

import mlflow
import pytest
import yaml
from support.forks import cli
from support.models import X, factor_of, python_backend, save_bundle, scale_config, scale_graph, write_files

import triton_flavor
from mlflow_triton.errors import InvalidInput, InvalidState

pytestmark = [pytest.mark.core, pytest.mark.any_server]


def onnx_file(factor):
    return scale_graph(factor).SerializeToString()


@pytest.fixture(scope="module")
def two_versions(client, tmp_path_factory):
    """A folder with the versions 1 and 3, logged as NVIDIA's scripts do, and deployed under another name."""
    config = scale_config("original", extra="version_policy { all {} }")
    files = {"config.pbtxt": config, "1/model.onnx": onnx_file(1), "3/model.onnx": onnx_file(3)}
    folder = write_files(tmp_path_factory.mktemp("versions") / "original", files)
    with mlflow.start_run():
        triton_flavor.log_model(str(folder), artifact_path="triton", registered_model_name="two_versions")
    return client.create_deployment("two_versions", "models:/two_versions/1")


def test_the_flavor_is_detected(two_versions):
    assert two_versions["flavor"] == "triton"


def test_the_newest_version_answers(client, two_versions):
    assert factor_of(client, two_versions["name"]) == 3


def test_the_newest_version_is_reported(client, two_versions):
    assert client.get_deployment(two_versions["name"])["version"] == "3"


def test_an_older_version_answers_by_its_number(client, two_versions):
    assert client.predictor(two_versions["name"], 1).predict(X)["outputs"]["OUTPUT0"].tolist() == X.tolist()


@pytest.mark.slow
def test_a_folder_with_no_config_and_another_publishers_path(client, triton, name, tmp_path):
    mlmodel = yaml.safe_dump({"flavors": {"triton": {"data": "model/net"}}})
    write_files(tmp_path, {"MLmodel": mlmodel, "model/net/1/model.onnx": onnx_file(2)})
    client.create_deployment(name, str(tmp_path), "triton")
    assert factor_of(client, name) == 2
    assert not (triton.repository / name / "config.pbtxt").exists()


def step(source, target):
    return f"""{{
        model_name: "ensemble_step" model_version: -1
        input_map {{ key: "INPUT0" value: "{source}" }} output_map {{ key: "OUTPUT0" value: "{target}" }}
    }}"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """What publishing a repository prints. Its ensemble triples twice."""
    steps = f"ensemble_scheduling {{ step [{step('INPUT0', 'middle')}, {step('middle', 'OUTPUT0')}] }}"
    files = {
        "ensemble_step/config.pbtxt": scale_config(backend="python"),
        "ensemble_step/1/model.py": python_backend("outputs = {'OUTPUT0': inputs['INPUT0'] * 3}"),
        "ensemble/config.pbtxt": scale_config(backend="ensemble", extra=steps).replace("backend:", "platform:"),
    }
    return cli("mlflow-triton", "publish", write_files(tmp_path_factory.mktemp("ensemble"), files)).stdout


@pytest.fixture(scope="module")
def ensemble(client, published):
    client.create_deployment("ensemble_step", "models:/ensemble_step/1")
    return client.create_deployment("ensemble", "models:/ensemble/1")["name"]


def test_publish_registers_each_model_of_a_repository(published):
    assert published.split()[-2:] == ["models:/ensemble/1", "models:/ensemble_step/1"]


@pytest.mark.slow
def test_an_ensemble_answers(client, ensemble):
    assert factor_of(client, ensemble) == 9


def test_a_step_of_a_loaded_ensemble_cannot_be_deleted(client, ensemble):
    with pytest.raises(InvalidState, match=f"step of the loaded ensemble {ensemble}"):
        client.delete_deployment("ensemble_step")
    assert factor_of(client, ensemble) == 9


def test_a_refused_folder_leaves_nothing_behind(client, triton, name, tmp_path):
    with pytest.raises(InvalidInput, match="no version folder"):
        client.create_deployment(name, save_bundle(tmp_path, {"config.pbtxt": scale_config()}))
    assert not (triton.repository / name).exists()
