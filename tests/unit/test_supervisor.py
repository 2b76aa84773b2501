"""The host blames only the request at fault."""

import contextlib
import time

import numpy as np
import psutil
import pytest
from support.hosts import Caller, supervise
from support.models import save_pyfunc

from mlflow_triton.runtime.host.supervisor import SMALL_WORKER_BYTES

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


def count_workers(folder):
    count = 0
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            count += str(folder) in " ".join(child.cmdline())
    return count


@pytest.mark.parametrize(
    ("held_bytes", "has_neighbour", "most_workers"),
    [(0, True, 2), (0, False, 1), (SMALL_WORKER_BYTES, True, 1)],
    ids=["small", "nobody waits", "large"],
)
def test_a_small_workers_successor_loads_while_a_hang_holds_others_up(
    tmp_path, held_bytes, has_neighbour, most_workers
):
    model = save_pyfunc(tmp_path, "time.sleep(model_input[0])\nreturn 1", load=f"self.held = b'x' * {held_bytes}")
    hung = Caller([600])
    neighbours = [Caller([0])] if has_neighbour else []
    with contextlib.closing(supervise(tmp_path / "release", model, predict_timeout=3)) as supervisor:
        supervisor.run([hung, *neighbours], 0)
        counts = []
        while not hung.is_over:
            counts.append(count_workers(tmp_path))
            time.sleep(0.05)
        assert max(counts) == most_workers
        assert "did not answer in 3 s" in hung.next()["error"]
        assert all(each.next() == 1 for each in neighbours)


def test_a_slow_call_that_ends_in_time_keeps_its_worker(tmp_path):
    body = "import os\ntime.sleep(model_input[0])\nreturn os.getpid()"
    slow, neighbour = Caller([2.5]), Caller([0])
    model = save_pyfunc(tmp_path, body, load="time.sleep(5)")
    with contextlib.closing(supervise(tmp_path / "release", model, predict_timeout=6)) as supervisor:
        supervisor.run([slow, neighbour], 0)
        assert slow.next() == neighbour.next()
        assert count_workers(tmp_path) == 1
