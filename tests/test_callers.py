"""A deployment does not hold up the callers of other models."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.models import factor_of, gated, scaler
from support.proxy import proxy
from support.servers import Triton, eventually, free_port


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With one HTTP thread, a load over HTTP is sure to hold up every caller."""
    with Triton(tmp_path_factory.mktemp("repository"), "--http-thread-count=1") as triton:
        yield triton


@pytest.fixture
def new_server(tmp_path):
    with Triton(tmp_path / "repository", "--http-thread-count=1") as triton:
        yield triton


@pytest.mark.extended
def test_eight_creates_at_once_on_a_server_that_has_answered_nothing(new_server, tmp_path, caplog):
    gates = [tmp_path / f"gate{number}" for number in range(8)]
    models = {f"m{number}": gated(tmp_path, gate, number) for number, gate in enumerate(gates)}
    with ThreadPoolExecutor(8) as pool:
        creates = [pool.submit(new_server.client().create_deployment, *item) for item in models.items()]
        try:
            eventually(lambda: len(list(tmp_path.glob("*.reached"))) > 1)
        finally:
            for gate in gates:
                gate.touch()
    assert all(each.result()["changed"] for each in creates)
    assert "over HTTP" not in caplog.text
    assert new_server.client().server().replicas[0].trace_frequency(10) == 0
    assert [factor_of(new_server.client(), name) for name in models] == list(range(8))


@pytest.fixture(scope="module")
def callers(server, tmp_path_factory):
    """Clients that are connected already, and have called the model `other`."""
    server.client().create_deployment("other", scaler(tmp_path_factory.mktemp("other"), "onnx", 5)[0])
    clients = [server.client() for _ in range(8)]
    for client in clients:
        factor_of(client, "other")
    return clients


def answers_during(callers, gate, change, *arguments):
    """What `other` answers while the change waits at its gate."""
    reached = gate.with_suffix(".reached")
    gate.unlink(missing_ok=True)
    reached.unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        changing = pool.submit(change, *arguments)
        try:
            eventually(reached.exists)
            answers = [factor_of(caller, "other", timeout=5) for caller in callers]
        finally:
            gate.touch()
    changing.result()
    return answers


def test_callers_are_answered_during_a_create(server, callers, name, tmp_path):
    gate = tmp_path / "gate"
    assert answers_during(callers, gate, server.client().create_deployment, name, gated(tmp_path, gate, 1)) == [5] * 8


@pytest.mark.extended
def test_callers_are_answered_during_an_update(server, callers, name, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    server.client().create_deployment(name, gated(tmp_path, gate, 1))
    assert answers_during(callers, gate, server.client().update_deployment, name, gated(tmp_path, gate, 2)) == [5] * 8


@pytest.mark.extended
def test_callers_are_answered_during_a_rollback(server, callers, name, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    server.client().create_deployment(name, gated(tmp_path, gate, 1))
    server.client().update_deployment(name, gated(tmp_path, gate, 2))
    assert answers_during(callers, gate, server.client().rollback_deployment, name) == [5] * 8


def loads_over_http(front):
    return [request.path for request in front.seen if request.path.endswith("/load")]


def test_where_only_http_is_left_there_is_a_warning(server, name, tmp_path, caplog):
    with proxy(server.address, port=free_port(2)) as front:
        server.client(front.address).create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    assert len(loads_over_http(front)) == 1
    assert caplog.text.count("over HTTP, so its HTTP callers may wait") == 1


@pytest.mark.slow
@pytest.mark.parametrize("named", ["{port}", "grpc://127.0.0.1:{port}"])
def test_a_grpc_port_that_is_named_is_used(server, name, tmp_path, named):
    with proxy(server.address, port=free_port(2)) as front:
        client = server.client(f"{front.address}?grpc={named.format(port=server.port + 1)}")
        client.create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    assert loads_over_http(front) == []


@pytest.mark.extended
def test_another_server_on_the_next_port_is_left_alone(tmp_path):
    port = free_port(2)
    with (
        Triton(tmp_path / "repository") as ours,
        Triton(tmp_path / "repository", f"--grpc-port={port + 1}") as other,
        proxy(ours.address, port=port) as front,
    ):
        client = ours.client(front.address)
        client.create_deployment("m", scaler(tmp_path, "onnx", 1)[0])
        assert "loading: m" not in other.log.read_text()
        other.restart()  # it now serves the same model, and has statistics like ours
        assert factor_of(client, "m") == 1
        assert factor_of(other.client(), "m") == 1
        client.update_deployment("m", scaler(tmp_path, "onnx", 2)[0])
        assert factor_of(client, "m") == 2
        assert factor_of(other.client(), "m") == 1
