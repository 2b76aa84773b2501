"""What one instance of a router has seen during its stage. rollouts/evidence.py adds them up."""

from __future__ import annotations

import collections
import math
import os
import threading
from typing import Any

import numpy as np

from .. import latencies
from ..routing import LARGEST_DECADE, LEAST_DECADE
from .calls import Answer

MAX_ERROR_CHARS = 1000


class Tally:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._process = os.urandom(6).hex()
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._live_steps: collections.Counter[int] = collections.Counter()
        self._candidate_steps: collections.Counter[int] = collections.Counter()
        self._gaps: collections.Counter[str] = collections.Counter()
        self._last_error = ""
        self._last_hang = ""

    def count(self, *keys: str) -> None:
        with self._lock:
            for key in keys:
                self._counts[key] += 1

    def live_replied(self, answer: Answer) -> None:
        with self._lock:
            self._counts["live_requests"] += 1
            if answer.error is None:
                self._live_steps[latencies.step_of(answer.seconds)] += 1
            else:
                self._counts["live_errors"] += 1

    def candidate_answered(self, seconds: float) -> None:
        with self._lock:
            self._counts["requests"] += 1
            self._candidate_steps[latencies.step_of(seconds)] += 1

    def candidate_failed(self, error: str, live: Answer, is_hang: bool) -> None:
        if live.error is not None:
            self.count("refused_by_both")
            return
        self.count("requests", "errors")
        if is_hang:
            self._last_hang = error
        else:
            self._last_error = error[:MAX_ERROR_CHARS]

    def compared(self, gaps: np.ndarray) -> None:
        """`gaps` has one for each row, as comparison.py gives them."""
        by_size = _by_size(gaps)
        differing = int(np.count_nonzero(gaps > self._tolerance))
        with self._lock:
            self._counts["compared"] += 1
            self._counts["rows_compared"] += len(gaps)
            self._counts["rows_differing"] += differing
            for size, count in by_size.items():
                self._gaps[size] += count

    def live_p95(self) -> float | None:
        with self._lock:
            return latencies.percentile(self._live_steps, 0.95)

    def as_json(self) -> dict[str, Any]:
        with self._lock:
            return {
                "process": self._process,
                "counts": dict(self._counts),
                "live_steps": dict(self._live_steps),
                "candidate_steps": dict(self._candidate_steps),
                "gaps": dict(self._gaps),
                "last_error": self._last_error or self._last_hang,  # the requests behind a crash only hang
            }


def _by_size(gaps: np.ndarray) -> dict[str, int]:
    """Numbers that differ are counted under the power of ten that bounds their gap."""
    if len(gaps) == 1:  # the usual case, which NumPy would take ten times as long for
        return {_size_of(float(gaps[0])): 1}
    with np.errstate(divide="ignore"):
        bounds, counts = np.unique(10 ** np.ceil(np.log10(gaps)), return_counts=True)
    sizes: collections.Counter[str] = collections.Counter()
    for bound, count in zip(bounds.tolist(), counts.tolist()):
        sizes[_size_of(bound / 2)] += count
    return sizes


def _size_of(gap: float) -> str:
    if gap in (0, math.inf):
        return "other" if gap else "equal"
    return str(min(max(math.ceil(math.log10(gap)), LEAST_DECADE), LARGEST_DECADE))
