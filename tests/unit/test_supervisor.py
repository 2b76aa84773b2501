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


SLEEP = "time.sleep(model_input[0])\nreturn 1"
SLEEP_AND_GIVE_PID = "import os\ntime.sleep(model_input[0])\nreturn os.getpid()"
SECOND_WORKER = "so a second worker starts"
LARGE = f"self.held = b'x' * {SMALL_WORKER_BYTES}"
LARGE_CHILD = f"""import subprocess, sys; \
code = "held = b'x' * {SMALL_WORKER_BYTES}; print(flush=True); input()"; \
self.child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1); \
self.child.stdout.readline()"""


def count_workers(folder):
    count = 0
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            count += str(folder) in " ".join(child.cmdline())
    return count


@pytest.mark.parametrize(
    ("load", "has_neighbour", "most_workers"),
    [("pass", True, 2), ("pass", False, 1), (LARGE, True, 1), (LARGE_CHILD, True, 1)],
    ids=["small", "nobody waits", "large", "large with its child"],
)
def test_a_small_workers_successor_loads_while_a_hang_holds_others_up(
    tmp_path, capfd, load, has_neighbour, most_workers
):
    model = save_pyfunc(tmp_path, SLEEP, load=load)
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
    assert "WARNING The worker did not answer in 3 s" in capfd.readouterr().err


def test_slow_calls_that_end_in_time_keep_their_worker_and_start_only_one_other(tmp_path, capfd):
    callers = [Caller([3.0]), Caller([2.5]), Caller([0])]
    model = save_pyfunc(tmp_path, SLEEP_AND_GIVE_PID, load="time.sleep(5)")
    with contextlib.closing(supervise(tmp_path / "release", model, predict_timeout=6)) as supervisor:
        supervisor.run(callers, 0)
        assert len({caller.next() for caller in callers}) == 1
        assert count_workers(tmp_path) == 1
        assert supervisor.restarts.count == 0
    assert capfd.readouterr().err.count(SECOND_WORKER) == 1


def test_a_slow_call_leaves_the_other_threads_of_its_worker_in_use(tmp_path, capfd):
    slow, others = Caller([4]), [Caller([0.5]) for _ in range(5)]
    model = save_pyfunc(tmp_path, SLEEP_AND_GIVE_PID, load="time.sleep(5)")
    with contextlib.closing(supervise(tmp_path / "release", model, predict_timeout=6, concurrency=2)) as supervisor:
        supervisor.run([slow, *others], 0)
        assert len({caller.next() for caller in (slow, *others)}) == 1
    assert SECOND_WORKER not in capfd.readouterr().err


def test_a_call_that_computes_has_more_time_while_its_successor_loads(tmp_path):
    body = "end = time.monotonic() + model_input[0]\nwhile time.monotonic() < end: pass\nreturn 1"
    slowed, neighbour = Caller([4.0]), Caller([0.0])
    model = save_pyfunc(tmp_path, body, load="time.sleep(4)")
    with contextlib.closing(supervise(tmp_path / "release", model, predict_timeout=3)) as supervisor:
        supervisor.run([slowed, neighbour], 0)
        assert slowed.next() == neighbour.next() == 1


def test_a_model_that_cannot_run_twice_gets_its_successor_after_the_hang(tmp_path):
    load = (
        f"import subprocess; self.lock = open('{tmp_path}/lock', 'w'); "
        "locking = subprocess.run(['flock', '--nonblock', '0'], stdin=self.lock); "
        "time.sleep(6 * locking.returncode + 4); locking.check_returncode()"
    )
    hung, neighbour = Caller([600]), Caller([0])
    model = save_pyfunc(tmp_path, SLEEP, load=load)
    with contextlib.closing(supervise(tmp_path / "release", model, predict_timeout=8)) as supervisor:
        supervisor.run([hung, neighbour], 0)
        assert "did not answer in 8 s" in hung.next()["error"]
        assert neighbour.next() == 1


def test_a_merged_call_that_outlasts_a_quarter_of_the_timeout_keeps_its_worker(tmp_path, capfd):
    body = "time.sleep(model_input.max())\nreturn model_input + 1"
    callers = [Caller(np.array([26.0])), Caller(np.array([0.0]))]
    model = save_pyfunc(tmp_path, body, input_example=np.zeros(2))
    with contextlib.closing(supervise(tmp_path / "release", model, predict_timeout=99, max_batch_size=8)) as supervisor:
        supervisor.run(callers, 0)
        assert [caller.next().tolist() for caller in callers] == [[27], [1]]
    assert SECOND_WORKER not in capfd.readouterr().err
