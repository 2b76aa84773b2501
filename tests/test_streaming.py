"""`predict_stream`, over HTTP and gRPC."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from support.agents import save_agent, save_streaming
from support.models import THIS_PYTHON, assert_same, save_onnx, save_pyfunc, scale_graph
from support.servers import Triton, eventually, free_port

from mlflow_triton.errors import CannotStream, InvalidState, ModelFailed, NotFound, TimedOut


def steps(*given):
    return {"steps": [str(each) if hasattr(each, "touch") else each for each in given]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_streaming(tmp_path_factory.mktemp("streaming"))


@pytest.fixture(scope="module")
def deployed(client, model):
    """It runs one call at a time, so a stream that was not stopped would hold up the next test."""
    client.create_deployment("streaming", model, config=THIS_PYTHON)
    return "streaming"


@pytest.fixture(scope="module", params=["http", "grpc"])
def caller(request, triton):
    with triton.client(triton.address if request.param == "http" else triton.grpc_address) as client:
        yield client


@pytest.mark.core
def test_it_yields_what_the_model_yields_locally(caller, deployed, model):
    frame = pd.DataFrame({"a": [1.5, np.nan], "b": ["é\n\ndata: x", None]})
    request = steps(1, None, {"error": "end"}, b"\0\xff", (float("nan"), frame), {"big": "x" * 300_000})
    local = list(mlflow.pyfunc.load_model(model).predict_stream(request))
    assert_same(list(caller.predict_stream(deployed, request)), local)


def test_each_chunk_arrives_before_the_next_is_made(caller, deployed, tmp_path):
    stream = caller.predict_stream(deployed, steps(1, tmp_path / "gate", 2))
    assert next(stream) == 1
    (tmp_path / "gate").touch()
    assert list(stream) == [2]


def test_a_stream_may_be_empty(caller, deployed, tmp_path):
    assert list(caller.predict_stream(deployed, steps(tmp_path))) == []


def test_predict_works_under_the_same_name_and_both_name_the_release(caller, deployed):
    whole = caller.predict(deployed, steps(1))
    stream = caller.predict_stream(endpoint=deployed, inputs=steps(1))
    next(stream)
    assert whole["predictions"] == "one"
    assert stream.release == whole.release


def test_an_error_in_the_middle_is_raised_after_the_chunks_before_it(caller, deployed):
    stream = caller.predict_stream(deployed, steps(1, "fail", 2))
    assert next(stream) == 1
    with pytest.raises(ModelFailed, match="The model raised ValueError: no luck"):
        next(stream)


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_the_model_stops_once_the_iterator_is(caller, deployed, tmp_path, how):
    stream = caller.predict_stream(deployed, steps(f"forever {tmp_path}/stopped"))
    next(stream)
    if how == "closed":
        stream.close()
    else:
        del stream
    eventually((tmp_path / "stopped").exists)


def test_another_thread_can_close_a_stream_that_waits(caller, deployed, tmp_path):
    stream = caller.predict_stream(deployed, steps(1, tmp_path / "gate", 2))
    next(stream)
    threading.Timer(0.2, stream.close).start()
    assert list(stream) == []
    (tmp_path / "gate").touch()


def test_the_timeout_is_for_each_chunk(caller, deployed, tmp_path):
    lively = caller.predict_stream(deployed, steps(f"forever {tmp_path}/stopped"), timeout=2)
    with lively:
        assert len([next(lively) for _ in range(250)]) == 250  # which take longer than that
    silent = caller.predict_stream(deployed, steps(1, tmp_path / "gate", 2), timeout=1)
    with pytest.raises(TimedOut):
        list(silent)
    (tmp_path / "gate").touch()


def test_many_streams_at_once_each_get_their_own_chunks(caller, deployed):
    def read(number):
        return list(caller.predict_stream(deployed, steps(number, -number)))

    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(read, range(80))) == [[number, -number] for number in range(80)]


def test_any_http_client_can_stream(triton, deployed):
    url = f"http://{triton.address}/v2/models/.mlflow-triton.{deployed}.streamer/generate_stream"
    reply = requests.post(url, json={"mlflow_request": json.dumps({"data": steps(7)})}, timeout=60)
    first, last = (json.loads(json.loads(line[5:])["mlflow_response"]) for line in reply.iter_lines() if line)
    assert first["predictions"] == 7
    assert last == {"end": True}


def test_the_streamer_is_no_deployment(client, deployed):
    listed = [each["name"] for each in (*client.list_deployments(), *client.list_endpoints())]
    assert [name for name in listed if deployed in name] == [deployed, deployed]


def test_a_model_without_predict_stream_is_refused_at_the_call(client, name, tmp_path):
    client.create_deployment(name, save_onnx(tmp_path, scale_graph(2)))
    with pytest.raises(CannotStream, match=f"'{name}' cannot stream.*Call predict"):
        client.predict_stream(name, [[1, 2, 3, 4]])


def test_a_missing_deployment_is_refused_at_the_call(client):
    with pytest.raises(NotFound):
        client.predict_stream("no-such-model", steps(1))


@pytest.mark.slow
def test_a_worker_that_dies_fails_its_stream_and_the_next_works(client, deployed):
    stream = client.predict_stream(deployed, steps(1, "crash"))
    next(stream)
    with pytest.raises(ModelFailed, match="worker died"):
        next(stream)
    assert list(client.predict_stream(deployed, steps(2))) == [2]


def test_a_parameter_that_is_not_utf8_fails_no_request(triton, deployed):
    request = {"name": "mlflow_request", "datatype": "BYTES", "shape": [1, 1], "data": ['{"data": 1}']}
    body = json.dumps({"parameters": {"note": "é"}, "inputs": [request]}, ensure_ascii=False).encode("latin-1")
    reply = requests.post(f"http://{triton.address}/v2/models/{deployed}/infer", body, timeout=60)
    assert json.loads(reply.json()["outputs"][0]["data"][0])["predictions"] == "one"


@pytest.mark.slow
def test_an_agent_streams_beside_its_other_calls_and_logs_its_chunks(client, name, tmp_path):
    client.create_deployment(
        name, save_agent(tmp_path, "chat_agent"), config={**THIS_PYTHON, "log_requests": tmp_path / "log"}
    )
    with client.predict_stream(name, {"messages": [{"role": "user", "content": f"wait {tmp_path}/gate"}]}) as waiting:
        next(waiting)
        request = {"messages": [{"role": "user", "content": "quiet words"}]}
        assert client.predict(name, request)["predictions"]["messages"][-1]["content"] == "QUIET WORDS"
        list(client.predict_stream(name, request, request_id="streamed"))
    client.delete_deployment(name)
    logged = pd.concat(map(pd.read_parquet, (tmp_path / "log").rglob("*.parquet"))).set_index("request_id")
    assert list(logged["outcome"]) == ["ok"] * 3
    assert " WORDS" in str(logged.loc["streamed"].to_dict())


@pytest.mark.slow
class TestThroughChanges:
    """One deployment goes through these in order."""

    @pytest.fixture
    def client(self, site):
        return site.client()

    def test_a_stream_survives_an_update(self, site, client, model, tmp_path):
        client.create_deployment("s", model, config={**THIS_PYTHON, "concurrency": 4})
        callers = [client, site.client(site.grpc_address)]
        streams = [each.predict_stream("s", steps(1, tmp_path / "gate", "label")) for each in callers]
        assert [next(each) for each in streams] == [1, 1]
        client.update_deployment("s", save_streaming(tmp_path, "two"))
        assert next(client.predict_stream("s", steps("label")))[0] == "two"
        time.sleep(3)  # the old release would have unloaded by now
        (tmp_path / "gate").touch()
        assert [next(each)[0] for each in streams] == ["one", "one"]
        assert [list(each) for each in streams] == [[], []]

    def test_a_restarted_server_streams(self, site, client):
        site.restart()
        assert next(client.predict_stream("s", steps("label")))[0] == "two"

    def test_a_release_that_cannot_stream_does_not_predict_instead(self, client, tmp_path):
        unsent = client.predict_stream("s", steps(1))
        client.update_deployment("s", save_pyfunc(tmp_path, "raise ValueError('predict ran')"))
        with pytest.raises(CannotStream):
            next(unsent)
        client.rollback_deployment("s")

    def test_a_delete_ends_the_stream_and_leaves_nothing(self, site, client, tmp_path):
        stream = client.predict_stream("s", steps(f"forever {tmp_path}/stopped"))
        unsent = client.predict_stream("s", steps(1))
        next(stream)
        client.delete_deployment("s")
        with pytest.raises(NotFound, match="unloaded during the stream"):
            list(stream)
        with pytest.raises(NotFound):
            next(unsent)
        assert client.target().repository.names() == []
        assert site.ready()


@pytest.mark.slow
def test_the_live_release_answers_the_streams_of_a_rollout(client, name, model, tmp_path):
    client.create_deployment(name, model, config={**THIS_PYTHON, "concurrency": 2})
    across = client.predict_stream(name, steps(1, tmp_path / "gate", "label"))
    next(across)
    client.update_deployment(name, save_streaming(tmp_path, "two"), config={"rollout": "100"})
    during = client.predict_stream(name, steps("label", tmp_path / "gate", "label"))
    assert next(during)[0] == "one"
    client.promote_deployment(name)
    (tmp_path / "gate").touch()
    assert [next(across)[0], next(during)[0]] == ["one", "one"]
    assert next(client.predict_stream(name, steps("label")))[0] == "two"


@pytest.mark.slow
def test_a_failed_update_leaves_no_streamer(client, name, tmp_path):
    client.create_deployment(name, save_onnx(tmp_path, scale_graph(2)))
    with pytest.raises(mlflow.MlflowException, match="secret KEY cannot be read"):
        client.update_deployment(name, save_streaming(tmp_path), config={**THIS_PYTHON, "secrets": "KEY=env:NOT_SET"})
    assert [each for each in client.target().repository.names() if name in each] == [name]


@pytest.mark.slow
def test_a_streamer_that_is_not_loaded_is_named_and_an_update_loads_it(model, tmp_path):
    with Triton(tmp_path, "--model-control-mode=explicit") as server:
        client = server.client(f"127.0.0.1:{free_port()},{server.address}")  # the first replica is down
        server.client().create_deployment("s", model, config=THIS_PYTHON)
        assert [list(client.predict_stream("s", steps(1))) for _ in range(2)] == [[1], [1]]
        requests.post(f"http://{server.address}/v2/repository/models/.mlflow-triton.s.streamer/unload", timeout=60)
        eventually(server.ready)
        with pytest.raises(InvalidState, match="has not loaded the streamer of 's'"):
            list(client.predict_stream("s", steps(1)))
        server.client().update_deployment("s")
        assert list(client.predict_stream("s", steps(1))) == [1]
