"""The shadow stage: the candidate scores a copy of each request that the live release has answered."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time

from .. import routing
from .calls import Answer, Request, size_of
from .releases import IS_STUCK, Releases
from .translation import Untranslatable

MAX_WAITING = 1000
MAX_WAITING_BYTES = 16 << 20
"""With their live answers. They lie in /dev/shm, of which Docker gives 64 MB."""
HUNG_AFTER_PATIENCES = 3
"""Nobody waits for a copy, so it can be given more time than a canary's request."""


@dataclasses.dataclass(eq=False)
class _Copy:
    request: Request
    live: Answer
    depth: int
    """The calls that the live release had in flight, with this one."""
    size: int
    sent: float = 0.0


class Shadow:
    def __init__(self, releases: Releases) -> None:
        self._releases = releases
        self._tally = releases.tally
        self._lock = threading.Lock()
        self._waiting: collections.deque[_Copy] = collections.deque()
        self._waiting_bytes = 0
        self._running: set[_Copy] = set()
        self._hung: set[_Copy] = set()

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, request: Request, live: Answer, depth: int) -> None:
        copy = _Copy(request, live, depth, size_of(request.inputs + live.tensors))
        with self._lock:
            is_full = len(self._waiting) >= MAX_WAITING or self._waiting_bytes + copy.size > MAX_WAITING_BYTES
            if (is_full and self._waiting) or not self._releases.is_candidate_loaded():
                self._tally.count("dropped")
                return
            self._waiting.append(copy)
            self._waiting_bytes += copy.size
            self._send_waiting()

    def check_hangs(self, now: float) -> None:
        limit_s = HUNG_AFTER_PATIENCES * self._releases.patience_s
        with self._lock:
            for copy in [each for each in self._running if now - each.sent > limit_s + each.live.seconds]:
                self._running.remove(copy)
                self._hung.add(copy)
                self._releases.count_hang(now - copy.sent, copy.live)
            self._send_waiting()

    def _send_waiting(self) -> None:
        """A copy meets no longer a queue than its request did, so that the two times can be compared."""
        while self._waiting:
            copy = self._waiting[0]
            free_lanes = routing.CANDIDATE_LANES - len(self._hung)
            is_stuck = self._releases.is_candidate_stuck or not free_lanes
            if not is_stuck and len(self._running) >= min(copy.depth, free_lanes):
                return
            self._waiting.popleft()
            self._waiting_bytes -= copy.size
            if is_stuck:
                self._releases.count_failure(copy.request, IS_STUCK, copy.live)
            else:
                copy.sent = time.monotonic()
                self._running.add(copy)
                self._releases.candidate_lanes.submit(self._score, copy)

    def _score(self, copy: _Copy) -> None:
        try:
            answer = self._releases.ask_candidate(copy.request)
            if copy not in self._hung:
                self._count(copy, answer)
        except Untranslatable:
            self._tally.count("untranslatable")
        finally:
            with self._lock:
                self._running.discard(copy)
                self._hung.discard(copy)
                self._send_waiting()

    def _count(self, copy: _Copy, answer: Answer) -> None:
        if answer.error is not None:
            self._releases.count_failure(copy.request, answer.error, copy.live)
            return
        self._tally.candidate_answered(answer.seconds)
        self._releases.compare(copy.live, answer)
