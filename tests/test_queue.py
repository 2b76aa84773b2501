"""Requests that wait: for a busy model, beside a hung one, and for a worker that has gone to rest."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pandas as pd
import psutil
import pytest
import tritonclient.grpc as plain
from support.models import THIS_PYTHON, X, save_bundle, save_pyfunc, scale_config
from support.models import python_backend as backend_code
from support.servers import Triton, eventually

from mlflow_triton.errors import ModelFailed, TimedOut, Unavailable
from mlflow_triton.runtime import codec

# Each row is a path. The model leaves a mark beside it, and waits for the file itself if its name starts with "gate".
GATED = """
for path in model_input["path"]:
    open(f"{path}.ran", "a").write(f"{len(model_input)}\\n")
    name = os.path.basename(path)
    while name.startswith("gate") and not os.path.exists(path):
        time.sleep(0.01)
    if name.startswith("slow"):
        time.sleep(0.4)
    if name == "crash":
        os._exit(1)
return np.full(len(model_input), os.getpid())
"""


class Gated:
    def __init__(self, client, folder, example="quick", **options):
        self.client = client
        self.name = f"m{uuid.uuid4().hex[:8]}"
        self.path = save_pyfunc(folder, GATED, input_example=pd.DataFrame({"path": [str(folder / example)] * 2}))
        client.create_deployment(self.name, self.path, config={**THIS_PYTHON, **options})

    def call(self, path, **options):
        """The id of the process that has answered."""
        frame = pd.DataFrame({"path": [str(path)]})
        return self.client.predict(self.name, frame, **options)["predictions"].item()


def ran(path):
    return path.with_name(f"{path.name}.ran").exists()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(12) as pool:
        yield pool


@pytest.fixture
def hold(pool, tmp_path):
    """Starts a call that lasts until its gate is opened, or the test ends. Gives the gate and the call."""
    gates = []

    def hold(model):
        gate = tmp_path / f"gate{len(gates)}"
        gates.append(gate)
        call = pool.submit(model.call, gate)
        eventually(lambda: ran(gate))
        return gate, call

    yield hold
    for gate in gates:
        gate.touch()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("queue")


@pytest.fixture(scope="module", params=[0, pytest.param(8, marks=pytest.mark.slow)], ids=["unbatched", "batched"])
def model(request, client, folder):
    return Gated(client, folder, max_batch_size=request.param)


def test_a_request_whose_time_is_up_never_runs(model, hold, tmp_path):
    gate, _ = hold(model)
    with pytest.raises(TimedOut):
        model.call(tmp_path / "late", timeout=0.5)
    time.sleep(0.3)  # the host's clock for it may have started a little after ours
    gate.touch()
    model.call(tmp_path / "next")
    assert not ran(tmp_path / "late")


def test_a_request_whose_caller_has_gone_never_runs(model, hold, triton, tmp_path):
    gate, _ = hold(model)
    message = codec.dumps({"data": pd.DataFrame({"path": [str(tmp_path / "gone")]})})
    tensor = plain.InferInput("mlflow_request", [1, 1], "BYTES").set_data_from_numpy(np.array([[message]], object))
    with plain.InferenceServerClient(triton.grpc_address.removeprefix("grpc://")) as caller:
        call = caller.async_infer(model.name, [tensor], lambda result, error: None)
        time.sleep(0.3)
        call.cancel()
    time.sleep(1)  # the host asks Triton ten times a second
    gate.touch()
    model.call(tmp_path / "next")
    assert not ran(tmp_path / "gone")


@pytest.mark.slow
def test_requests_that_wait_are_answered_through_an_update(client, folder, hold, pool, tmp_path):
    model = Gated(client, folder)
    gate, running = hold(model)
    waiting = pool.submit(model.call, tmp_path / "waiting")
    client.update_deployment(model.name, config={"threads": 1})
    new_worker = model.call(tmp_path / "new")
    gate.touch()
    assert running.result() == waiting.result() != new_worker
    eventually(lambda: not psutil.pid_exists(running.result()))


@pytest.mark.slow
def test_instances_share_one_queue(client, folder, hold, tmp_path):
    model = Gated(client, folder, instances=2)
    gate, _ = hold(model)
    assert len({model.call(tmp_path / "quick") for _ in range(10)}) == 1
    assert not gate.exists()


def test_the_queue_of_an_unbatched_model_has_a_limit(client, folder, hold, pool, tmp_path):
    model = Gated(client, folder, max_queue_size=2)
    gate, _ = hold(model)
    calls = [pool.submit(model.call, tmp_path / "quick") for _ in range(5)]
    eventually(lambda: sum(call.done() for call in calls) >= 3)
    gate.touch()
    assert sorted(type(call.exception()).__name__ for call in calls) == ["NoneType"] * 2 + ["Unavailable"] * 3


@pytest.mark.slow
def test_the_queue_of_an_unbatched_model_without_a_worker_has_a_limit(client, name, pool, tmp_path):
    gate = tmp_path / "gate"
    body = f"import os\nwhile not os.path.exists('{gate}'): time.sleep(0.01)\noutputs = {{'OUTPUT0': inputs['INPUT0']}}"
    config = scale_config(backend="python", dims="[1, 4]").replace("max_batch_size: 8", "")
    path = save_bundle(tmp_path, {"config.pbtxt": config, "1/model.py": backend_code(body)})
    client.create_deployment(name, path, config={"max_queue_size": 1})
    calls = [pool.submit(client.predict, name, {"INPUT0": X}) for _ in range(6)]
    first = wait(calls, 60, "FIRST_COMPLETED").done.pop()
    gate.touch()
    assert isinstance(first.exception(), Unavailable)


class TestConcurrency:
    @pytest.fixture(scope="class")
    def model(self, client, folder):
        return Gated(client, folder, concurrency=3, predict_timeout=6)

    def test_that_many_calls_run_at_once_in_one_worker(self, model, hold):
        held = [hold(model) for _ in range(3)]
        for gate, _ in held:
            gate.touch()
        assert len({call.result() for _, call in held}) == 1

    def test_one_more_has_to_wait(self, model, hold, tmp_path):
        for _ in range(3):
            hold(model)
        with pytest.raises(TimedOut):
            model.call(tmp_path / "fourth", timeout=0.3)
        assert not ran(tmp_path / "fourth")

    @pytest.mark.slow
    def test_a_hung_call_fails_alone_and_its_worker_ends_after_the_others(self, model, hold, tmp_path):
        _, hung = hold(model)
        old_worker = model.call(tmp_path / "quick")
        time.sleep(3)
        gate, neighbour = hold(model)
        assert "did not answer in 6 s" in str(hung.exception())
        gate.touch()
        assert neighbour.result() == old_worker
        assert model.call(tmp_path / "quick") != old_worker
        eventually(lambda: not psutil.pid_exists(old_worker))

    @pytest.mark.slow
    def test_a_call_that_crashes_the_worker_fails_alone(self, model, hold, pool, tmp_path):
        gate, neighbour = hold(model)
        crash = pool.submit(model.call, tmp_path / "crash")
        eventually(lambda: ran(tmp_path / "crash"))
        gate.touch()
        assert "worker died" in str(crash.exception())
        assert neighbour.exception() is None


@pytest.mark.slow
def test_a_chat_model_takes_several_calls_at_once_by_default(client, name, pool, tmp_path):
    import mlflow

    code = tmp_path / "agent.py"
    code.write_text(
        "import threading, mlflow\nboth = threading.Barrier(2)\n"
        "class Agent(mlflow.pyfunc.ChatAgent):\n"
        "    def predict(self, messages, context=None, custom_inputs=None):\n"
        "        if custom_inputs: both.wait(30)\n"
        "        return {'messages': [{'id': '1', 'role': 'assistant', 'content': 'met'}]}\n"
        "mlflow.models.set_model(Agent())"
    )
    mlflow.pyfunc.save_model(str(tmp_path / "model"), python_model=str(code), pip_requirements=[])
    client.create_deployment(name, str(tmp_path / "model"), config=THIS_PYTHON)
    request = {"messages": [{"role": "user", "content": "hello"}], "custom_inputs": {"meet": True}}
    replies = pool.map(lambda _: client.predict(name, request)["predictions"], range(2))
    assert [reply["messages"][0]["content"] for reply in replies] == ["met", "met"]


@pytest.mark.slow
def test_a_hang_in_a_merged_call_is_found_without_holding_up_the_others(client, folder, hold, pool, tmp_path):
    model = Gated(client, folder, max_batch_size=8, predict_timeout=20)
    model.call(tmp_path / "quick")
    gate, _ = hold(model)
    calls = []
    for name in ("before", "gate that stays shut", "after"):
        calls.append(pool.submit(model.call, tmp_path / name))
        time.sleep(0.2)
    gate.touch()
    before, hung, after = calls
    assert before.exception() is None
    assert after.exception() is None
    assert (tmp_path / "before.ran").read_text() == "3\n1\n"  # merged, and then alone
    assert not hung.done()
    with pytest.raises(ModelFailed, match="did not answer in 20 s"):
        hung.result()


@pytest.mark.slow
def test_a_batch_that_takes_longer_than_the_timeout_in_all_is_no_hang(client, folder, pool, tmp_path):
    model = Gated(client, folder, example="slow", max_batch_size=16, predict_timeout=2, max_queue_delay_us=100_000)
    worker = model.call(tmp_path / "quick")
    together = threading.Barrier(8)

    def call(number):
        together.wait()
        return model.call(tmp_path / f"slow{number}")

    assert set(pool.map(call, range(8))) == {worker}


class TestIdleTimeout:
    def test_an_idle_worker_exits_and_the_next_request_starts_another(self, client, folder, hold, tmp_path):
        model = Gated(client, folder, idle_timeout=1)
        gate, call = hold(model)
        time.sleep(1.5)  # a call that is running is no idleness
        gate.touch()
        eventually(lambda: not psutil.pid_exists(call.result()))
        assert model.call(tmp_path / "quick") != call.result()

    @pytest.mark.slow
    def test_a_server_that_starts_keeps_no_worker(self, folder, tmp_path):
        with Triton(tmp_path / "repository") as server:
            model = Gated(server.client(), folder, idle_timeout=3600)
            server.restart()
            eventually(server.ready)
            family = psutil.Process(server.process.pid).children(recursive=True)
            assert not [each for each in family if "-u" in each.cmdline()]
            assert model.call(tmp_path / "quick")
