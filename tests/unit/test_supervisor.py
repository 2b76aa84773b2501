"""The host blames only the request at fault."""

import contextlib

import numpy as np
import pytest
from support.hosts import Caller, supervise
from support.models import save_pyfunc

pytestmark = pytest.mark.slow

LITTLE_MEMORY = (
    "import psutil, resource; "
    "resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (150 << 20),) * 2)"
)


def test_a_request_that_kills_each_worker_on_its_way_in_fails_alone(tmp_path):
    model = save_pyfunc(tmp_path, "return 1", load=LITTLE_MEMORY)
    large, small = Caller(np.zeros(200 << 20, np.uint8)), Caller([1])
    with contextlib.closing(supervise(tmp_path / "release", model)) as supervisor:
        supervisor.run([large, small], 0)
        assert "died while it read the request" in large.next()["error"]
        assert small.next() == 1


def test_waiting_behind_concurrent_calls_is_no_hang(tmp_path):
    model = save_pyfunc(tmp_path, "time.sleep(1.5)\nreturn len(model_input)")
    callers = [Caller(np.zeros(6)) for _ in range(7)]
    options = {"predict_timeout": 4, "concurrency": 2, "max_batch_size": 6}
    with contextlib.closing(supervise(tmp_path / "release", model, **options)) as supervisor:
        supervisor.run(callers, 0)
        assert [caller.next() for caller in callers] == [6] * 7


def test_a_call_that_freezes_all_threads_fails_alone(tmp_path):
    body = "import re\ntime.sleep(model_input[0])\nreturn bool(re.match('(a+)+$', 'a' * model_input[1] + 'b'))"
    before, frozen, after = Caller([1, 1]), Caller([0.2, 99]), Caller([1, 1])
    options = {"predict_timeout": 4, "concurrency": 4}
    with contextlib.closing(supervise(tmp_path / "release", save_pyfunc(tmp_path, body), **options)) as supervisor:
        supervisor.run([before, frozen, after], 0)
        assert before.next() is False
        assert "did not answer in 4 s" in frozen.next()["error"]
        assert after.next() is False
