"""Where a deployed model's traces go."""

import contextlib
import logging
import os
from pathlib import Path

import mlflow
import psutil
import pytest
from support.agents import save_agent
from support.models import THIS_PYTHON, save_pyfunc
from support.registry import mlflow_server
from support.servers import Triton, environment, eventually, free_port

from mlflow_triton.runtime.host.processes import with_own_variables
from mlflow_triton.runtime.worker.destinations import choose as choose_destination

pytestmark = [pytest.mark.core, pytest.mark.slow]

TRACED = "@mlflow.trace\n    def predict(self, context, model_input, params=None):"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has no tracking URI of its own."""
    folder = tmp_path_factory.mktemp("tracing")
    server = Triton(folder / "repository", env={"MLFLOW_TRACKING_URI": "", "MLFLOW_EXPERIMENT_ID": ""})
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            stack.enter_context(server)
        yield server


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return save_pyfunc(tmp_path_factory.mktemp("traced"), "return model_input", head=TRACED, input_example="example")


def logged_to(client, experiment, path):
    run = client.create_run(experiment).info
    client.log_artifacts(run.run_id, path, "model")
    return f"runs:/{run.run_id}/model"


def tags_in(client, experiment):
    return [trace.info.tags for trace in client.search_traces([experiment])]


def test_they_reach_the_experiment_that_the_model_came_from_by_its_delete(server, registry, traced, name, tmp_path):
    experiment = registry.create_experiment(name, str(tmp_path))
    client = server.client()
    # MLflow would hold them for a minute, so only the flush can have sent them.
    options = {**THIS_PYTHON, "env_vars": "MLFLOW_ASYNC_TRACE_LOGGING_MAX_INTERVAL_MILLIS=60000"}
    release = client.create_deployment(name, logged_to(registry, experiment, traced), config=options)["release"]
    for number in range(20):
        client.predict(name, "text", request_id=f"request-{number}")
    client.delete_deployment(name)
    tags = tags_in(registry, experiment)
    assert sorted(each["mlflow_triton.request_id"] for each in tags) == sorted(f"request-{n}" for n in range(20))
    assert {(each["mlflow_triton.deployment"], each["mlflow_triton.release"]) for each in tags} == {(name, release)}


def test_a_model_answers_while_its_tracking_server_is_down(server, traced, name, tmp_path, caplog):
    client, port = server.client(), free_port()
    variables = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}", "MLFLOW_EXPERIMENT_NAME": "served"}
    client.create_deployment(name, traced, config={**THIS_PYTHON, "env_vars": variables})
    assert f"{name}: Traces are lost until the worker can open their experiment" in caplog.text

    def answers():
        return client.predict(name, "text", timeout=30)["predictions"].values.tolist() == [["text"]]

    def is_traced():
        experiment = tracking.client.get_experiment_by_name("served")
        return answers() and experiment and tags_in(tracking.client, experiment.experiment_id)

    assert answers()
    with mlflow_server(tmp_path, port) as tracking, environment(MLFLOW_TRACKING_URI=tracking.url):
        eventually(is_traced)
    assert answers()


@pytest.mark.extended
def test_a_deployment_names_another_server_and_a_stream_is_traced(server, registry, name, tmp_path, caplog):
    uri = logged_to(registry, registry.create_experiment(name, str(tmp_path)), save_agent(tmp_path, "responses_agent"))
    with mlflow_server(tmp_path) as other, caplog.at_level(logging.INFO, "mlflow_triton"):
        client = server.client()
        variables = {"MLFLOW_TRACKING_URI": other.url, "MLFLOW_EXPERIMENT_NAME": "served"}
        client.create_deployment(name, uri, config={**THIS_PYTHON, "env_vars": variables})
        assert f"Any traces go to {other.url}, into the experiment served." in caplog.text
        list(client.predict_stream(name, {"input": [{"role": "user", "content": "hi"}]}, request_id="streamed"))
        client.delete_deployment(name)
        (trace,) = other.client.search_traces([other.client.get_experiment_by_name("served").experiment_id])
    assert trace.info.client_request_id == "streamed"


def test_with_nowhere_to_send_them_tracing_is_off_and_create_says_so(server, traced, name, caplog):
    client = server.client()
    with caplog.at_level(logging.INFO, "mlflow_triton"):
        client.create_deployment(name, traced, config=THIS_PYTHON)
    assert f"{name}: Tracing is off." in caplog.text
    client.predict(name, "text")
    client.delete_deployment(name)
    folder = Path(psutil.Process(server.process.pid).cwd())
    # MLflow 2 makes an empty mlruns whenever it opens a database.
    assert [*folder.glob("mlflow.db"), *folder.glob("mlruns/*")] == []


@pytest.mark.parametrize("uri", ["http://127.0.0.1:{port}", "sqlite:///{folder}/missing.db"])
def test_a_tracking_server_that_cannot_be_reached_is_not_used(uri, tmp_path):
    uri = uri.format(port=free_port(), folder=tmp_path)
    with environment():
        before = mlflow.get_tracking_uri()
        problem = choose_destination(
            {"env_vars": {}, "secrets": {}, "origin": {"tracking_uri": uri, "experiment_id": "0"}}
        )
        assert mlflow.get_tracking_uri() == before
    assert problem.startswith(f"The server cannot reach {uri}, where the model came from")
    assert list(tmp_path.iterdir()) == []


SERVERS_OWN = {"MLFLOW_TRACKING_URI": "http://127.0.0.1:1", "MLFLOW_TRACKING_PASSWORD": "the server's"}


@pytest.fixture
def manifest(tmp_path):
    return {"env_vars": {}, "secrets": {}, "origin": {"tracking_uri": str(tmp_path), "experiment_id": "0"}}


def test_the_servers_credentials_go_to_no_other_tracking_server(manifest):
    with environment(**SERVERS_OWN):
        assert "the server's credentials are for http://127.0.0.1:1" in choose_destination(manifest)
        assert os.environ.items() >= SERVERS_OWN.items()
    for own in ({"MLFLOW_TRACKING_TOKEN": "the deployment's"}, {"MLFLOW_TRACKING_URI": "http://127.0.0.1:2"}):
        assert with_own_variables(SERVERS_OWN, own) == {"MLFLOW_TRACKING_URI": "http://127.0.0.1:1", **own}
    assert "MLFLOW_TRACKING_PASSWORD" in with_own_variables(SERVERS_OWN, {"MLFLOW_TRACKING_URI": "http://127.0.0.1:1/"})


def test_a_deployments_credentials_stay_with_its_origin_while_that_is_down(manifest):
    origin = {"tracking_uri": f"http://127.0.0.1:{free_port()}", "experiment_id": "0"}
    with environment(MLFLOW_TRACKING_URI="http://127.0.0.1:1", MLFLOW_TRACKING_TOKEN="the deployment's"):
        assert choose_destination({**manifest, "origin": origin, "secrets": {"MLFLOW_TRACKING_TOKEN": "env:X"}}) == ""
        assert os.environ["MLFLOW_TRACKING_URI"] == origin["tracking_uri"]


def test_a_model_keeps_the_servers_registry(manifest):
    with environment(MLFLOW_TRACKING_URI="http://127.0.0.1:1"):
        os.environ.pop("MLFLOW_REGISTRY_URI", None)
        assert choose_destination(manifest) == ""
        assert os.environ["MLFLOW_REGISTRY_URI"] == "http://127.0.0.1:1"


def test_a_destination_that_is_a_secret_is_not_told(server, traced, name, tmp_path, caplog):
    (tmp_path / "uri").write_text(f"http://127.0.0.1:{free_port()}/a-key-in-the-path")
    with caplog.at_level(logging.INFO, "mlflow_triton"):
        options = {**THIS_PYTHON, "secrets": f"MLFLOW_TRACKING_URI=file:{tmp_path}/uri"}
        server.client().create_deployment(name, traced, config=options)
    assert "Any traces go to ***" in caplog.text
    assert "a-key-in-the-path" not in caplog.text + server.log.read_text()
