"""The server behind triton:/local."""

import contextlib
import glob
import importlib
import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from mlflow.deployments import get_deploy_client
from support.forks import cli
from support.models import THIS_PYTHON, factor_of, save_onnx, scale_config, scale_graph, scaler
from support.servers import environment, eventually
from tritonclient.utils import InferenceServerException

from mlflow_triton import embedded
from mlflow_triton.embedded import install
from mlflow_triton.errors import InvalidState, LoadFailed


@contextlib.contextmanager
def own_home(folder):
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("MLFLOW_TRITON_HOME", str(folder))
        try:
            yield folder
        finally:
            embedded.stop(folder)


def family_of(state):
    server = psutil.Process(state.pid)
    return [server, *server.children(recursive=True)]


def alive(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def regions_of(state):
    return glob.glob(f"/dev/shm/{state.regions}*")


class TestARunningServer:
    @pytest.fixture(scope="class")
    @classmethod
    def home(cls, tmp_path_factory):
        with own_home(tmp_path_factory.mktemp("home")) as folder:
            yield folder

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def said(cls, home, tmp_path_factory):
        """What two commands wrote that raced to start it, and to deploy `a` and `b`."""
        folder = tmp_path_factory.mktemp("models")
        models = {"a": scaler(folder, "onnx", 2)[0], "b": scaler(folder, "pyfunc", 3)[0]}

        def run_local(name):
            words = ["run-local", "-t", "triton", "--name", name, "-m", models[name], "-C", f"env={THIS_PYTHON['env']}"]
            return cli("mlflow", "deployments", *words).stderr

        with ThreadPoolExecutor() as pool:
            return "".join(pool.map(run_local, models))

    @pytest.fixture
    def state(self, home):
        return embedded.ensure_running(home)

    @pytest.fixture(params=["http", "grpc"])
    def keyless(self, request, state):
        """NVIDIA's client, which does not know the key."""
        module = importlib.import_module(f"tritonclient.{request.param}")
        with module.InferenceServerClient(f"127.0.0.1:{getattr(state, f'{request.param}_port')}") as client:
            yield client

    def test_racing_callers_start_one_server(self, said):
        assert said.count("Starting the embedded server") == 1

    @pytest.mark.parametrize(("model", "factor"), [("a", 2), ("b", 3)])
    def test_it_serves_the_model_of_each(self, model, factor):
        assert factor_of(get_deploy_client("triton:/local"), model) == factor

    def test_loads_go_over_grpc(self, said):
        assert "over HTTP" not in said

    def test_it_listens_on_loopback_alone(self, state):
        sockets = psutil.Process(state.pid).net_connections()
        listening = [each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"]
        assert listening == ["127.0.0.1"] * 3

    def test_status_names_its_process(self, state):
        assert json.loads(cli("mlflow-triton", "server", "status", "--json").stdout)["pid"] == state.pid

    def test_logs_shows_its_log(self):
        assert "successfully loaded 'a'" in cli("mlflow-triton", "server", "logs").stdout

    def test_its_log_explains_a_refused_config(self, tmp_path):
        config = scale_config(extra="dynamic_batching { preferred_batch_size: 99 }")
        model = save_onnx(tmp_path, scale_graph(2), {"config.pbtxt": config})
        with pytest.raises(LoadFailed, match="preferred size must be <= max batch size"):
            get_deploy_client("triton:/local").create_deployment("refused", model)

    def test_only_its_owner_can_read_the_key(self, home):
        assert stat.S_IMODE(embedded.key_file(home).stat().st_mode) == 0o600

    def test_the_key_is_on_no_command_line(self, home, state):
        words = [word for process in alive(family_of(state)) for word in process.cmdline()]
        assert embedded.key_file(home).read_text() not in " ".join(words)

    def test_the_key_is_not_in_the_log(self, home):
        assert embedded.key_file(home).read_text() not in embedded.log_file(home).read_text()

    def test_asking_about_a_model_needs_no_key(self, keyless):
        assert keyless.is_model_ready("a")

    @pytest.mark.parametrize("key", ["", "hidden"])
    def test_a_load_needs_the_key(self, keyless, key):
        headers = {"mlflow-triton-key": key, "triton-grpc-protocol-mlflow-triton-key": key}
        with pytest.raises(InferenceServerException, match="is restricted"):
            keyless.load_model(
                "c", headers, config=json.dumps({"backend": "python"}), files={"file:1/model.py": b"pass"}
            )

    def test_shared_memory_needs_the_key(self, keyless):
        with pytest.raises(InferenceServerException, match="is restricted"):
            keyless.register_system_shared_memory("c", "/c", 8)

    @pytest.mark.parametrize("address", ["localhost:{0.http_port}", "grpc://127.0.0.1:{0.grpc_port}"])
    def test_its_owner_has_the_key_by_its_address_too(self, home, state, address):
        with environment(TRITON_MODEL_REPO=str(embedded.repository(home))):
            assert get_deploy_client(f"triton://{address.format(state)}").list_deployments()[0]["state"] == "READY"

    def test_closing_a_client_leaves_it_running(self, home, state):
        with get_deploy_client("triton:/local") as client:
            factor_of(client, "a")
        assert embedded.running(home) == state


@pytest.mark.slow
class TestTheEndOfAServer:
    @pytest.fixture(scope="class")
    @classmethod
    def home(cls, tmp_path_factory):
        with own_home(tmp_path_factory.mktemp("home")) as folder:
            model, options = scaler(tmp_path_factory.mktemp("model"), "pyfunc", 2)
            get_deploy_client("triton:/local").create_deployment("a", model, config=options)
            yield folder

    @pytest.fixture(scope="class", params=["stopped", pytest.param("killed", marks=pytest.mark.extended)])
    @classmethod
    def ended(cls, request, home):
        """A client that has called the server, and what was left of the server after it ended and was cleared."""
        client = get_deploy_client("triton:/local")
        factor_of(client, "a")
        state = embedded.running(home)
        family = family_of(state)
        assert len(family) >= 3  # Triton, its Python process and the worker
        assert regions_of(state)
        if request.param == "stopped":
            assert cli("mlflow-triton", "server", "stop").stdout == "stopped\n"
            assert embedded.running(home) is None
        else:
            os.kill(state.pid, signal.SIGKILL)
            eventually(lambda: not embedded.running(home))
            factor_of(client, "a")  # the next start clears up
        return SimpleNamespace(client=client, processes=alive(family), regions=regions_of(state))

    def test_no_process_is_left(self, ended):
        assert ended.processes == []

    def test_no_shared_memory_is_left(self, ended):
        assert ended.regions == []

    def test_a_call_brings_it_back_with_its_models(self, ended):
        assert factor_of(ended.client, "a") == 2


def test_it_inherits_the_users_variables_and_not_the_defaults_of_the_command_that_starts_it(tmp_path):
    file = tmp_path / "sync.yaml"
    file.write_text("target: triton:/local\ndeployments: {}")
    with own_home(tmp_path / "home") as home:
        cli("mlflow-triton", "sync", file, "--once", env={"MLFLOW_HTTP_REQUEST_TIMEOUT": "7"})
        inherited = psutil.Process(embedded.running(home).pid).environ()
    assert inherited["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "7"
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in inherited


@pytest.mark.parametrize(("host", "warnings"), [("0.0.0.0", 1), ("127.0.0.1", 0)])
def test_only_a_server_that_others_can_reach_warns(tmp_path, host, warnings):
    # The unknown flag ends Triton before it listens.
    words = ["mlflow-triton", "server", "run", "--repository", tmp_path, "--host", host, "--no-such-flag"]
    assert cli(*words, check=False).stderr.count(f"Whoever can reach {host} can load a model") == warnings


@pytest.mark.extended
def test_the_install_says_what_it_does_in_its_own_words(tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setenv("MLFLOW_TRITON_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    with caplog.at_level("INFO", "mlflow_triton"):
        assert install.ensure("").binary.is_file()
    assert caplog.messages[0] == "Installing the Triton server (about 80 MB, once)."
    assert " of 3)" in caplog.text
    assert "nvidia-pytriton" not in capfd.readouterr().err


def test_a_failed_install_gives_its_reason_and_a_remedy(tmp_path, monkeypatch):
    for variable in list(os.environ):
        if variable.startswith(("UV_", "PIP_")):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("MLFLOW_TRITON_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    with pytest.raises(InvalidState) as caught:
        install.ensure("")
    what, reason, remedy = caught.value.message.splitlines()
    assert what == "The embedded server could not be installed. Could not install NumPy and onnxruntime:"
    assert "not found in the cache" in reason
    assert remedy == "Check the network and pip's index settings."


@pytest.mark.parametrize("platform", [("darwin", "arm64", ("", "")), ("linux", "x86_64", ("glibc", "2.31"))])
def test_an_unsupported_platform_gets_the_docker_line(platform):
    line = "docker run .* -v '/my models:/models' nvcr.io.*--model-control-mode=explicit"
    with pytest.raises(InvalidState, match=line):
        install.check_platform("/my models", *platform)


def test_the_docker_line_for_a_bucket_passes_the_credentials_on():
    with pytest.raises(InvalidState, match="docker run .* -e AWS_SECRET_ACCESS_KEY .*--model-repository=s3://b/models"):
        install.check_platform("s3://b/models", "darwin", "arm64", ("", ""))
