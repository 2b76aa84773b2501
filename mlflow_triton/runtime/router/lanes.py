"""A fixed number of threads, and the work that waits for them. A call of another model blocks its thread."""

from __future__ import annotations

import queue
import threading
import traceback
from typing import Any, Callable

from ..log_lines import ReleaseLog


class Lanes:
    def __init__(self, count: int, log: ReleaseLog) -> None:
        self._log = log
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._busy: set[int] = set()
        for _ in range(count):
            threading.Thread(target=self._run, daemon=True).start()

    @property
    def busy(self) -> int:
        return len(self._busy)

    @property
    def waiting(self) -> int:
        return self._queue.qsize()

    def submit(self, work: Callable[..., None], *arguments: Any) -> None:
        self._queue.put((work, arguments))

    def _run(self) -> None:
        while True:
            self._do(*self._queue.get())

    def _do(self, work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        thread = threading.get_ident()
        self._busy.add(thread)
        try:
            work(*arguments)
        except Exception:
            self._log.error(traceback.format_exc())
        finally:
            self._busy.discard(thread)
