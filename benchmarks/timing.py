"""Interleaved timing, and the lines that report it."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

ROUNDS = 5
Calls = dict[str, Callable[[], object]]


def check_answers(calls: Calls) -> None:
    first, *others = (np.asarray(call()).ravel() for call in calls.values())
    for other in others:
        np.testing.assert_array_equal(other, first)


def _timed(call: Callable[[], object], seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return times


def latency(
    work: str, calls: Calls, seconds: float = 0.6, rounds: int = ROUNDS, check: bool = True
) -> dict[str, float]:
    """Time the contenders in turn, round after round. Ratios are to the first one. Returns the medians."""
    if check:
        check_answers(calls)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name] += _timed(call, seconds)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(work)
    for name, median in medians.items():
        ratio, p99 = median / next(iter(medians.values())), np.percentile(times[name], 99)
        print(f"  {name:<32} median {median * 1e3:9.2f} ms  p99 {p99 * 1e3:9.2f} ms  {ratio:6.2f}x", flush=True)
    return medians


def throughput(work: str, calls: Calls, callers: int, seconds: float = 2) -> None:
    check_answers(calls)
    rates: dict[str, list[float]] = {name: [] for name in calls}
    times: dict[str, list[float]] = {name: [] for name in calls}
    with ThreadPoolExecutor(callers) as pool:
        for _ in range(ROUNDS):
            for name, call in calls.items():
                start = time.perf_counter()
                done = [each for caller in pool.map(_timed, [call] * callers, [seconds] * callers) for each in caller]
                rates[name].append(len(done) / (time.perf_counter() - start))
                times[name] += done
    print(work)
    for name, each in rates.items():
        rate, p99 = statistics.median(each), np.percentile(times[name], 99)
        ratio = statistics.median(next(iter(rates.values()))) / rate
        print(f"  {name:<32} median {rate:9.0f} /s  p99 {p99 * 1e3:9.2f} ms  {ratio:6.2f}x", flush=True)
