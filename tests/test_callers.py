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


def test_eight_creates_at_once_on_a_server_that_has_answered_nothing(server, tmp_path, caplog):
    gates = [tmp_path / f"gate{number}" for number in range(8)]
    models = {f"m{number}": gated(tmp_path, gate, number) for number, gate in enumerate(gates)}
    with ThreadPoolExecutor(8) as pool:
        creates = [pool.submit(server.client().create_deployment, *item) for item in models.items()]
        try:
            eventually(lambda: len(list(tmp_path.glob("*.reached"))) > 1)
        finally:
            for gate in gates:
                gate.touch()
    assert all(each.result()["changed"] for each in creates)
    assert "over HTTP" not in caplog.text
    assert server.client().server().replicas[0].trace_frequency(10) == 0
    assert [factor_of(server.client(), name) for name in models] == list(range(8))


def test_callers_are_answered_in_the_middle_of_a_create_an_update_and_a_rollback(server, name, tmp_path):
    client, gate = server.client(), tmp_path / "gate"
    client.create_deployment(f"{name}_other", scaler(tmp_path, "onnx", 5)[0])
    callers = [server.client() for _ in range(8)]

    def answers():
        return [factor_of(caller, f"{name}_other", timeout=5) for caller in callers]

    answers()
    with ThreadPoolExecutor() as pool:
        for verb, *arguments in (
            (client.create_deployment, gated(tmp_path, gate, 1)),
            (client.update_deployment, gated(tmp_path, gate, 2)),
            (client.rollback_deployment,),
        ):
            for path in tmp_path.glob("gate*"):
                path.unlink()
            change = pool.submit(verb, name, *arguments)
            try:
                eventually(gate.with_suffix(".reached").exists)
                assert answers() == [5] * 8
            finally:
                gate.touch()
            change.result()


def loads_over_http(front):
    return [path for path, *_ in front.seen if path.endswith("/load")]


def test_where_only_http_is_left_there_is_a_warning(server, name, tmp_path, caplog):
    with proxy(server.address, port=free_port(2)) as front:
        server.client(front.address).create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    assert len(loads_over_http(front)) == 1
    assert caplog.text.count("over HTTP, so its HTTP callers may wait") == 1


@pytest.mark.parametrize("named", ["{port}", "grpc://127.0.0.1:{port}"])
def test_a_grpc_port_that_is_named_is_used(server, name, tmp_path, named):
    with proxy(server.address, port=free_port(2)) as front:
        client = server.client(f"{front.address}?grpc={named.format(port=server.port + 1)}")
        client.create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    assert loads_over_http(front) == []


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
        assert (factor_of(client, "m"), factor_of(other.client(), "m")) == (1, 1)
        client.update_deployment("m", scaler(tmp_path, "onnx", 2)[0])
        assert (factor_of(client, "m"), factor_of(other.client(), "m")) == (2, 1)
