"""Interleaved timing, and the lines that report it."""

import contextlib
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

ROUNDS = 5
Calls = dict[str, Callable[[], object]]


def check_answers(calls: Calls, expected: object = None) -> None:
    """Each answer must equal `expected`, or else the first contender's."""
    for name, call in calls.items():
        answer = call()
        if expected is None:
            expected = answer
        np.testing.assert_array_equal(np.ravel(answer), np.ravel(expected), err_msg=name)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def wait_until_quiet() -> None:
    """Thread pools spin for a while after a call, here and in the servers, and wrk leaves requests in a queue."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    for _ in range(50):
        before = _cpu_seconds(processes)
        time.sleep(0.1)
        if _cpu_seconds(processes) - before < 0.015:  # the kernel counts in steps of 0.01
            return
    print("  Warning: a process stays busy between turns, so the next figures are in doubt.", flush=True)


def _timed(call: Callable[[], object], seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return times


def glance(call: Callable[[], object]) -> float:
    """A rough time, for choosing which contenders deserve the rounds."""
    wait_until_quiet()
    return statistics.median(_timed(call, 0.1))


def latency(
    work: str, calls: Calls, seconds: float = 0.6, rounds: int = ROUNDS, check: bool = True
) -> dict[str, float]:
    """Time the contenders in turn, round after round. Ratios are to the first one. Returns the medians."""
    if check:
        check_answers(calls)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            wait_until_quiet()
            times[name] += _timed(call, seconds)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(work)
    for name, median in medians.items():
        ratio, p99 = median / next(iter(medians.values())), np.percentile(times[name], 99)
        print(f"  {name:<56} median {median * 1e3:9.2f} ms  p99 {p99 * 1e3:9.2f} ms  {ratio:6.2f}x", flush=True)
    return medians


def throughput(work: str, calls: Calls, callers: int, seconds: float, rounds: int = ROUNDS) -> None:
    """Requests a second from Python threads, in turn and round after round."""
    rates: dict[str, list[float]] = {name: [] for name in calls}
    times: dict[str, list[float]] = {name: [] for name in calls}
    with ThreadPoolExecutor(callers) as pool:
        for _ in range(rounds):
            for name, call in calls.items():
                wait_until_quiet()
                start = time.perf_counter()
                done = [each for caller in pool.map(_timed, [call] * callers, [seconds] * callers) for each in caller]
                rates[name].append(len(done) / (time.perf_counter() - start))
                times[name] += done
    print(work)
    for name, each in rates.items():
        rate, p99 = statistics.median(each), np.percentile(times[name], 99)
        ratio = statistics.median(next(iter(rates.values()))) / rate
        print(f"  {name:<56} median {rate:9.1f} /s  p99 {p99 * 1e3:9.2f} ms  {ratio:6.2f}x", flush=True)
