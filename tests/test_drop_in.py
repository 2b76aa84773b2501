"""What scripts written for NVIDIA's plugin rely on."""

import json
import re

import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from support.forks import cli
from support.models import X, assert_same, register, save_onnx, scale_config, scale_graph, write_files
from support.servers import command

from mlflow_triton.options import Options

pytestmark = [pytest.mark.core, pytest.mark.any_server]


def test_the_python_calls(client, triton, name, tmp_path):
    register(save_onnx(tmp_path, scale_graph(2)), name)
    uri, folder = f"models:/{name}/latest", triton.repository / name
    created = client.create_deployment(name, uri, flavor="onnx", config={"version": 1})
    assert (created["name"], created["flavor"]) == (name, "onnx")

    record = {"name": name, "triton_model_path": str(folder), "mlflow_model_uri": uri, "flavor": "onnx"}
    row = [("name", name), ("version", "1"), ("state", "READY"), *list(record.items())[1:]]
    write_files(triton.repository / f"{name}_foreign", {"config.pbtxt": scale_config(), "1/model.onnx": b""})
    listed = [each for each in client.list_deployments() if each["name"].startswith(name)]
    assert [list(each.items())[:6] for each in (client.get_deployment(name), *listed)] == [row, row]
    assert list(json.loads((folder / "mlflow-meta.json").read_text()).items())[:4] == list(record.items())
    assert (folder / "config.pbtxt").is_file()
    assert (folder / "1/model.onnx").is_file()

    for result in (
        client.predict(name, {"INPUT0": X}),
        client.predict(deployment_name=name, df=pd.DataFrame.from_dict({"inputs": {"INPUT0": X}})),
    ):
        assert isinstance(result, pd.DataFrame)
        assert_same(result["outputs"]["OUTPUT0"], X * 2)

    assert (
        client.update_deployment(name, model_uri=save_onnx(tmp_path, scale_graph(3)), flavor="onnx")["flavor"] == "onnx"
    )
    client.delete_deployment(name)
    client.delete_deployment(name)
    assert not folder.exists()
    with pytest.raises(ValueError, match="no deployment"):
        client.get_deployment(name)


def test_the_commands(triton, name, tmp_path):
    def mlflow(verb, *rest):
        return cli("mlflow", "deployments", verb, "-t", "triton", *rest, env=triton.env).stdout

    assert f"onnx deployment {name} is created" in mlflow(
        "create", "--name", name, "-m", save_onnx(tmp_path, scale_graph(2))
    )
    mlflow("update", "--name", name, "-m", save_onnx(tmp_path, scale_graph(3)), "--flavor", "onnx", "-C", "instances=2")
    assert f"name: {name}\nversion: 1\nstate: READY\n" in mlflow("get", "--name", name)
    assert f"'name': '{name}'" in mlflow("list")
    (tmp_path / "in.json").write_text('{"any key": {"INPUT0": [[1, 2, 3, 4]]}}')
    assert (
        mlflow("predict", "--name", name, "-I", tmp_path / "in.json")
        == '{"outputs":{"OUTPUT0":[[3.0,6.0,9.0,12.0]]}}\n'
    )
    mlflow("delete", "--name", name)
    assert not (triton.repository / name).exists()
    shown = mlflow("help")
    assert all(f"\n  {option} " in shown for option in Options.model_fields)


@pytest.mark.parametrize("bad", ["", "  ", None, "a/b", "..", "../x", ".", "a\\b"])
def test_bad_names_are_refused_before_the_uri_is_read(client, bad):
    empty = "Model name cannot be empty. Please enter a valid name to deploy."
    said = f"Path traversal is not allowed in model's name: {bad}" if bad and bad.strip() else empty
    for call in (client.create_deployment, client.update_deployment, lambda each, _: client.delete_deployment(each)):
        with pytest.raises(MlflowException, match=f"^{re.escape(said)}$"):
            call(bad, "models:/nothing/1")


@pytest.mark.parametrize("odd", ["...", "..my_model", "model..1"])
def test_names_with_dots(client, tmp_path, odd):
    client.create_deployment(odd, save_onnx(tmp_path, scale_graph(1)))
    assert_same(client.predict(odd, X)["outputs"]["OUTPUT0"], X)
    client.delete_deployment(odd)


def test_a_rival_plugin_is_named(tmp_path):
    files = {
        "METADATA": "Metadata-Version: 2.1\nName: other-triton\nVersion: 1\n",
        "entry_points.txt": "[mlflow.deployments]\ntriton = other.deployments\n",
    }
    write_files(tmp_path / "other_triton-1.dist-info", files)
    said = command("mlflow-triton", "server", "status", env={"PYTHONPATH": str(tmp_path)}).stderr
    assert "other-triton also claims the target 'triton'" in said


def test_importing_the_plugin_loads_nothing_heavy():
    script = (
        "import sys, mlflow.deployments; before = set(sys.modules); mlflow.deployments.get_deploy_client('triton');"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = set(command("python", "-c", script).stdout.split())
    assert "mlflow_triton" in loaded
    assert not loaded & {"boto3", "botocore", "grpc", "tritonclient", "onnx", "onnxruntime", "PIL", "fastapi", "gevent"}
