"""Choosing which values a histogram gets, when there are too many."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping

PICKED_A_SECOND = 50
PICKED_IN_A_BURST = 3000
FADE_S = 60


class Sampler:
    """The share that it picks follows the highest recent rate.

    So a request in a quiet second has about the same chance as one in a busy second. With a fixed number for each
    second, a short stall would look like a large part of the traffic.
    """

    def __init__(self) -> None:
        self._allowance = float(PICKED_IN_A_BURST)
        self._peak_rate = 0.0
        self._updated = -math.inf

    def pick(self, counts: Mapping[float, int], now: float) -> list[float]:
        """`counts` says how often each value has occurred since the last call."""
        total = sum(counts.values())
        elapsed_s = max(now - self._updated, 0.1)
        self._updated = now
        self._allowance = min(self._allowance + elapsed_s * PICKED_A_SECOND, PICKED_IN_A_BURST)
        self._peak_rate *= math.exp(-elapsed_s / FADE_S)
        picked = total
        if self._peak_rate > PICKED_A_SECOND or total > self._allowance:
            self._peak_rate = max(self._peak_rate, total / min(elapsed_s, 1), PICKED_A_SECOND)
            picked = int(total * PICKED_A_SECOND / self._peak_rate + random.random())
        self._allowance -= picked
        return random.sample(list(counts), picked, counts=counts.values()) if picked else []
