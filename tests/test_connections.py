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
        if "/infer" in request.path:
            spoil(request)
        else:
            request.relay()

    return handle


def infers(front):
    return [request for request in front.seen if "/infer" in request.path]


def works(client, data=DATA, name="rows", **options):
    assert_same(client.predict(name, data, **options)["outputs"]["out"], data)


@pytest.fixture
def front(zoo):
    with proxy(zoo.address) as server:
        yield server


def test_calls_share_one_connection(zoo, front):
    client = zoo.client(front.address)
    works(client)
    works(client)
    assert len({request.peer for request in front.seen}) == 1


def test_the_config_is_read_once(zoo, front):
    client = zoo.client(front.address)
    works(client)
    works(client)
    assert [request.path.removeprefix("/v2/models/rows/") for request in front.seen] == ["config", "infer", "infer"]


def test_a_query_is_escaped(zoo, front):
    works(zoo.client(front.address), query_params={"a b": "c&d"})
    assert front.seen[-1].path == "/v2/models/rows/infer?a+b=c%26d"


def test_a_compressed_body_holds_the_same_bytes(zoo, front):
    client = zoo.client(front.address)
    works(client)
    works(client, compression="gzip")
    plain, compressed = infers(front)
    assert gzip.decompress(compressed.body) == plain.body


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


def refusing(times):
    """A server whose queue is full for the first so many requests."""

    def spoil(request):
        if len(infers(request.server)) <= times:
            request.reply(503, b'{"error": "Exceeds maximum queue size"}')
        else:
            request.relay()

    return on_infer(spoil)


def test_a_refused_request_is_sent_again(zoo):
    with proxy(zoo.address, refusing(2)) as front:
        works(zoo.client(front.address))
    assert len(infers(front)) == 3


def test_a_refused_request_is_sent_four_times_at_most(zoo):
    with proxy(zoo.address, refusing(100)) as front, pytest.raises(Unavailable, match="queue size"):
        works(zoo.client(front.address))
    assert len(infers(front)) == 4


def test_a_refused_step_of_a_sequence_is_not_sent_again(zoo):
    with (
        proxy(zoo.address, refusing(100)) as front,
        pytest.raises(Unavailable),
        zoo.client(front.address).sequence("total") as sequence,
    ):
        sequence.predict([7])
    step, end = infers(front)
    assert step.body.endswith(np.int32(7).tobytes())
    assert b'"sequence_end":true' not in step.body
    assert end.body.endswith(np.int32(0).tobytes())
    assert b'"sequence_end":true' in end.body


def test_replicas_that_are_down_or_full_are_left_out(zoo):
    with proxy(zoo.address, on_infer(lambda request: request.reply(503, b"<html>"))) as full:
        client = zoo.client(f"127.0.0.1:{free_port()},grpc://127.0.0.1:{free_port()},{full.address},{zoo.address}")
        for _ in range(8):
            works(client)
    assert len(infers(full)) == 1


def shorten_tensor(request):
    status, body, headers = request.forward()
    request.reply(status, body[:-4], headers)


def truncate(request):
    request.reply(200, b"{", announce=99)
    request.close_connection = True


@pytest.mark.parametrize(
    ("spoil", "kind", "said"),
    [
        (
            lambda request: request.reply(200, b"<html>Sign in</html>", {"Content-Type": "text/html"}),
            TritonError,
            "not Triton's.*text/html.*Sign in",
        ),
        (lambda request: request.reply(404, b"nginx"), TritonError, "not Triton's: HTTP 404"),
        (lambda request: request.reply(502, b"<h1>Bad Gateway</h1>"), ConnectionLost, "Bad Gateway"),
        (shorten_tensor, TritonError, "not Triton's"),
        (truncate, ConnectionLost, "truncated"),
        (lambda request: request.wfile.write(b"SSH-2.0\r\n"), TritonError, "did not answer in HTTP"),
    ],
    ids=["html", "404", "502", "short tensor", "truncated", "not http"],
)
def test_replies_that_are_not_tritons(zoo, spoil, kind, said):
    with proxy(zoo.address, on_infer(spoil)) as front, pytest.raises(TritonError, match=said) as caught:
        works(zoo.client(front.address))
    assert caught.type is kind


def test_a_body_limit_is_learnt_and_the_rows_are_split(zoo):
    def spoil(request):
        if len(request.body) > 20_000:
            request.reply(413, b"<html>")
        else:
            request.relay()

    data = np.arange(30_000, dtype=np.float32).reshape(-1, 10)
    with proxy(zoo.address, on_infer(spoil)) as front:
        client = zoo.client(front.address)
        works(client, data, "wide")
        front.seen.clear()
        works(client, data, "wide")
    assert max(len(request.body) for request in front.seen) <= 20_000


def test_a_request_that_gets_no_reply_is_delivered_twice_at_most(zoo):
    together = threading.Barrier(12)
    closing = threading.Event()

    def spoil(request):
        if closing.is_set():
            request.close_connection = True
        else:
            together.wait(30)
            request.relay()

    with proxy(zoo.address, on_infer(spoil)) as front, ThreadPoolExecutor(12) as pool:
        client = zoo.client(front.address)
        list(pool.map(works, [client] * 12))
        closing.set()
        with pytest.raises(ConnectionLost):
            works(client)
    assert len(infers(front)) == 12 + 2


@pytest.mark.extended
def test_a_replica_that_hangs_is_left_out_until_it_answers_again(zoo):
    awake = threading.Event()

    def handle(request):
        awake.wait()
        with contextlib.suppress(OSError):
            request.relay()

    def fails(client):
        try:
            works(client, timeout=2)
        except TimedOut:
            return True
        return False

    def requests_seen_after_a_call(client):
        works(client, timeout=2)
        return len(front.seen)

    awake.set()
    with proxy(zoo.address, handle) as front:
        client = zoo.client(f"{front.address},{zoo.address}")
        works(client)
        awake.clear()
        try:
            eventually(lambda: fails(client))
            front.seen.clear()
            eventually(lambda: requests_seen_after_a_call(client) > 1)  # two probes
            assert infers(front) == []
        finally:
            awake.set()
        eventually(lambda: requests_seen_after_a_call(client) and infers(front))


class TestHeadersAndQueryGoWithEveryRequestOfACall:
    @pytest.fixture
    def options(self):
        return {"headers": {"authorization": "Bearer mine"}, "query_params": {"team": "a"}}

    @pytest.fixture
    def gated_client(self, zoo):
        def gate(request):
            if request.headers.get_all("Authorization") == ["Bearer mine"] and request.path.endswith("?team=a"):
                request.relay()
            else:
                request.reply(401, b"")

        with proxy(zoo.address, gate) as front, environment(TRITON_TOKEN="the client's"):
            yield zoo.client(front.address)

    def test_predict(self, gated_client, options):
        works(gated_client, **options)

    def test_sequence(self, gated_client, options):
        with gated_client.sequence("total", **options) as sequence:
            assert sequence.predict([7])["outputs"]["out"].item() == 7

    def test_predict_images(self, gated_client, options, tmp_path):
        Image.new("L", (9, 9), 51).save(tmp_path / "grey.png")
        (answer,) = gated_client.predict_images("grey", tmp_path / "grey.png", **options).values()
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
    path = save_bundle(
        tmp_path_factory.mktemp("parrot"), {path.removeprefix("m/"): text for path, text in files.items()}
    )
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
    assert len(infers(front)) == 1
