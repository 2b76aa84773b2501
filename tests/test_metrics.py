"""The series on Triton's metrics port, the release in a reply, and the lines in the server's log."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tritonclient.grpc
import tritonclient.http
from support.models import THIS_PYTHON, X, register, save_pyfunc, scaler
from support.monitoring import BAD, RAISES, ROW, families, fragile, metric, samples, stubs
from support.servers import Triton, eventually
from support.stores import unused_name

from mlflow_triton.errors import InvalidInput, ModelFailed

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"


@pytest.fixture(scope="module")
def called(triton, client, tmp_path_factory):
    """A registered model that has answered 5 requests of 3 rows, raised on 10 and refused 2."""
    name = unused_name()
    load = "import logging; print('no line end', end=''); os.write(2, b' \\x1b[2J https://me:hunter2@host/\\n')"
    load += "; logging.getLogger('pricing').addHandler(logging.NullHandler()); logging.getLogger('a').info('loads')"
    register(fragile(tmp_path_factory.mktemp("model"), load=load), name)
    release = client.create_deployment(name, f"models:/{name}/1", config=THIS_PYTHON)["release"]
    client.get_deployment(name)
    for number, data in enumerate([pd.concat([ROW] * 3)] * 5 + [RAISES] * 10 + [BAD] * 2):
        with contextlib.suppress(ModelFailed, InvalidInput):
            client.predict(name, data, request_id=f"order-{number}" if number != 6 else "a\nb")
    eventually(lambda: metric(triton, "request_seconds_count", deployment=name) == 17)
    eventually(lambda: metric(triton, "batch_rows_count", deployment=name) == 15)
    lines = re.findall(rf"^{TIME} {name}/{release} (.*)", triton.log.read_text(errors="replace"), re.MULTILINE)
    return SimpleNamespace(name=name, release=release, lines=lines)


class TestMetrics:
    @pytest.mark.parametrize(("outcome", "count"), [("ok", 5), ("error", 10), ("bad_input", 2)])
    def test_requests_are_counted_by_outcome_without_our_own_questions(self, triton, called, outcome, count):
        (sample,) = samples(triton, deployment=called.name, outcome=outcome)
        assert sample.name == "mlflow_triton_requests_total"
        assert sample.labels == {
            "deployment": called.name,
            "release": called.release,
            "registry_version": "1",
            "outcome": outcome,
        }
        assert sample.value == count

    def test_latency_is_a_histogram(self, triton, called):
        assert {family.name: family.type for family in families(triton)}["mlflow_triton_request_seconds"] == "histogram"
        assert metric(triton, "request_seconds_sum", deployment=called.name) > 0

    def test_the_rows_of_each_call_are_counted(self, triton, called):
        assert metric(triton, "batch_rows_sum", deployment=called.name) == 5 * 3 + 10

    def test_it_is_ready_and_holds_memory(self, triton, called):
        assert metric(triton, "ready", deployment=called.name) == 1
        assert metric(triton, "memory_bytes", deployment=called.name) > 100e6


class TestTheLog:
    def test_a_failure_has_its_request_id_and_its_traceback(self, called):
        own = "\n".join(line for line in called.lines if line.startswith("ERROR request 'order-5': "))
        assert re.search(r"(?s)KeyError: 'no such customer'.*Traceback.*custom\.py", own)

    def test_a_bad_input_is_a_warning(self, called):
        assert any(line.startswith("WARNING request 'order-16': The input does not fit") for line in called.lines)

    def test_a_request_id_stays_on_its_line(self, called):
        assert any(line.startswith("ERROR request 'a\\nb': ") for line in called.lines)

    def test_the_models_logging_shows_once(self, called):
        assert called.lines.count("INFO pricing: scoring 3 rows") == 5
        assert called.lines.count("INFO a: loads") == 1

    def test_what_it_prints_has_no_secret_and_no_escape(self, called):
        assert "no line end \\x1b[2J https://***@host/" in called.lines


@pytest.mark.parametrize("protocol", ["http", "grpc"])
class TestAPlainClient:
    @pytest.fixture
    def ask(self, triton, called, protocol):
        library = getattr(tritonclient, protocol)
        x = library.InferInput("x", [1, 1], "FP64")
        x.set_data_from_numpy(np.array([[4.0]]))
        with library.InferenceServerClient(f"127.0.0.1:{triton.port + (protocol == 'grpc')}") as plain:
            yield lambda *names: plain.infer(called.name, [x], outputs=[*map(library.InferRequestedOutput, names)])

    def test_it_can_ask_for_the_release_beside_the_answer(self, ask, called):
        reply = ask("output_0", "mlflow_release")
        assert reply.as_numpy("output_0").item() == 8
        assert reply.as_numpy("mlflow_release").item() == called.release.encode()

    def test_it_can_ask_for_the_release_alone(self, ask, called):
        reply = ask("mlflow_release")
        assert reply.as_numpy("mlflow_release").item() == called.release.encode()
        assert reply.as_numpy("mlflow_response") is None

    def test_it_gets_no_release_unasked(self, ask):
        assert ask().as_numpy("mlflow_release") is None


def test_a_result_without_a_worker_names_the_release_that_another_client_has_deployed(triton, client, name, tmp_path):
    caller = triton.client()
    client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0])
    caller.predict(name, X)
    release = client.update_deployment(name, scaler(tmp_path, "onnx", 3)[0])["release"]
    assert caller.predict(name, X).attrs["release"] == release


@pytest.mark.slow
def test_merged_requests_count_as_one_call(triton, client, name, tmp_path):
    model = save_pyfunc(tmp_path, "time.sleep(0.2)\nreturn model_input * 2", input_example=np.zeros(2))
    client.create_deployment(name, model, config={**THIS_PYTHON, "max_batch_size": 64})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: client.predict(name, np.ones(1)), range(16)))
    eventually(lambda: metric(triton, "batch_rows_sum", deployment=name) == 16)
    assert metric(triton, "batch_rows_count", deployment=name) < 16


@pytest.mark.slow
@pytest.mark.parametrize("instances", [1, 2])
def test_series_last_as_long_as_their_release(triton, client, name, tmp_path, instances):
    """A process that removed a series which another still has would crash the server."""

    def call_and_count(total):
        eventually(lambda: len(stubs(triton, name)) == instances)
        for _ in range(4):
            client.predict(name, ROW)
        eventually(lambda: metric(triton, "requests_total", deployment=name, outcome="ok") == total)

    first = client.create_deployment(name, fragile(tmp_path), config={**THIS_PYTHON, "instances": instances})
    call_and_count(4)
    (tmp_path / "other").mkdir()
    broken = fragile(tmp_path / "other")
    (tmp_path / "other/broken").touch()
    with pytest.raises(Exception, match="the weights are gone"):
        client.update_deployment(name, broken)  # which loads the first release again
    call_and_count(8)
    client.update_deployment(name, fragile(tmp_path, 3))
    call_and_count(4)
    assert samples(triton, deployment=name, release=first["release"]) == []
    client.delete_deployment(name)
    assert samples(triton, deployment=name) == []


@pytest.mark.slow
def test_without_metrics_failures_are_still_logged(triton, client, name, tmp_path):
    client.create_deployment(name, fragile(tmp_path), config={**THIS_PYTHON, "metrics": False})
    with pytest.raises(ModelFailed):
        client.predict(name, RAISES)
    eventually(
        lambda: re.search(rf"{name}/\S+ ERROR request '\w+-\d+': The model raised", triton.log.read_text("latin-1"))
    )
    assert samples(triton, deployment=name) == []


@pytest.mark.slow
def test_a_server_without_a_metrics_port_serves(name, tmp_path):
    with Triton(tmp_path / "repository", "--allow-metrics=false") as server:
        server.client().create_deployment(name, fragile(tmp_path), config=THIS_PYTHON)
        assert server.client().predict(name, ROW)["predictions"] == [2]
        assert server.client().get_deployment(name)["state"] == "READY"
