"""What the transports share for a request that has several replies."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator

OnOpen = Callable[[Callable[[], object] | None], None]
"""It is given the way to break a call off once that exists, and None before the connection serves another."""


class Cancellable:
    """The `Replies` of a generator, which by itself cannot be stopped from another thread."""

    def __init__(self, replies: Callable[[OnOpen], Iterator[bytes]]) -> None:
        self._replies = replies
        self._lock = threading.RLock()  # the garbage collector can cancel on any thread
        self._break_off: Callable[[], object] | None = None
        self._is_cancelled = False

    def __iter__(self) -> Iterator[bytes]:
        return self._replies(self._on_open)

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            if self._break_off:
                self._break_off()

    def _on_open(self, break_off: Callable[[], object] | None) -> None:
        with self._lock:
            self._break_off = break_off
            if self._is_cancelled:
                self.cancel()


class Watchdog:
    """It limits each wait for a reply. gRPC's own deadline covers a whole stream, however lively that is."""

    def __init__(self, timeout_s: float, on_timeout: Callable[[], object]) -> None:
        self.has_fired = False
        self._timeout_s = timeout_s
        self._on_timeout = on_timeout
        self._waiting_since: float | None = time.monotonic()
        self._is_stopped = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def pause(self) -> None:
        self._waiting_since = None

    def restart(self) -> None:
        self._waiting_since = time.monotonic()

    def stop(self) -> None:
        self._is_stopped.set()

    def _run(self) -> None:
        left_s = self._timeout_s
        while not self._is_stopped.wait(left_s):
            now = time.monotonic()
            left_s = (self._waiting_since or now) + self._timeout_s - now
            if left_s <= 0:
                self.has_fired = True
                self._on_timeout()
                return
