"""What scripts written for NVIDIA's plugin rely on."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from support.forks import cli
from support.models import X, assert_same, register, save_onnx, scale_config, scale_graph, write_files
from support.servers import command
from support.stores import unused_name

from mlflow_triton.options import FIELDS

pytestmark = [pytest.mark.core, pytest.mark.any_server]


class TestPythonCalls:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, client, triton, tmp_path_factory):
        """A deployment, and the four keys that NVIDIA's plugin would record for it."""
        name = unused_name()
        register(save_onnx(tmp_path_factory.mktemp("model"), scale_graph(2)), name)
        uri = f"models:/{name}/latest"
        folder = triton.repository / name
        created = client.create_deployment(name, uri, flavor="onnx", config={"version": 1})
        record = {"name": name, "triton_model_path": str(folder), "mlflow_model_uri": uri, "flavor": "onnx"}
        row = {"name": name, "version": "1", "state": "READY", **record}
        return SimpleNamespace(name=name, folder=folder, created=created, record=record, row=row)

    def test_create_returns_the_name_and_the_flavor(self, model):
        assert model.created["name"] == model.name
        assert model.created["flavor"] == "onnx"

    def test_get_starts_with_the_same_keys(self, client, model):
        assert_starts_with(client.get_deployment(model.name), model.row)

    def test_list_has_the_same_row_and_no_folder_without_a_record(self, client, triton, model):
        write_files(triton.repository / f"{model.name}_foreign", {"config.pbtxt": scale_config(), "1/model.onnx": b""})
        (row,) = (each for each in client.list_deployments() if each["name"].startswith(model.name))
        assert_starts_with(row, model.row)

    def test_the_record_starts_with_the_same_keys(self, model):
        assert_starts_with(json.loads((model.folder / "mlflow-meta.json").read_text()), model.record)

    @pytest.mark.parametrize("file", ["config.pbtxt", "1/model.onnx"])
    def test_the_files_are_in_the_same_places(self, model, file):
        assert (model.folder / file).is_file()

    def test_predict_takes_a_dict_and_returns_a_frame(self, client, model):
        result = client.predict(model.name, {"INPUT0": X})
        assert isinstance(result, pd.DataFrame)
        assert_same(result["outputs"]["OUTPUT0"], X * 2)

    def test_predict_takes_a_frame_as_df_and_returns_a_frame(self, client, model):
        result = client.predict(deployment_name=model.name, df=pd.DataFrame.from_dict({"inputs": {"INPUT0": X}}))
        assert isinstance(result, pd.DataFrame)
        assert_same(result["outputs"]["OUTPUT0"], X * 2)

    def test_update_returns_the_flavor(self, client, model):
        updated = client.update_deployment(model.name, model_uri=model.record["mlflow_model_uri"], flavor="onnx")
        assert updated["flavor"] == "onnx"


def assert_starts_with(got, expected):
    assert list(got.items())[: len(expected)] == list(expected.items())


def test_a_delete_of_nothing_succeeds(client, name):
    assert client.delete_deployment(name) is None


def test_get_of_nothing_raises_value_error(client, name):
    with pytest.raises(ValueError, match="no deployment"):
        client.get_deployment(name)


class TestMlflowCommands:
    @pytest.fixture(scope="class")
    @classmethod
    def printed(cls, triton, tmp_path_factory):
        """What each of MLflow's commands prints, from a create to a delete."""
        folder = tmp_path_factory.mktemp("commands")
        name = unused_name()
        (folder / "in.json").write_text('{"any key": {"INPUT0": [[1, 2, 3, 4]]}}')

        def mlflow(verb, *rest):
            return cli("mlflow", "deployments", verb, "-t", "triton", *rest, env=triton.env).stdout

        printed = SimpleNamespace(name=name)
        printed.create = mlflow("create", "--name", name, "-m", save_onnx(folder, scale_graph(2)))
        tripling = save_onnx(folder, scale_graph(3))
        mlflow("update", "--name", name, "-m", tripling, "--flavor", "onnx", "-C", "instances=2")
        printed.get = mlflow("get", "--name", name)
        printed.list = mlflow("list")
        printed.predict = mlflow("predict", "--name", name, "-I", folder / "in.json")
        mlflow("delete", "--name", name)
        printed.help = mlflow("help")
        return printed

    def test_create_names_the_deployment(self, printed):
        assert f"onnx deployment {printed.name} is created" in printed.create

    def test_get_prints_the_state(self, printed):
        assert f"name: {printed.name}\nversion: 1\nstate: READY\n" in printed.get

    def test_list_names_the_deployment(self, printed):
        assert f"'name': '{printed.name}'" in printed.list

    def test_predict_prints_the_answer_of_the_updated_model(self, printed):
        assert printed.predict == '{"outputs":{"OUTPUT0":[[3.0,6.0,9.0,12.0]]}}\n'

    def test_delete_removes_the_folder(self, triton, printed):
        assert not (triton.repository / printed.name).exists()

    def test_help_lists_each_option(self, printed):
        assert [option for option in FIELDS if f"\n  {option} " not in printed.help] == []


@pytest.fixture(params=["create_deployment", "update_deployment", "delete_deployment"])
def change(request, client):
    """A call that takes a name. It would fail on its URI, if it got so far."""
    verb = getattr(client, request.param)
    return verb if request.param == "delete_deployment" else lambda name: verb(name, "models:/nothing/1")


@pytest.mark.parametrize("empty", ["", "  ", None])
def test_an_empty_name_is_refused_in_the_same_words(change, empty):
    with pytest.raises(MlflowException) as caught:
        change(empty)
    assert str(caught.value) == "Model name cannot be empty. Please enter a valid name to deploy."


@pytest.mark.parametrize("path", ["a/b", "..", "../x", ".", "a\\b"])
def test_a_path_is_refused_as_a_name_in_the_same_words(change, path):
    with pytest.raises(MlflowException) as caught:
        change(path)
    assert str(caught.value) == f"Path traversal is not allowed in model's name: {path}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "odd",
    [
        "...",
        pytest.param("..my_model", marks=pytest.mark.extended),
        pytest.param("model..1", marks=pytest.mark.extended),
    ],
)
def test_a_name_may_have_dots(client, tmp_path, odd):
    client.create_deployment(odd, save_onnx(tmp_path, scale_graph(1)))
    assert_same(client.predict(odd, X)["outputs"]["OUTPUT0"], X)
    client.delete_deployment(odd)


@pytest.mark.slow
def test_a_rival_plugin_is_named(tmp_path):
    files = {
        "METADATA": "Metadata-Version: 2.1\nName: other-triton\nVersion: 1\n",
        "entry_points.txt": "[mlflow.deployments]\ntriton = other.deployments\n",
    }
    write_files(tmp_path / "other_triton-1.dist-info", files)
    said = command("mlflow-triton", "server", "status", env={"PYTHONPATH": str(tmp_path)}).stderr
    assert "other-triton also claims the target 'triton'" in said


@pytest.mark.slow
def test_importing_the_plugin_loads_nothing_heavy():
    script = (
        "import sys, mlflow.deployments; before = set(sys.modules); mlflow.deployments.get_deploy_client('triton');"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = set(command("python", "-c", script).stdout.split())
    assert "mlflow_triton" in loaded
    assert not loaded & {"boto3", "botocore", "grpc", "tritonclient", "onnx", "onnxruntime", "PIL", "fastapi", "gevent"}
