"""A client gives its connections back. test_shared_memory.py has the same for regions."""

import numpy as np
import psutil
import pytest
from support.servers import eventually

DATA = np.ones((1, 3), np.float32)


@pytest.fixture(params=["{0.address}", "{0.grpc_address}", "{0.address},{0.grpc_address}"], ids=["http", "grpc", "two"])
def client(request, zoo):
    return zoo.client(request.param.format(zoo))


@pytest.fixture
def opened(zoo):
    """A function that lists the connections to the server that this test has opened."""

    def connections():
        sockets = psutil.Process().net_connections()
        return {each.laddr for each in sockets if each.raddr and each.raddr.port in (zoo.port, zoo.port + 1)}

    before = connections()
    return lambda: connections() - before


def use(client):
    """Returns the client's server. While that is held, the garbage collector cannot close anything."""
    for _ in range(2):
        client.predict("rows", DATA)
    return client.server()


def test_close_leaves_no_connection(client, opened):
    server = use(client)
    assert len(opened()) == len(server.replicas)
    client.close()
    eventually(lambda: not opened(), 10)


def test_with_closes_after_an_error(client, opened):
    with pytest.raises(ZeroDivisionError), client as entered:
        server = use(entered)
        assert len(opened()) == len(server.replicas)
        raise ZeroDivisionError
    eventually(lambda: not opened(), 10)


def test_a_sequence_opens_no_connection_of_its_own(client, opened):
    server = use(client)
    with client.sequence("total") as sequence:
        sequence.predict([7])
        assert len(opened()) == len(server.replicas)


def test_a_closed_client_connects_again(client):
    use(client)
    client.close()
    client.close()
    assert client.predict("rows", DATA)["outputs"]["out"].tolist() == DATA.tolist()
