"""When a lost worker is started again, and what is wrong until then."""

from __future__ import annotations

import math
import time

FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 30.0
STABLE_S = 60.0
"""After a worker has served for this long, its successor starts without a pause."""


class Restarts:
    def __init__(self) -> None:
        self.count = 0
        """The workers that were lost, or did not load."""
        self.due = math.inf
        """When to start a worker, if there is none."""
        self.loss = ""
        """How the last worker ended, until another has loaded."""
        self.load_error = ""
        """Why the last worker did not load, until another has."""
        self._pause_s = 0.0
        self._loaded = math.inf

    def note_loaded(self) -> None:
        self.loss = self.load_error = ""
        self._loaded = time.monotonic()

    def note_loss(self, problem: str, was_in_call: bool) -> float:
        """Returns the pause. There is none after a request's fault, or one caller could keep the model down."""
        self.loss = problem
        if was_in_call:
            self._pause_s = 0.0
        return self._schedule(least_s=0)

    def note_load_error(self, reason: str) -> None:
        self.count += 1
        self.load_error = reason
        self._schedule(least_s=FIRST_PAUSE_S)

    def _schedule(self, least_s: float) -> float:
        now = time.monotonic()
        pause_s = least_s if now - self._loaded > STABLE_S else max(self._pause_s, least_s)
        self._loaded = math.inf
        self._pause_s = min(2 * pause_s, LONGEST_PAUSE_S) or FIRST_PAUSE_S
        self.due = now + pause_s
        return pause_s
