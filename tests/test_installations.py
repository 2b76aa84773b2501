"""Servers as teams really run them: replicas, and the other control modes."""

import json

import pytest
from support.forks import cli
from support.models import factor_of, python_backend, register, save_bundle, scale_config, scaler
from support.monitoring import kill, stubs
from support.servers import Triton, environment, eventually, free_port, tree
from support.stores import Disk, traffic, unused_name

from mlflow_triton.errors import InvalidState, LoadFailed, NoModelControl, TimedOut, Unavailable


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    repository = tmp_path_factory.mktemp("replicated")
    with Triton(repository) as first, Triton(repository, env={"PICKY": "1"}) as second:
        yield first, second


def client_of(replicas):
    return replicas[0].client(",".join(server.address for server in replicas))


def factors(replicas, name):
    return [factor_of(server.client(), name) for server in replicas]


def run(replicas, addresses, *words):
    return cli("mlflow-triton", *words, "-t", f"triton://{','.join(addresses)}", env=replicas[0].env).stdout


@pytest.fixture(scope="module")
def updated(replicas, tmp_path_factory):
    """A deployment whose first release multiplied by 1, and whose second multiplies by 2."""
    folder = tmp_path_factory.mktemp("models")
    register(scaler(folder, "onnx", 1)[0], "replicated")
    client_of(replicas).create_deployment("m", "models:/replicated/latest")
    client_of(replicas).update_deployment("m", scaler(folder, "onnx", 2)[0])
    return "m"


@pytest.mark.slow
class TestReplicas:
    def test_an_update_reaches_all(self, replicas, updated):
        assert factors(replicas, updated) == [2, 2]

    def test_all_go_back_if_one_fails(self, replicas, updated, tmp_path):
        scaling = python_backend("outputs = {'OUTPUT0': inputs['INPUT0'] * 3}")
        code = f"import os; assert 'PICKY' not in os.environ\n{scaling}"
        picky = save_bundle(tmp_path, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})
        client = client_of(replicas)
        with traffic(client, updated), pytest.raises(LoadFailed, match=replicas[1].address):
            client.update_deployment(updated, picky)
        assert factors(replicas, updated) == [2, 2]


class TestAReplicaThatIsDown:
    @pytest.fixture
    def addresses(self, replicas):
        return [replicas[0].address, f"127.0.0.1:{free_port()}"]

    @pytest.fixture
    def client(self, replicas, addresses):
        return replicas[0].client(",".join(addresses))

    def test_the_deployment_is_degraded(self, client, updated):
        assert client.get_deployment(updated)["state"] == "DEGRADED"

    def test_status_shows_each_replica(self, replicas, addresses, updated):
        lines = run(replicas, addresses, "status", updated).splitlines()
        assert [line.split()[1] for line in lines] == ["STATE", "READY", "UNREACHABLE"]

    def test_calls_go_to_the_other(self, client, updated):
        assert [factor_of(client, updated) for _ in range(3)] == [2, 2, 2]

    def test_an_update_is_refused_before_anything_is_written(self, replicas, addresses, client, updated):
        store = Disk(replicas[0].repository)
        before = store.snapshot(updated)
        with pytest.raises(Unavailable, match=addresses[1]):
            client.update_deployment(updated, config={"instances": 2})
        assert store.snapshot(updated) == before


@pytest.mark.extended
class TestARollbackOfReplicas:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def said(cls, replicas, tmp_path_factory):
        folder = tmp_path_factory.mktemp("models")
        register(scaler(folder, "onnx", 1)[0], "rolled_back")
        client_of(replicas).create_deployment("back", "models:/rolled_back/latest")
        client_of(replicas).update_deployment("back", scaler(folder, "onnx", 2)[0])
        return run(replicas, [server.address for server in replicas], "rollback", "back")

    def test_it_names_the_release(self, said):
        assert said.startswith("back is at release r1-")

    def test_it_reaches_all(self, replicas):
        assert factors(replicas, "back") == [1, 1]

    def test_the_history_has_it_with_its_registry_version(self, replicas):
        live = json.loads(run(replicas, [server.address for server in replicas], "history", "back", "--json"))[0]
        assert live["action"] == "rollback"
        assert live["resolved_uri"] == "models:/rolled_back/1"
        assert live["model_version"] == "1"


@pytest.mark.slow
class TestPollMode:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with Triton(tmp_path_factory.mktemp("polled"), "--model-control-mode=poll", "--repository-poll-secs=1") as each:
            yield each

    @pytest.fixture
    def client(self, server):
        with environment(TRITON_CONTROL_MODE="poll"):
            return server.client()

    @pytest.fixture
    def deployed(self, server, tmp_path):
        """It is created by a client that has to find out by itself that the server polls."""
        name = unused_name()
        server.client().create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
        return name

    @pytest.mark.parametrize("kind", ["onnx", pytest.param("configured", marks=pytest.mark.extended)])
    def test_an_update_fails_no_request(self, client, deployed, kind, tmp_path):
        with traffic(client, deployed):
            client.update_deployment(deployed, scaler(tmp_path, kind, 2)[0])
        assert factor_of(client, deployed) == 2

    @pytest.mark.extended
    def test_a_config_that_was_written_by_hand_stays_as_it_is(self, server, client, deployed, tmp_path):
        client.update_deployment(deployed, scaler(tmp_path, "configured", 2)[0])
        assert (server.repository / deployed / "config.pbtxt").read_text() == scale_config()

    @pytest.mark.extended
    @pytest.mark.parametrize("kind", ["onnx", "configured"])
    def test_a_failed_update_changes_nothing(self, server, client, deployed, kind, tmp_path):
        client.update_deployment(deployed, scaler(tmp_path, kind, 2)[0])
        before = Disk(server.repository).snapshot(deployed)
        # While the old release serves, a polling server tells nobody that the new one has failed.
        with traffic(client, deployed), pytest.raises(TimedOut, match="did not pick up"):
            client.update_deployment(deployed, scaler(tmp_path, kind, None)[0], config={"timeout": 6})
        assert Disk(server.repository).snapshot(deployed) == before
        assert factor_of(client, deployed) == 2

    @pytest.mark.extended
    def test_a_rollback_fails_no_request(self, client, deployed, tmp_path):
        client.update_deployment(deployed, scaler(tmp_path, "configured", 2)[0])
        with traffic(client, deployed):
            client.rollback_deployment(deployed)
        assert factor_of(client, deployed) == 1

    @pytest.mark.extended
    def test_a_dead_stub_cannot_be_repaired(self, server, client, deployed):
        for stub in stubs(server, deployed):
            kill(stub)
        with pytest.raises(InvalidState, match="polls and so cannot be told to load it again"):
            client.update_deployment(deployed)

    @pytest.mark.extended
    def test_a_delete_leaves_nothing(self, server, deployed):
        server.client().delete_deployment(deployed)
        assert Disk(server.repository).traces(deployed) == {}
        eventually(server.ready)


@pytest.mark.extended
def test_none_mode_is_refused_before_anything_is_written(tmp_path):
    with Triton(tmp_path / "repository", "--model-control-mode=none") as triton:
        with pytest.raises(NoModelControl, match="--model-control-mode=explicit") as caught:
            triton.client().create_deployment("m", scaler(tmp_path, "onnx", 1)[0])
        assert caught.value.error_code == "INVALID_STATE"
        assert tree(triton.repository) == {}
