"""When a change that has failed may be tried again."""

from __future__ import annotations

import time
from dataclasses import dataclass

FIRST_PAUSE_S = 300.0
AFTER_A_CRASH_S = 30.0
LONGEST_PAUSE_S = 3600.0


@dataclass
class Backoff:
    change: object
    """What is being tried. Anything else starts afresh."""
    error: str | None = None
    pause_s: float = 0.0
    retry_at: float = 0.0

    def is_waiting(self) -> bool:
        return time.monotonic() < self.retry_at

    def note_failure(self, error: str, first_pause_s: float = FIRST_PAUSE_S) -> None:
        self.error = error
        self.pause_s = max(min(self.pause_s * 2, LONGEST_PAUSE_S), first_pause_s)
        self.retry_at = time.monotonic() + self.pause_s
