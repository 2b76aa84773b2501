"""The `triton` flavor."""

import mlflow
import pytest
import yaml
from support.forks import cli
from support.models import X, factor_of, python_backend, save_bundle, scale_config, scale_graph, write_files

import triton_flavor
from mlflow_triton.errors import InvalidInput, InvalidState

pytestmark = pytest.mark.core


def onnx_file(factor):
    return scale_graph(factor).SerializeToString()


def test_several_versions_under_a_new_name(client, name, tmp_path):
    config = scale_config("original", extra="version_policy { all {} }")
    folder = write_files(
        tmp_path / "original", {"config.pbtxt": config, "1/model.onnx": onnx_file(1), "3/model.onnx": onnx_file(3)}
    )
    with mlflow.start_run():
        triton_flavor.log_model(str(folder), artifact_path="triton", registered_model_name=name)
    assert client.create_deployment(name, f"models:/{name}/1")["flavor"] == "triton"
    assert (factor_of(client, name), client.get_deployment(name)["version"]) == (3, "3")
    assert client.predictor(name, 1).predict(X)["outputs"]["OUTPUT0"].tolist() == X.tolist()


def test_a_folder_with_no_config_and_another_publishers_path(client, triton, name, tmp_path):
    mlmodel = yaml.safe_dump({"flavors": {"triton": {"data": "model/net"}}})
    write_files(tmp_path, {"MLmodel": mlmodel, "model/net/1/model.onnx": onnx_file(2)})
    client.create_deployment(name, str(tmp_path), "triton")
    assert factor_of(client, name) == 2
    assert not (triton.repository / name / "config.pbtxt").exists()


def test_publishing_a_repository_with_an_ensemble(client, name, tmp_path):
    step, chain = f"{name}_step", f"{name}_chain"
    link = '{{ model_name: "{}" model_version: -1 input_map {{ key: "INPUT0" value: "{}" }} output_map {{ key: "OUTPUT0" value: "{}" }} }}'  # noqa: E501
    steps = (
        f"ensemble_scheduling {{ step [{link.format(step, 'INPUT0', 'mid')}, {link.format(step, 'mid', 'OUTPUT0')}] }}"
    )
    files = {
        f"{step}/config.pbtxt": scale_config(backend="python"),
        f"{step}/1/model.py": python_backend("outputs = {'OUTPUT0': inputs['INPUT0'] * 3}"),
        f"{chain}/config.pbtxt": scale_config(backend="ensemble", extra=steps).replace("backend:", "platform:"),
    }
    published = cli("mlflow-triton", "publish", write_files(tmp_path, files)).stdout.split()
    assert published[-2:] == [f"models:/{chain}/1", f"models:/{step}/1"]
    client.create_deployment(step, f"models:/{step}/1")
    client.create_deployment(chain, f"models:/{chain}/1")
    assert factor_of(client, chain) == 9
    with pytest.raises(InvalidState, match=f"step of the loaded ensemble {chain}"):
        client.delete_deployment(step)
    assert factor_of(client, chain) == 9


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"config.pbtxt": scale_config(backend="python"), "1/other.py": ""}, "has no 1/model.py"),
        ({"config.pbtxt": scale_config()}, "no version folder"),
        ({"1/model.onnx": b"", "2.tmp/model.onnx": b""}, "misread the folder '2.tmp'"),
        ({"9" * 20 + "/model.onnx": b""}, "misread the folder"),
        ({"config.pbtxt": "max_batch_size: 1\nbackned: 'x'", "1/model.onnx": b""}, "2:1.*backned"),
        ({"config.pbtxt": b"\xef\xbb\xbfbackend: 'x'", "1/model.onnx": b""}, "byte order mark"),
    ],
)
def test_what_would_hang_or_abort_the_server_is_refused(client, triton, name, tmp_path, files, said):
    with pytest.raises(InvalidInput, match=said):
        client.create_deployment(name, save_bundle(tmp_path, files))
    assert not (triton.repository / name).exists()
