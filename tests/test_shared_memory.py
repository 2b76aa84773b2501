"""Large tensors take shared memory by themselves, or the socket."""

import gc
import json
import os
import stat
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.forks import Process
from support.models import assert_same, write_files
from support.proxy import proxy
from support.servers import Triton, environment, eventually
from support.zoo import ZOO, model

from mlflow_triton.errors import ConnectionLost, ModelFailed, TimedOut
from mlflow_triton.inference.predictor import Predictor

LARGE = np.arange(1_500_000, dtype=np.float32).reshape(1000, -1)  # above gRPC's default limit of 4 MB


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {path: text for path, text in ZOO.items() if path.startswith("matrix/")}
    body = """
    import os
    array = inputs['in']
    if array[0, 0] == -1:
        open(os.environ['GATE'] + '.reached', 'a').write('x')
        while not os.path.exists(os.environ['GATE']): time.sleep(0.05)
    if array[0, 0] == -2:
        open(os.environ['GATE'] + '.raised', 'a').write('x')
        raise ValueError('no shared memory today')
    outputs = {'out': np.tile(array, 3) if array[0, 0] == -3 else array}
    """
    files.update(model("moody", body, {"in": ("FP32", [-1, -1])}, {"out": ("FP32", [-1, -1])}))
    gate = tmp_path_factory.mktemp("gate") / "gate"
    with Triton(write_files(tmp_path_factory.mktemp("shm"), files), env={"GATE": str(gate)}) as triton:
        triton.gate = gate
        yield triton


@pytest.fixture
def gate(server):
    """The file for which the model `moody` waits when its input starts with -1."""
    for path in server.gate.parent.iterdir():
        path.unlink()
    yield server.gate
    server.gate.touch()


def regions(server):
    with urllib.request.urlopen(f"http://{server.address}/v2/systemsharedmemory/status") as reply:
        return [f"/dev/shm/{each['name']}" for each in json.load(reply)]


def echo(client, data=LARGE):
    answer = client.predict("matrix", data)["outputs"]["out"]
    assert_same(answer, data)
    return answer


@pytest.fixture(autouse=True)
def no_regions_left(server):
    """The clients of earlier tests have released theirs."""
    gc.collect()
    eventually(lambda: not regions(server))


@pytest.fixture(params=["http", "grpc"])
def address(request, server):
    return server.grpc_address if request.param == "grpc" else server.address


@pytest.fixture
def client(server, address):
    with server.client(address) as opened:
        yield opened


def test_a_small_tensor_takes_the_socket(server, client):
    echo(client, LARGE[:1])
    assert regions(server) == []


def test_regions_are_reused(server, client):
    for _ in range(5):
        echo(client)
    assert len(regions(server)) == 2  # the second has room for the output too


def test_an_answer_is_not_overwritten_by_the_next(client):
    answers = [echo(client, LARGE + number) for number in range(5)]
    assert [answer[0, 0] for answer in answers] == [0, 1, 2, 3, 4]


def test_a_region_is_private(server, client):
    echo(client)
    (region,) = regions(server)
    assert stat.S_IMODE(os.stat(region).st_mode) == 0o600


def test_a_dropped_client_releases_its_regions(server, address):
    client = server.client(address)
    echo(client)
    (region,) = regions(server)
    del client
    gc.collect()
    assert regions(server) == []
    assert not os.path.exists(region)


def test_close_releases_the_regions(server, client):
    echo(client)
    (region,) = regions(server)
    held = client.server()  # so that the garbage collector cannot do the work
    client.close()
    assert regions(server) == []
    assert not os.path.exists(region)
    del held


def test_close_releases_the_regions_of_a_single_replica(server, client):
    replicas = client.server()
    pinned = Predictor(replicas.only(replicas.replicas[0]), "matrix")
    pinned.predict(LARGE)
    assert len(regions(server)) == 1
    client.close()
    assert regions(server) == []


def test_a_call_that_close_overtakes_ends_and_releases_its_region(server, client, gate):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.predict, "moody", LARGE - 1)
        eventually(gate.with_suffix(".reached").exists)
        held = client.server()
        client.close()
        gate.touch()
    assert_same(call.result()["outputs"]["out"], LARGE - 1)
    assert regions(server) == []
    del held


def test_it_can_be_turned_off(server, address):
    with environment(TRITON_SHARED_MEMORY="off"):
        client = server.client(address)
    echo(client)
    assert regions(server) == []


def test_the_tensors_stay_off_the_socket(server):
    with proxy(server.address) as front, server.client(front.address) as client:
        echo(client)
        echo(client)
    assert max(len(request.body) for request in front.seen) < 1000


@pytest.mark.extended
def test_calls_go_on_after_a_restart_of_the_server(server):
    with server.client() as client:
        echo(client)
        echo(client)
        server.restart()
        echo(client)
        echo(client)


def test_a_server_that_refuses_is_asked_once(server):
    def handle(request):
        if "register" in request.path:
            request.reply(400, b'{"error": "Unable to open shared memory region"}')
        else:
            request.relay()

    with proxy(server.address, handle) as front:
        client = server.client(front.address)
        echo(client)
        echo(client)
    (asked,) = (request.path.split("/")[-2] for request in front.seen if request.path.endswith("/register"))
    assert not os.path.exists(f"/dev/shm/{asked}")


def warmed_up(client):
    """Its outputs, too, now take shared memory."""
    for _ in range(2):
        client.predict("moody", LARGE)
    return client


@pytest.mark.slow
@pytest.mark.parametrize("failure", [TimedOut, ConnectionLost])
def test_a_region_that_the_server_may_still_write_to_is_not_reused_and_is_freed_later(server, gate, failure):
    def handle(request):
        if cut and "/infer" in request.path:
            threading.Thread(target=request.forward).start()
            eventually(gate.with_suffix(".reached").exists)
            request.close_connection = True
        else:
            request.relay()

    cut = False
    with proxy(server.address, handle) as front, warmed_up(server.client(front.address)) as client:
        front.seen.clear()
        cut = failure is ConnectionLost
        with pytest.raises(failure):
            client.predict("moody", LARGE - 1, timeout=30 if cut else 1)
        cut = False
        held = regions_sent(front)
        front.seen.clear()
        echo(client)
        assert not held & regions_sent(front)
        assert held & set(regions(server))
        gate.touch()
        eventually(lambda: not held & set(regions(server)))
        eventually(lambda: not any(map(os.path.exists, held)))


def regions_sent(front):
    inputs = [json.loads(request.body)["inputs"][0] for request in front.seen if "/infer" in request.path]
    return {f"/dev/shm/{tensor['parameters']['shared_memory_region']}" for tensor in inputs}


def test_a_models_words_about_shared_memory_do_not_run_it_again(server, gate):
    with warmed_up(server.client()) as client, pytest.raises(ModelFailed, match="no shared memory today"):
        client.predict("moody", LARGE - 2)
    assert gate.with_suffix(".raised").read_text() == "x"


def test_an_output_that_outgrows_its_room_takes_the_socket(client):
    assert_same(warmed_up(client).predict("moody", LARGE - 3)["outputs"]["out"], np.tile(LARGE - 3, 3))


def use_and_die(address):
    from mlflow.deployments import get_deploy_client

    client = get_deploy_client(f"triton://{address}")
    echo(client)
    os._exit(0)


def test_a_killed_clients_region_is_released_by_the_next_client(server):
    child = Process(target=use_and_die, args=[server.address])
    child.start()
    child.join()
    (abandoned,) = regions(server)
    with server.client() as client:
        echo(client)
        assert abandoned not in regions(server)
    assert not os.path.exists(abandoned)
