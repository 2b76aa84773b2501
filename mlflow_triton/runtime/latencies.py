"""Times counted in steps, so that several processes can add theirs up."""

from __future__ import annotations

import math
from collections.abc import Mapping

_STEPS_PER_DOUBLING = 16  # so a percentile is within 3%


def step_of(seconds: float) -> int:
    return round(math.log2(seconds + 1e-9) * _STEPS_PER_DOUBLING)


def seconds_of(step: int) -> float:
    return 2 ** (step / _STEPS_PER_DOUBLING)


def percentile(counts: Mapping[int, int], share: float) -> float | None:
    """In seconds, from the count of each step. None if there is no time at all."""
    wanted = share * sum(counts.values())
    reached = 0
    for step in sorted(counts):
        reached += counts[step]
        if reached and reached >= wanted:
            return seconds_of(step)
    return None
