"""The requests of the last minute, in a form that several instances can add up."""

from __future__ import annotations

import collections
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .jobs import BAD_INPUT, ERROR

WINDOW_S = 60
_STEPS_PER_DOUBLING = 16  # so a percentile is within 3%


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
            by_step[round(math.log2(each + 1e-9) * _STEPS_PER_DOUBLING)] += count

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
    steps = sorted(tuple(pair) for each in counts for pair in each["steps"])
    ranks = list(itertools.accumulate(count for _, count in steps))
    requests = ranks[-1] if ranks else 0

    def percentile(share: float) -> float | None:
        reached = (step for (step, _), rank in zip(steps, ranks) if rank >= share * requests)
        return 2 ** (next(reached) / _STEPS_PER_DOUBLING) if requests else None

    return {
        "requests": requests,
        "requests_per_second": requests / max(1, *(each["window_s"] for each in counts)),
        "errors": sum(each["outcomes"].get(ERROR, 0) for each in counts),
        "bad_inputs": sum(each["outcomes"].get(BAD_INPUT, 0) for each in counts),
        "median_seconds": percentile(0.5),
        "p95_seconds": percentile(0.95),
    }
