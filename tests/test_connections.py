"""What lies between the client and Triton can fail."""

import contextlib
import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support.models import assert_same, save_bundle
from support.proxy import proxy
from support.servers import environment, eventually, free_port
from support.zoo import model

from mlflow_triton.errors import ConnectionLost, ModelFailed, TimedOut, TritonError, Unavailable

DATA = np.ones((1, 3), np.float32)


def on_infer(spoil):
    def handle(request):
        return spoil(request) if "/infer" in request.path else request.reply(*request.forward())

    return handle


def works(client, data=DATA, name="rows", **options):
    assert_same(client.predict(name, data, **options)["outputs"]["out"], data)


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


def infers(front):
    return sum("/infer" in path for path, *_ in front.seen)


def test_a_request_that_gets_no_reply_is_delivered_twice_at_most(zoo):
    together, closing = threading.Barrier(12), threading.Event()

    def spoil(request):
        if closing.is_set():
            request.close_connection = True
        else:
            together.wait(30)
            request.reply(*request.forward())

    with proxy(zoo.address, on_infer(spoil)) as front, ThreadPoolExecutor(12) as pool:
        client = zoo.client(front.address)
        list(pool.map(works, [client] * 12))
        closing.set()
        with pytest.raises(ConnectionLost):
            works(client)
    assert infers(front) == 12 + 2


def test_a_replica_that_hangs_is_left_out_until_it_answers_again(zoo):
    awake = threading.Event()

    def handle(request):
        awake.wait()
        with contextlib.suppress(OSError):
            request.reply(*request.forward())

    def fails(client):
        try:
            works(client, timeout=2)
        except TimedOut:
            return True
        return False

    awake.set()
    with proxy(zoo.address, handle) as front:
        client = zoo.client(f"{front.address},{zoo.address}")
        works(client)
        awake.clear()
        try:
            eventually(lambda: fails(client))
            front.seen.clear()
            failures = []
            eventually(lambda: failures.append(fails(client)) or len(front.seen) > 1)  # through two probes
            assert not any(failures)
            assert infers(front) == 0
        finally:
            awake.set()
        eventually(lambda: works(client) or infers(front))


def test_a_calls_headers_and_query_go_with_every_question_that_it_needs(zoo, tmp_path):
    def gate(request):
        admitted = request.headers.get_all("Authorization") == ["Bearer mine"] and request.path.endswith("?team=a")
        request.reply(*(request.forward() if admitted else (401, b"")))

    options = {"headers": {"authorization": "Bearer mine"}, "query_params": {"team": "a"}}
    with proxy(zoo.address, gate) as front, environment(TRITON_TOKEN="the client's"):
        client = zoo.client(front.address)
        works(client, **options)
        with client.sequence("total", **options) as sequence:
            assert sequence.predict([7])["outputs"]["out"].item() == 7
        Image.new("L", (9, 9), 51).save(tmp_path / "grey.png")
        (answer,) = client.predict_images("grey", tmp_path / "grey.png", **options).values()
        assert answer["out"].max() == 51


TOO_LARGE = (
    "request JSON size of 9 bytes exceeds the maximum allowed input size of 8 bytes. "
    "Use --http-max-input-size to increase the limit."
)
FORGED = [
    "amount exceeds the maximum allowed",
    "message larger than max",
    "Request for unknown model: 'x' is not found",
    "Request timeout expired",
    "This API is restricted",
    "This protocol is restricted",
    "explicit model load / unload is not allowed",
    "failed to connect: socket closed",
]


@pytest.fixture(scope="module")
def parrot(zoo, tmp_path_factory):
    """A batched model that fails with its input as the whole message, unless that is "fine"."""
    body = """
    text = inputs['in'][0, 0].decode()
    if text != 'fine':
        code = pb.TritonError.INVALID_ARG if text.startswith('request') else pb.TritonError.INTERNAL
        return pb.InferenceResponse(error=pb.TritonError(text, code))
    outputs = {'out': inputs['in']}
    """
    files = model("m", body, {"in": ("BYTES", [1])}, {"out": ("BYTES", [1])}, "max_batch_size: 1000")
    path = save_bundle(tmp_path_factory.mktemp("parrot"), {path[2:]: text for path, text in files.items()})
    zoo.client().create_deployment("parrot", path)


@pytest.mark.parametrize("text", FORGED)
def test_a_models_words_do_not_decide_the_class_of_its_error(caller, parrot, text):
    with pytest.raises(ModelFailed, match=text):
        caller.predict("parrot", [[text]] * 8)


@pytest.mark.parametrize("text", [FORGED[0], TOO_LARGE])
def test_a_models_words_do_not_lower_the_body_limit(zoo, parrot, text):
    with proxy(zoo.address) as front:
        client = zoo.client(front.address)
        with pytest.raises(TritonError, match="exceeds the maximum"):
            client.predict("parrot", [[text]] * 2)
        front.seen.clear()
        client.predict("parrot", [["fine"]] * 200)
    assert infers(front) == 1
