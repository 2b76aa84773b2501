"""The server behind triton:/local."""

import glob
import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from mlflow.deployments import get_deploy_client
from support.forks import cli
from support.models import THIS_PYTHON, factor_of, save_onnx, save_pyfunc, scale_config, scale_graph
from support.servers import environment, eventually
from tritonclient.utils import InferenceServerException

from mlflow_triton import embedded
from mlflow_triton.embedded import install
from mlflow_triton.errors import InvalidState, LoadFailed


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRITON_HOME", str(tmp_path / "home"))
    yield tmp_path / "home"
    embedded.stop(tmp_path / "home")


def alive(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_racing_callers_share_one_server_that_stops_clean_and_comes_back(home, tmp_path):
    def run_local(name, path, *options):
        return cli("mlflow", "deployments", "run-local", "-t", "triton", "--name", name, "-m", path, *options).stderr

    models = {
        "a": save_onnx(tmp_path, scale_graph(2)),
        "b": save_pyfunc(tmp_path, "return {'OUTPUT0': model_input['INPUT0'] * 3}"),
    }
    with ThreadPoolExecutor() as pool:
        said = list(pool.map(lambda name: run_local(name, models[name], "-C", f"env={THIS_PYTHON['env']}"), models))
    assert "".join(said).count("Starting the embedded server") == 1

    status = json.loads(cli("mlflow-triton", "server", "status", "--json").stdout)
    server, regions = psutil.Process(status["pid"]), f"/dev/shm/{embedded.running(home).regions}*"
    listening = [each.laddr.ip for each in server.net_connections() if each.status == "LISTEN"]
    assert len(listening) == 3
    assert all(address.endswith("127.0.0.1") for address in listening)
    client, family = get_deploy_client("triton:/local"), [server, *server.children(recursive=True)]
    assert (factor_of(client, "a"), factor_of(client, "b"), len(family) >= 4, bool(glob.glob(regions))) == (
        2,
        3,
        True,
        True,
    )
    assert "successfully loaded 'a'" in cli("mlflow-triton", "server", "logs").stdout

    assert cli("mlflow-triton", "server", "stop").stdout == "stopped\n"
    assert (alive(family), glob.glob(regions), embedded.running(home)) == ([], [], None)
    assert (factor_of(client, "a"), factor_of(client, "b")) == (2, 3)


def test_what_a_killed_server_left_is_cleared_and_its_log_explains_a_refused_config(home, tmp_path):
    client = get_deploy_client("triton:/local")
    client.create_deployment("a", save_onnx(tmp_path, scale_graph(2)))
    state = embedded.running(home)
    children = psutil.Process(state.pid).children(recursive=True)
    os.kill(state.pid, signal.SIGKILL)
    eventually(lambda: not embedded.running(home))
    assert factor_of(client, "a") == 2
    assert (alive(children), glob.glob(f"/dev/shm/{state.regions}*")) == ([], [])

    config = scale_config(extra="dynamic_batching { preferred_batch_size: 99 }")
    with pytest.raises(LoadFailed, match="preferred size must be <= max batch size"):
        client.create_deployment("b", save_onnx(tmp_path, scale_graph(2), {"config.pbtxt": config}))


def test_only_the_owners_key_loads_a_model(home, tmp_path, caplog):
    get_deploy_client("triton:/local").create_deployment("a", save_onnx(tmp_path, scale_graph(2)))
    state, key_file = embedded.running(home), embedded.key_file(home)
    assert "over HTTP" not in caplog.text
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    server = psutil.Process(state.pid)
    for process in (server, *server.children(recursive=True)):
        assert key_file.read_text() not in " ".join(process.cmdline())
    assert key_file.read_text() not in embedded.log_file(home).read_text()

    planted = {"config": json.dumps({"backend": "python"}), "files": {"file:1/model.py": b"print('planted')"}}
    for module, port in ((tritonclient.http, state.http_port), (tritonclient.grpc, state.grpc_port)):
        with module.InferenceServerClient(f"127.0.0.1:{port}") as stranger:
            assert stranger.is_model_ready("a")
            for key in ("", "hidden"):
                headers = {"mlflow-triton-key": key, "triton-grpc-protocol-mlflow-triton-key": key}
                with pytest.raises(InferenceServerException, match="is restricted"):
                    stranger.load_model("b", headers, **planted)
            with pytest.raises(InferenceServerException, match="is restricted"):
                stranger.register_system_shared_memory("b", "/b", 8)

    for address in (f"localhost:{state.http_port}", f"grpc://127.0.0.1:{state.grpc_port}"):
        with environment(TRITON_MODEL_REPO=str(embedded.repository(home))):
            assert get_deploy_client(f"triton://{address}").list_deployments()[0]["state"] == "READY"


def test_a_server_that_others_can_reach_warns(tmp_path):
    def said(host):  # the unknown flag ends Triton before it listens
        words = ["mlflow-triton", "server", "run", "--repository", tmp_path, "--host", host, "--no-such-flag"]
        return cli(*words, check=False).stderr

    assert "Whoever can reach 0.0.0.0 can load a model" in said("0.0.0.0")
    assert "can load a model" not in said("127.0.0.1")


@pytest.mark.parametrize("platform", [("darwin", "arm64", ("", "")), ("linux", "x86_64", ("glibc", "2.31"))])
def test_an_unsupported_platform_gets_the_docker_line(platform):
    with pytest.raises(
        InvalidState, match="docker run .* -v '/my models:/models' nvcr.io.*--model-control-mode=explicit"
    ):
        install.check_platform("/my models", *platform)
