"""Large tensors take shared memory by themselves, or the socket."""

import gc
import json
import os
import threading
import urllib.request

import numpy as np
import pytest
from support.forks import PROCESSES
from support.models import assert_same, write_files
from support.proxy import proxy
from support.servers import Triton, environment, eventually
from support.zoo import ZOO, model

from mlflow_triton.errors import ConnectionLost, ModelFailed, TimedOut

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


def regions(server):
    with urllib.request.urlopen(f"http://{server.address}/v2/systemsharedmemory/status") as reply:
        return [f"/dev/shm/{each['name']}" for each in json.load(reply)]


def echo(client, data=LARGE):
    answer = client.predict("matrix", data)["outputs"]["out"]
    assert_same(answer, data)
    return answer


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_regions_are_private_reused_never_aliased_and_released(server, protocol):
    client = server.client(server.grpc_address if protocol == "grpc" else None)
    echo(client, LARGE[:1])
    assert regions(server) == []
    answers = [echo(client, LARGE + number) for number in range(5)]
    assert [answer[0, 0] for answer in answers] == [0, 1, 2, 3, 4]
    used = regions(server)
    assert 1 <= len(used) <= 2
    assert {os.stat(path).st_mode & 0o777 for path in used} == {0o600}
    del client
    gc.collect()
    assert (regions(server), any(map(os.path.exists, used))) == ([], False)
    with environment(TRITON_SHARED_MEMORY="off"):
        client = server.client(server.grpc_address if protocol == "grpc" else None)
        echo(client)
    assert regions(server) == []


def test_the_tensors_stay_off_the_socket_and_a_restart_is_ridden_out(server):
    with proxy(server.address) as front:
        client = server.client(front.address)
        echo(client)
        echo(client)
        assert max(len(body) for _, _, body, _ in front.seen) < 1000
        server.restart()
        echo(client)
        echo(client)
        del client
        gc.collect()


def test_a_server_that_refuses_is_asked_once(server):
    def handle(request):
        request.reply(
            *(
                (400, b'{"error": "Unable to open shared memory region"}')
                if "register" in request.path
                else request.forward()
            )
        )

    with proxy(server.address, handle) as front:
        client = server.client(front.address)
        echo(client)
        echo(client)
    (asked,) = (path.split("/")[-2] for path, *_ in front.seen if path.endswith("/register"))
    assert not os.path.exists(f"/dev/shm/{asked}")


def warmed_up(client):
    """Its outputs, too, now take shared memory."""
    for _ in range(2):
        client.predict("moody", LARGE)
    return client


@pytest.mark.parametrize("failure", [TimedOut, ConnectionLost])
def test_a_region_that_the_server_may_still_write_to_is_not_reused_and_is_freed_later(server, failure):
    def handle(request):
        if cut and "/infer" in request.path:
            threading.Thread(target=request.forward).start()
            eventually(server.gate.with_suffix(".reached").exists)
            request.close_connection = True
        else:
            request.reply(*request.forward())

    for path in server.gate.parent.iterdir():
        path.unlink()
    cut = False
    with proxy(server.address, handle) as front:
        client = warmed_up(server.client(front.address))
        front.seen.clear()
        cut = failure is ConnectionLost
        with pytest.raises(failure):
            client.predict("moody", LARGE - 1, timeout=30 if cut else 1)
        cut = False
        held = {region_in(body) for path, _, body, _ in front.seen if "/infer" in path}
        front.seen.clear()
        echo(client)
        assert not held & {region_in(body) for path, _, body, _ in front.seen if "/infer" in path}
        assert held & set(regions(server))
        server.gate.touch()
        eventually(lambda: not held & set(regions(server)) and not any(map(os.path.exists, held)))
        del client
        gc.collect()


def region_in(body):
    return f"/dev/shm/{json.loads(body)['inputs'][0]['parameters']['shared_memory_region']}"


def test_a_models_words_about_shared_memory_do_not_run_it_again(server):
    with pytest.raises(ModelFailed, match="no shared memory today"):
        warmed_up(server.client()).predict("moody", LARGE - 2)
    assert server.gate.with_suffix(".raised").read_text() == "x"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_output_that_outgrows_its_room_takes_the_socket(server, protocol):
    client = warmed_up(server.client(server.grpc_address if protocol == "grpc" else None))
    assert_same(client.predict("moody", LARGE - 3)["outputs"]["out"], np.tile(LARGE - 3, 3))


def use_and_die(address):
    from mlflow.deployments import get_deploy_client

    client = get_deploy_client(f"triton://{address}")
    echo(client)
    os._exit(0)


def test_a_killed_clients_region_is_released_by_the_next_client(server):
    gc.collect()
    eventually(lambda: not regions(server))
    child = PROCESSES.Process(target=use_and_die, args=[server.address])
    child.start()
    child.join()
    (abandoned,) = regions(server)
    client = server.client()
    echo(client)
    assert (abandoned in regions(server), os.path.exists(abandoned)) == (False, False)
