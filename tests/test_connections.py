"""What lies between the client and Triton can fail."""

import gzip

import numpy as np
import pytest
from support.models import assert_same
from support.proxy import proxy
from support.servers import free_port

from mlflow_triton.errors import ConnectionLost, TritonError, Unavailable

DATA = np.ones((1, 3), np.float32)


def on_infer(spoil):
    def handle(request):
        return spoil(request) if "/infer" in request.path else request.reply(*request.forward())

    return handle


def works(client, data=DATA, model="rows", **options):
    assert_same(client.predict(model, data, **options)["outputs"]["out"], data)


def test_one_connection_and_one_look_at_the_config(zoo):
    with proxy(zoo.address) as front:
        client = zoo.client(front.address)
        works(client)
        works(client, query_params={"a b": "c&d"})
        works(client, compression="gzip")
    paths = [path.removeprefix("/v2/models/rows/") for path, *_ in front.seen]
    assert paths == ["config", "infer", "infer?a+b=c%26d", "infer"]
    assert gzip.decompress(front.seen[-1][2]) == front.seen[1][2]
    assert len({peer for *_, peer in front.seen}) == 1


def test_stale_connections_and_chunked_replies(zoo):
    def handle(request):
        status, body, headers = request.forward()
        request.send_response(status)
        for header in {**headers, "Transfer-Encoding": "chunked"}.items():
            request.send_header(*header)
        request.end_headers()
        request.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b"")))
        request.close_connection = True  # without saying so

    with proxy(zoo.address, handle) as front:
        client = zoo.client(front.address)
        for _ in range(3):
            works(client)


def test_503_is_retried_a_few_times_but_never_for_a_sequence(zoo):
    refusals = [2]

    def spoil(request):
        refusals[0] -= 1
        request.reply(*((503, b'{"error": "Exceeds maximum queue size"}') if refusals[0] >= 0 else request.forward()))

    with proxy(zoo.address, on_infer(spoil)) as front:
        client = zoo.client(front.address)
        works(client)
        refusals[0] = 100
        with pytest.raises(Unavailable, match="queue size"):
            works(client)
        assert refusals == [96]
        with pytest.raises(Unavailable), client.sequence("total") as sequence:
            sequence.predict([7])
    steps = [(b'"sequence_end":true' in body, body[-4]) for path, _, body, _ in front.seen if "total/infer" in path]
    assert steps == [(False, 7), (True, 0)]


def test_failover_between_replicas(zoo):
    with proxy(zoo.address, on_infer(lambda request: request.reply(503, b"<html>"))) as full:
        client = zoo.client(f"127.0.0.1:{free_port()},grpc://127.0.0.1:{free_port()},{full.address},{zoo.address}")
        for _ in range(8):
            works(client)
    assert sum("infer" in path for path, *_ in full.seen) <= 1


@pytest.mark.parametrize(
    ("spoil", "kind", "said"),
    [
        (
            lambda r: r.reply(200, b"<html>Sign in</html>", {"Content-Type": "text/html"}),
            TritonError,
            "not Triton's.*text/html.*Sign in",
        ),
        (lambda r: r.reply(404, b"nginx"), TritonError, "not Triton's: HTTP 404"),
        (lambda r: r.reply(502, b"<h1>Bad Gateway</h1>"), ConnectionLost, "Bad Gateway"),
        (lambda r: r.reply(200, r.forward()[1][:-4], r.forward()[2]), TritonError, "not Triton's"),
        (
            lambda r: (r.reply(200, b"{", announce=99), setattr(r, "close_connection", True)),
            ConnectionLost,
            "truncated",
        ),
        (lambda r: r.wfile.write(b"SSH-2.0\r\n"), TritonError, "did not answer in HTTP"),
    ],
    ids=["html", "404", "502", "short tensor", "truncated", "not http"],
)
def test_replies_that_are_not_tritons(zoo, spoil, kind, said):
    with proxy(zoo.address, on_infer(spoil)) as front, pytest.raises(kind, match=said):
        works(zoo.client(front.address))


def test_a_body_limit_is_learnt_and_the_rows_are_split(zoo):
    def spoil(request):
        request.reply(*((413, b"<html>") if len(request.body) > 20_000 else request.forward()))

    data = np.arange(30_000, dtype=np.float32).reshape(-1, 10)
    with proxy(zoo.address, on_infer(spoil)) as front:
        client = zoo.client(front.address)
        works(client, data, "wide")
        front.seen.clear()
        works(client, data, "wide")
    assert max(len(body) for _, _, body, _ in front.seen) <= 20_000
