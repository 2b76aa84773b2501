"""The requests of the last minute, in a form that several instances can add up."""

from __future__ import annotations

import collections
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .. import latencies
from .jobs import BAD_INPUT, ERROR

WINDOW_S = 60


class Traffic:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._seconds: dict[int, tuple[collections.Counter[str], collections.Counter[int]]] = {}

    def add(self, outcomes: Mapping[str, int], seconds: Mapping[float, int]) -> None:
        second = int(time.monotonic())
        if second not in self._seconds:
            recent = {each: counts for each, counts in self._seconds.items() if each > second - WINDOW_S}
            self._seconds = {**recent, second: (collections.Counter(), collections.Counter())}
        by_outcome, by_step = self._seconds[second]
        by_outcome.update(outcomes)
        for each, count in seconds.items():
            by_step[latencies.step_of(each)] += count

    def counts(self) -> dict[str, Any]:
        now = time.monotonic()
        by_outcome: collections.Counter[str] = collections.Counter()
        by_step: collections.Counter[int] = collections.Counter()
        for second, (outcomes, steps) in self._seconds.items():
            if second > now - WINDOW_S:
                by_outcome.update(outcomes)
                by_step.update(steps)
        return {"window_s": min(now - self._started, WINDOW_S), "outcomes": by_outcome, "steps": list(by_step.items())}


def figures(counts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The sum of what `Traffic.counts` has given for each instance."""
    steps: collections.Counter[int] = collections.Counter()
    for each in counts:
        steps.update(dict(each["steps"]))
    requests = sum(steps.values())
    return {
        "requests": requests,
        "requests_per_second": requests / max(1, *(each["window_s"] for each in counts)),
        "errors": sum(each["outcomes"].get(ERROR, 0) for each in counts),
        "bad_inputs": sum(each["outcomes"].get(BAD_INPUT, 0) for each in counts),
        "median_seconds": latencies.percentile(steps, 0.5),
        "p95_seconds": latencies.percentile(steps, 0.95),
    }
