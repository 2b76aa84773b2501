"""Replies in parts, and cancellation, between the host and a real worker."""

import pytest
from support.hosts import Caller, supervise
from support.models import save_pyfunc
from support.servers import eventually

from mlflow_triton.runtime.host.jobs import CANCELLED

pytestmark = pytest.mark.slow

STREAMING = """
def chunks(self, context, model_input, params=None):
    try:
        for number in range(model_input["count"]):
            while number and not os.path.exists(model_input["gate"]):
                time.sleep(0.01)
            yield 6 // (3 - number) if model_input["count"] < 9 else time.sleep(0.01)
    finally:
        open(model_input["gate"] + ".closed", "w").close()
"""


@pytest.fixture(scope="module", params=[1, 2], ids=["on the main thread", "in a pool"])
def send(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    head = "predict_stream = chunks\n    def predict(self, context, model_input, params=None):"
    model = save_pyfunc(folder, "return 'whole'", head=head, preamble=STREAMING)
    host = supervise(folder, model, concurrency=request.param)

    def send(data, **flags):
        caller = Caller(data, **flags)
        host.run([caller], until=0)
        return caller

    yield send
    host.close()


def test_each_part_arrives_before_the_next_is_made(send, tmp_path):
    stream = send({"count": 2, "gate": str(tmp_path / "gate")}, stream=True)
    assert stream.next() == 2
    (tmp_path / "gate").touch()
    assert [stream.next(), stream.next()] == [3, None]


def test_an_error_in_the_middle_ends_the_stream(send, tmp_path):
    stream = send({"count": 5, "gate": str(tmp_path)}, stream=True)
    assert [stream.next() for _ in range(3)] == [2, 3, 6]
    assert stream.next()["error"].startswith("The model raised ZeroDivisionError")


def test_a_cancelled_stream_is_closed_and_frees_the_worker(send, tmp_path):
    (tmp_path / "gate").touch()
    stream = send({"count": 10**9, "gate": str(tmp_path / "gate")}, stream=True)
    stream.next()
    stream.has_gone = True
    eventually((tmp_path / "gate.closed").exists)
    assert next(filter(None, iter(stream.next, "never"))) == CANCELLED
    assert send("x").next() == "whole"
