"""`get`, `list`, `status` and sync say what a request would get, and what has died is repaired."""

import contextlib
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from mlflow.exceptions import MlflowException
from support import monitoring
from support.models import THIS_PYTHON, factor_of, register, scaler
from support.monitoring import BAD, DIES, RAISES, ROW, SLEEPS, fragile, helpers, is_alive, kill, status, stubs, usage
from support.servers import Triton, environment, eventually
from support.stores import unused_name

from mlflow_triton import sync
from mlflow_triton.errors import InvalidInput, LoadFailed, ModelFailed, Unavailable

pytestmark = pytest.mark.starts_early


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """Its own, since these tests leave broken models."""
    with Triton(tmp_path_factory.mktemp("repository")) as server:
        yield server


@pytest.fixture(scope="module")
def client(triton):
    return triton.client()


@pytest.fixture(scope="module")
def remote(triton):
    """A client that cannot see the server's processes, since its address is none of the usual loopback names."""
    return triton.client(f"127.1:{triton.port}")


def state(client, name):
    return client.get_deployment(name)["state"]


def sync_once(triton, folder, name, model):
    (folder / "sync.yaml").write_text(json.dumps({"deployments": {name: {"model": model, "config": THIS_PYTHON}}}))
    with environment(**triton.env):
        return sync.run_once(folder / "sync.yaml")[0]


class TestADeadStub:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, triton, client, remote, tmp_path_factory):
        name = unused_name()
        load = "self.child = __import__('subprocess').Popen(['sleep', '600'], stdout=-3, stderr=-3)"
        model = fragile(tmp_path_factory.mktemp("model"), load=load)
        client.create_deployment(name, model, config=THIS_PYTHON)
        (stub,) = stubs(triton, name)
        seen = SimpleNamespace(family=stub.children(recursive=True), region=f"/dev/shm/{stub.cmdline()[2]}")
        assert os.path.exists(seen.region)
        seen.passed_before = status(triton, name, "--check").returncode == 0
        kill(stub)
        seen.rows = [client.get_deployment(name), remote.get_deployment(name)]
        seen.rows += [row for row in client.list_deployments() if row["name"] == name]
        seen.check = status(triton, "--check")
        seen.plain = status(triton)
        seen.again = client.deploy(model, name)
        seen.answer = client.predict(name, ROW)["predictions"]
        seen.state = state(client, name)
        return seen

    def test_get_and_list_say_so(self, seen):
        assert [row["state"] for row in seen.rows] == ["UNAVAILABLE"] * 3

    def test_the_reason_has_the_remedy(self, seen):
        assert all("mlflow deployments update" in row["reason"] for row in seen.rows)

    def test_only_the_check_fails(self, seen):
        assert seen.passed_before
        assert seen.check.returncode == 1
        assert seen.plain.returncode == 0

    def test_deploying_the_same_model_repairs_it(self, seen):
        assert not seen.again["changed"]
        assert seen.answer == [2]
        assert seen.state == "READY"

    def test_its_worker_and_the_workers_child_end_with_it(self, seen):
        assert len(seen.family) == 2
        eventually(lambda: not any(map(is_alive, seen.family)))

    def test_its_shared_memory_region_is_removed(self, seen):
        eventually(lambda: not os.path.exists(seen.region))


@pytest.mark.parametrize("kind", ["onnx", "bundle", pytest.param("pyfunc", marks=pytest.mark.slow)])
def test_sync_repairs_a_dead_stub(triton, client, name, tmp_path, kind):
    model, _ = scaler(tmp_path, kind, 3)
    sync_once(triton, tmp_path, name, model)
    for stub in stubs(triton, name):
        kill(stub)
    assert state(client, name) == "UNAVAILABLE"
    assert sync_once(triton, tmp_path, name, model).action == "reload"
    assert factor_of(client, name) == 3
    assert sync_once(triton, tmp_path, name, model).action == "none"


@pytest.mark.slow
def test_a_dead_stub_that_a_request_has_reached_can_be_deleted(triton, client, name, tmp_path):
    client.create_deployment(name, scaler(tmp_path, "onnx", 3)[0], config={"instances": 1})
    (stub,) = stubs(triton, name)
    region = f"/dev/shm/{stub.cmdline()[2]}"
    kill(stub)
    with pytest.raises(ModelFailed):
        factor_of(client, name)
    client.delete_deployment(name, {"timeout": 30})
    assert not os.path.exists(region)
    assert triton.ready()
    client.create_deployment(name, scaler(tmp_path, "onnx", 4)[0])
    assert factor_of(client, name) == 4


@pytest.mark.slow
def test_one_dead_stub_of_two(triton, client, remote, name, tmp_path):
    client.create_deployment(name, fragile(tmp_path), config={**THIS_PYTHON, "instances": 2})
    assert state(remote, name) == "READY"
    victim, survivor = stubs(triton, name)
    family = [survivor, *survivor.children()]
    kill(victim)
    assert [state(each, name) for each in (client, remote, remote)] == ["DEGRADED"] * 3
    assert usage(triton, name) is None
    eventually(lambda: monitoring.metric(triton, "ready", deployment=name) == 0.5)
    remote.update_deployment(name)
    assert state(remote, name) == "READY"
    eventually(lambda: not any(map(is_alive, family)))
    eventually(lambda: monitoring.metric(triton, "ready", deployment=name) == 1)
    assert client.predict(name, ROW)["predictions"] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["update", "delete"])
def test_a_dead_release_leaves_no_series(triton, client, remote, name, tmp_path, verb):
    client.create_deployment(name, fragile(tmp_path), config=THIS_PYTHON)
    kill(stubs(triton, name)[0])
    if verb == "update":
        remote.update_deployment(name, scaler(tmp_path, "onnx", 2)[0])
    else:
        remote.delete_deployment(name)
    eventually(lambda: not monitoring.samples(triton, deployment=name))


@pytest.mark.slow
def test_a_stopped_stub_gets_no_probe(triton, client, name, tmp_path):
    """Triton would crash at the next request."""
    client.create_deployment(name, fragile(tmp_path), config=THIS_PYTHON)
    (stub,) = stubs(triton, name)
    stub.suspend()
    eventually(lambda: stub.status() == "stopped")
    assert state(client, name) == "UNAVAILABLE"
    stub.resume()
    assert client.predict(name, ROW)["predictions"] == [2]


@contextlib.contextmanager
def callers(count, call):
    done = threading.Event()

    def repeat():
        while not done.wait(0.01):
            with contextlib.suppress(MlflowException):
                call()

    with ThreadPoolExecutor(count) as pool:
        for _ in range(count):
            pool.submit(repeat)
        try:
            yield
        finally:
            done.set()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"instances": 2, "max_queue_size": 2}], ids=["long queue", "full queue"])
def test_a_dead_stub_is_not_taken_for_a_busy_one(triton, client, remote, name, tmp_path, options):
    client.create_deployment(name, fragile(tmp_path), config={**THIS_PYTHON, **options})
    for stub in stubs(triton, name):
        kill(stub)
    with callers(8, lambda: client.predict(name, ROW)):
        assert [state(remote, name) for _ in range(2)] == ["UNAVAILABLE"] * 2


@pytest.mark.slow
def test_a_busy_model_whose_callers_give_up_is_ready_and_is_not_loaded_again(triton, client, remote, name, tmp_path):
    client.create_deployment(name, fragile(tmp_path), config={**THIS_PYTHON, "instances": 2, "max_batch_size": 1})
    before = stubs(triton, name)
    impatient = triton.client(triton.grpc_address)
    with callers(8, lambda: client.predict(name, SLEEPS)), callers(1, lambda: impatient.predict(name, ROW, timeout=1)):
        row = eventually(lambda: (row := remote.get_deployment(name))["reason"] and row)
        remote.update_deployment(name)
    assert row["state"] == "READY"
    assert "It is busy" in row["reason"]
    assert stubs(triton, name) == before


class TestAWorkerThatCannotRestart:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, triton, client, tmp_path_factory):
        name, folder = unused_name(), tmp_path_factory.mktemp("model")
        model = fragile(folder)
        sync_once(triton, folder, name, model)
        (folder / "broken").touch()
        kill(helpers(triton, name)[0])
        seen = SimpleNamespace(name=name, errors=[])
        seen.first = eventually(lambda: (row := client.get_deployment(name))["state"] != "READY" and row)
        seen.row = eventually(lambda: (row := client.get_deployment(name))["state"] == "UNAVAILABLE" and row)
        for caller in (client, triton.client(triton.grpc_address)):
            with pytest.raises(MlflowException) as caught:
                caller.predict(name, ROW)
            seen.errors.append(caught.value)
        eventually(lambda: monitoring.metric(triton, "ready", deployment=name) == 0)
        seen.synced = sync_once(triton, folder, name, model)
        with pytest.raises(LoadFailed, match="the weights are gone"):
            client.deploy(model, name)
        (folder / "broken").unlink()
        return seen

    def test_it_is_restarting_at_first(self, seen):
        assert seen.first["state"] == "RESTARTING"
        assert "died (Killed)" in seen.first["reason"]

    def test_the_reason_is_the_models_exception(self, seen):
        assert "the weights are gone" in seen.row["reason"]

    def test_callers_are_told_to_try_elsewhere(self, seen):
        assert [type(error) for error in seen.errors] == [Unavailable] * 2
        assert all("the weights are gone" in error.message for error in seen.errors)

    def test_sync_is_not_in_step(self, seen):
        assert not seen.synced.in_step
        assert "the weights are gone" in seen.synced.error

    def test_it_recovers_without_a_request(self, seen, triton, client):
        eventually(lambda: state(client, seen.name) == "READY")
        assert client.predict(seen.name, ROW)["predictions"] == [2]
        eventually(lambda: monitoring.metric(triton, "worker_restarts_total", deployment=seen.name) >= 2)


@pytest.mark.slow
def test_a_worker_that_keeps_dying_is_started_ever_later(triton, client, name, tmp_path):
    load = f"if os.path.exists('{tmp_path}/dying'): __import__('threading').Timer(2, os._exit, [7]).start()"
    client.create_deployment(name, fragile(tmp_path, load=load), config=THIS_PYTHON)
    (tmp_path / "dying").touch()
    kill(helpers(triton, name)[0])
    pattern = rf"{name}/\S+ WARNING The worker died \(exit code 7\). The next starts in (\d+) s"
    eventually(lambda: re.findall(pattern, triton.log.read_text()) == ["1", "2"])
    client.delete_deployment(name)


@pytest.mark.slow
def test_a_probe_leaves_an_idle_worker_asleep(triton, client, name, tmp_path):
    client.create_deployment(name, fragile(tmp_path), config={**THIS_PYTHON, "idle_timeout": 0.5})
    eventually(lambda: state(client, name) == "READY" and not helpers(triton, name))
    assert "Idle" in status(triton, name, "--check").stdout
    assert not helpers(triton, name)


class TestStatus:
    @pytest.fixture(scope="class")
    @classmethod
    def deployed(cls, triton, client, registry, tmp_path_factory):
        name = unused_name()
        model = fragile(tmp_path_factory.mktemp("model"))
        registry.set_registered_model_alias(name, "champion", register(model, name))
        client.create_deployment(name, f"models:/{name}@champion", config=THIS_PYTHON)
        register(model, name)
        for data in [ROW] * 6 + [RAISES] * 2 + [BAD, SLEEPS]:
            with contextlib.suppress(ModelFailed, InvalidInput):
                client.predict(name, data)
        eventually(lambda: usage(triton, name)["requests"] == 10)
        return name

    def test_it_has_the_last_minutes_requests(self, triton, deployed):
        figures = usage(triton, deployed)
        assert figures["errors"] == 2
        assert figures["bad_inputs"] == 1
        assert figures["requests_per_second"] >= 10 / 60
        assert figures["median_seconds"] < 1.45 <= figures["p95_seconds"]

    def test_it_has_the_memory_of_the_stub_and_the_worker(self, triton, deployed):
        held = sum(each.memory_info().rss for each in stubs(triton, deployed) + helpers(triton, deployed))
        assert usage(triton, deployed)["memory_bytes"] == pytest.approx(held, rel=0.05)

    def test_the_table_has_the_figures(self, triton, deployed):
        assert re.search(r"\d+ MB +[\d.]+ +2 of 10 +p50 [\d.]+ ms, p95 [\d.]+ s", status(triton, deployed).stdout)

    def test_get_has_nothing_that_changes_with_traffic(self, client, deployed):
        before = client.get_deployment(deployed)
        client.predict(deployed, ROW)
        assert client.get_deployment(deployed) == before

    def test_it_says_when_the_alias_has_moved_on(self, triton, registry, deployed):
        assert "moved on" not in status(triton, deployed).stdout
        registry.set_registered_model_alias(deployed, "champion", 2)
        done = status(triton, deployed, "--check")
        assert f"models:/{deployed}@champion has moved on to models:/{deployed}/2." in done.stdout
        assert done.returncode == 0

    def test_it_works_without_a_registry(self, triton, deployed):
        with environment(MLFLOW_TRACKING_URI=""):
            done = status(triton, deployed, "--check")
        assert "Could not check whether an alias has moved" in done.stderr
        assert done.returncode == 0

    @pytest.mark.slow
    def test_it_counts_restarts(self, triton, client, deployed):
        with pytest.raises(ModelFailed):
            client.predict(deployed, DIES)
        assert usage(triton, deployed)["restarts"] == 1


def test_status_has_tritons_own_figures_for_a_model_without_a_worker(triton, client, name, tmp_path):
    client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0])
    for _ in range(3):
        factor_of(client, name)
    figures = usage(triton, name)
    assert figures["requests"] == 3
    assert figures["mean_seconds"] > 0
    assert figures["memory_bytes"] > 10e6
    assert figures["errors"] is None
