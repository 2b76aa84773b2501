"""Every failure is an MlflowException with the fitting code and a remedy."""

import pickle
import traceback

import pytest
from mlflow.deployments import get_deploy_client
from mlflow.exceptions import MlflowException
from support.forks import cli
from support.models import X, register, save_bundle, save_onnx, scale_config, scale_graph
from support.servers import environment, free_port

from mlflow_triton.errors import LoadFailed

pytestmark = pytest.mark.core


def fails(code, said, call, *arguments, **options):
    with pytest.raises(MlflowException, match=said) as caught:
        call(*arguments, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is caught.type
    assert copy.error_code == code
    assert str(copy) == str(caught.value)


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


@pytest.mark.parametrize(
    "uri",
    ["models:/nothing/1", "models:/{}/9", "models:/{}@nobody", "models:/{}/Production", "/no/folder", "runs:/0/model"],
)
def test_an_unknown_model(client, name, model, uri):
    register(model, name)
    fails("RESOURCE_DOES_NOT_EXIST", "model", client.create_deployment, name, uri.format(name))


def test_a_folder_that_is_no_model(client, name, tmp_path):
    fails("INVALID_PARAMETER_VALUE", "no MLmodel", client.create_deployment, name, str(tmp_path))


def test_a_flavor_that_the_model_lacks(client, name, model):
    fails("INVALID_PARAMETER_VALUE", "cannot be deployed as 'triton'", client.create_deployment, name, model, "triton")


def test_an_unknown_deployment(client, name, model):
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
        ({"max_queue_delay_us": 5}, "needs dynamic batching"),
        ({"config": "/no/config.pbtxt"}, "not a file"),
    ],
)
def test_bad_options(client, name, model, config, said):
    fails("INVALID_PARAMETER_VALUE", said, client.create_deployment, name, model, config=config)


@pytest.mark.parametrize("bad", ["two words", "a;b", "é", "x" * 129])
def test_names_that_triton_cannot_load(client, model, bad):
    fails("INVALID_PARAMETER_VALUE", "cannot name a model", client.create_deployment, bad, model)


@pytest.mark.slow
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
