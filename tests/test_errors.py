"""Every failure is an MlflowException with the fitting code and a remedy."""

import pickle
import traceback

import pytest
from mlflow.deployments import get_deploy_client
from mlflow.exceptions import MlflowException
from support.forks import cli
from support.models import X, register, save_bundle, save_onnx, scale_config, scale_graph
from support.servers import environment, free_port

from mlflow_triton import sources
from mlflow_triton.deployments import TritonPlugin
from mlflow_triton.errors import LoadFailed, TritonError
from mlflow_triton.transports.addresses import parse_target

pytestmark = pytest.mark.core


def fails(code, said, call, *arguments, **options):
    with pytest.raises(MlflowException, match=said) as caught:
        call(*arguments, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.error_code, str(copy)) == (caught.type, code, str(caught.value))


@pytest.fixture
def model(tmp_path):
    return save_onnx(tmp_path, scale_graph(1))


def test_the_server_is_down(tmp_path, model):
    (tmp_path / "repository").mkdir()
    with environment(TRITON_MODEL_REPO=str(tmp_path / "repository")):
        client = get_deploy_client(f"triton://me:hunter2@127.0.0.1:{free_port()}")
    for call, arguments in (
        (client.create_deployment, ("m", model)),
        (client.predict, ("m", X)),
        (client.list_deployments, ()),
    ):
        fails(
            "TEMPORARILY_UNAVAILABLE",
            r"^Cannot reach Triton at http://127\.0\.0\.1:\d+ \(Connection refused",
            call,
            *arguments,
        )
    assert not list((tmp_path / "repository").iterdir())


def test_no_repository(triton, model):
    client = get_deploy_client(f"triton://{triton.address}")
    fails("INVALID_STATE", "TRITON_MODEL_REPO.*triton:/local", client.create_deployment, "m", model)


def test_a_repository_that_the_server_does_not_see(triton, tmp_path, model):
    (tmp_path / "elsewhere").mkdir()
    with environment(TRITON_MODEL_REPO=str(tmp_path / "elsewhere")):
        client = get_deploy_client(f"triton://{triton.address}")
    fails("INVALID_STATE", "does not see the repository", client.create_deployment, "unseen", model)
    assert not list((tmp_path / "elsewhere").iterdir())


def test_unknown_models(client, name, model, tmp_path):
    register(model, name)
    for uri in (
        "models:/nothing/1",
        f"models:/{name}/9",
        f"models:/{name}@nobody",
        f"models:/{name}/Production",
        "/no/folder",
        "runs:/0/model",
    ):
        fails("RESOURCE_DOES_NOT_EXIST", "model", client.create_deployment, name, uri)
    fails("INVALID_PARAMETER_VALUE", "no MLmodel", client.create_deployment, name, str(tmp_path))
    fails("INVALID_PARAMETER_VALUE", "cannot be deployed as 'triton'", client.create_deployment, name, model, "triton")
    fails("RESOURCE_DOES_NOT_EXIST", "unknown model", client.predict, name, X)
    fails("RESOURCE_DOES_NOT_EXIST", "no deployment", client.update_deployment, name, model)


def test_a_missing_backend(client, triton, name, tmp_path):
    path = save_bundle(tmp_path, {"config.pbtxt": scale_config(backend="fil"), "1/xgboost.json": "{}"})
    fails("INVALID_STATE", "has no 'fil' backend", client.create_deployment, name, path)
    assert triton.ready()


def test_a_model_cannot_name_a_file_of_ours(client, name, tmp_path):
    path = save_onnx(tmp_path, scale_graph(1), metadata={"triton_options": {"config": __file__}})
    fails("INVALID_PARAMETER_VALUE", "metadata sets \\['config'\\]", client.create_deployment, name, path)


def test_a_second_create(client, name, model):
    client.create_deployment(name, model)
    fails("RESOURCE_ALREADY_EXISTS", "Update it", client.create_deployment, name, model)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"instance": 2}, "The nearest is 'instances'"),
        ({"instances": "two"}, "instances='two'"),
        ({"device": "tpu"}, "'auto', 'cpu' or 'gpu'"),
        ({"max_queue_size": 5}, "need dynamic batching"),
        ({"config": "/no/config.pbtxt"}, "not a file"),
    ],
)
def test_bad_options(client, name, model, config, said):
    fails("INVALID_PARAMETER_VALUE", said, client.create_deployment, name, model, config=config)


@pytest.mark.parametrize("bad", ["two words", "a;b", "é", "x" * 129])
def test_names_that_triton_cannot_load(client, model, bad):
    fails("INVALID_PARAMETER_VALUE", "cannot name a model", client.create_deployment, bad, model)


@pytest.mark.parametrize("address", ["ftp://host", "host:port", "a b:80", "vertex://projects/p", "me:hunter2@host:x"])
def test_bad_addresses(address):
    fails(
        "INVALID_PARAMETER_VALUE", "^(?!.*hunter2).*is not a server address", get_deploy_client, f"triton://{address}"
    )


@pytest.mark.parametrize(
    "target",
    [
        "triton://me:hun,ter@host",
        "triton://me:4711,ter@host:8000",
        "triton://me:hun@x,ter@host",
        "triton://me:hun,ter:x@host",
        "triton://me:4711/ter@host",
        "triton://me:4711?ter@host",
        "triton://me:hun#ter@host",
        "triton:me:hunter@host",
    ],
)
def test_no_part_of_a_password_reaches_an_error(target):
    fails("INVALID_PARAMETER_VALUE", "^'host(:8000)?' is not a", TritonPlugin, target)


@pytest.mark.parametrize(
    "uri",
    [
        "abfss://models@account.dfs.core.windows.net/m",
        "wasbs://models@account.blob.core.windows.net/m",
        "models://scope:key@databricks/m/3",
        "runs://profile@databricks/1234/model",
        "sftp://me@host/m",
        "http://host:5000/models/m@champion",
    ],
)
def test_a_uri_without_a_secret_is_stored_whole(uri):
    assert sources.public(uri) == uri


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:hunter2@host/m", "sftp://***@host/m"),
        ("at https://hunter2@host/m.", "at https://***@host/m."),
        ("jdbc:sqlserver://h;password=hunter2;a=b", "jdbc:sqlserver://h;password=***;a=b"),
        ("https://h/#access_token=hunter2", "https://h/#access_token=***"),
        ("ftp://me:hun/ter2@host/m", "ftp://***@host/m"),
        ("https://host/m?sv=1&sig=hunter2&X-Amz-Signature=hunter2", "https://host/m?sv=1&sig=***&X-Amz-Signature=***"),
        ("a\x1b]0;title\x07\x9b2J\rb\r\n\tc", "a\\x1b]0;title\\x07\\x9b2J\\rb\n\tc"),
    ],
)
def test_an_error_holds_no_secret_and_no_terminal_escape(text, shown):
    assert TritonError(text).message == shown


@pytest.mark.parametrize(
    "text", ["unable to find backend library", "failed to poll", "The model cannot be batched: its rows"]
)
def test_a_models_words_do_not_decide_why_its_load_failed(client, name, tmp_path, text):
    files = {"config.pbtxt": scale_config(backend="python"), "1/model.py": f"raise ValueError({text!r})"}
    with pytest.raises(LoadFailed, match=text) as caught:
        client.create_deployment(name, save_bundle(tmp_path, files))
    assert caught.type is LoadFailed
    assert "refused its config" not in caught.value.message


def test_no_cause_in_a_traceback_holds_a_password(client, name):
    uri = "://".join(["unknown", "me:hunter2@127.0.0.1/model"])
    with pytest.raises(MlflowException) as caught:
        client.create_deployment(name, uri)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("addresses", ["tok@a:8000,tok@b:8000", "a:8000,me:pw@b:8000", "a:8000/@team,b:8000/@team"])
def test_an_at_sign_that_is_no_password_is_taken(addresses):
    assert [each.host for each in parse_target(f"triton://{addresses}", "")] == ["a", "b"]


def test_mlflows_own_errors_lose_their_password_too(tmp_path, monkeypatch):
    variables = {
        "MLFLOW_TRACKING_URI": f"http://me:hunter2@127.0.0.1:{free_port()}",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    (tmp_path / "config.pbtxt").write_text(scale_config())
    said = cli("mlflow-triton", "publish", tmp_path, env=variables, check=False).stderr
    assert "http://***@127.0.0.1" in said
    assert "hunter2" not in said


@pytest.mark.parametrize("target", ["triton:/prod:8000", "triton://prod:8000"])
def test_the_target_that_other_processes_get_names_the_same_server(target):
    assert TritonPlugin(target).portable_target() == "triton://prod:8000"
