"""Counting, timing and logging the requests of one instance, on a thread that no request waits for."""

from __future__ import annotations

import collections
import math
import os
import threading
import time
import traceback
from typing import Any, TypeVar

import triton_python_backend_utils as pb_utils

from ..log_lines import ReleaseLog
from . import health, processes
from .jobs import BAD_INPUT, OK, Finished
from .metrics import Metrics
from .request_log import RequestLog
from .siblings import Report, Siblings
from .supervisor import Supervisor
from .traffic import Traffic

T = TypeVar("T")

GATHER_S = 0.1
REPORT_S = 1.0
HEARTBEAT_S = 5.0
FORGOTTEN_S = 15.0
"""Longer than the unload of one instance can take."""
MAX_FAILURES_A_SECOND = 100
"""In the server's log. The rest are only counted there."""


class Monitor:
    def __init__(
        self,
        supervisor: Supervisor,
        siblings: Siblings,
        request_log: RequestLog | None,
        log: ReleaseLog,
        labels: dict[str, str] | None,
        load_mark: str,
        instances: int,
    ) -> None:
        """Without `labels`, nothing is counted."""
        self._supervisor = supervisor
        self._siblings = siblings
        self._request_log = request_log
        self._log = log
        self._load_mark = load_mark
        self._instances = instances
        self._finished: collections.deque[Finished] = collections.deque()
        self._answered: collections.deque[tuple[int, float]] = collections.deque()
        self._has_work = threading.Event()
        self._is_closed = threading.Event()
        self._lock = threading.Lock()  # between our thread and a probe
        self._started = time.monotonic()
        self._replaced = math.inf
        self._closing = threading.Lock()
        self._failures = 0
        self._next_report = self._next_heartbeat = 0.0
        self._ready = self._memory_bytes = self._dead = 0
        self._traffic = Traffic() if labels else None
        self._metrics = self._open_metrics(labels) if labels else None
        self._report()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def count_answered(self, count: int, seconds: float) -> None:
        """Requests that have arrived together, and leave together with an answer."""
        if self._traffic:
            self._answered.append((count, seconds))
            self._wake()

    def add(self, request: Finished) -> None:
        """One that has an answer must be counted as well."""
        self._finished.append(request)
        self._wake()

    def _wake(self) -> None:
        if not self._has_work.is_set():
            self._has_work.set()

    def probe(self) -> dict[str, Any]:
        with self._lock:
            self._measure_memory()
            return self._summary(self._own_report())

    def close(self) -> None:
        """End the worker, and then all that watches it. Only the first call does so."""
        with self._closing:
            if not self._is_closed.is_set():
                self._supervisor.close()
                self._close()

    def _close(self) -> None:
        self._is_closed.set()
        self._has_work.set()
        self._thread.join()
        self._take_finished()
        if self._request_log:
            self._request_log.close()
        self._report_totals()
        with self._siblings.leaving() as is_last:
            if is_last and self._metrics:
                self._metrics.remove()

    def _open_metrics(self, labels: dict[str, str]) -> Metrics | None:
        self._siblings.look()
        self._siblings.reports()  # waits for an earlier load that is removing the same series
        try:
            return Metrics(labels)
        except (pb_utils.TritonModelException, AttributeError) as error:
            self._log.warning(f"This server takes no metrics from models: {error}")
            return None

    def _run(self) -> None:
        while True:
            self._has_work.wait(REPORT_S)
            if self._is_closed.wait(GATHER_S):
                return
            self._has_work.clear()
            try:
                self._take_finished()
                if time.monotonic() >= self._next_report:
                    self._report()
            except Exception:  # such as a full /dev/shm. The heartbeat must go on afterwards
                self._log.error(traceback.format_exc())
            if time.monotonic() > self._replaced + FORGOTTEN_S and self._supervisor.has_rested_for(FORGOTTEN_S):
                threading.Thread(target=self._exit, daemon=True).start()
                return

    def _exit(self) -> None:
        """Triton never unloads the instances beside a dead one that a request has reached."""
        self._log.warning("This instance was replaced and not unloaded, so it exits.")
        self.close()
        os._exit(0)

    def _take_finished(self) -> None:
        finished = _drained(self._finished)
        if self._request_log:
            self._request_log.add(finished)
        outcomes: collections.Counter[str] = collections.Counter()
        seconds: dict[float, int] = collections.defaultdict(int)
        for request in [each for each in finished if each.outcome != OK]:
            self._log_failure(request)
            outcomes[request.outcome] += 1
            seconds[request.seconds] += 1
        for count, took in _drained(self._answered):
            outcomes[OK] += count
            seconds[took] += count
        batch_rows = collections.Counter(_drained(self._supervisor.batch_rows))
        if self._traffic and (outcomes or batch_rows):
            with self._lock:
                self._traffic.add(outcomes, seconds)
            if self._metrics:
                self._metrics.add(outcomes, seconds, batch_rows)

    def _log_failure(self, request: Finished) -> None:
        self._failures += 1
        if self._failures <= MAX_FAILURES_A_SECOND:
            level = "WARNING" if request.outcome == BAD_INPUT else "ERROR"
            # On each line, so that a search for the id finds the whole traceback.
            self._log.write(request.reply["error"], f"{level} request {request.id[:128]!a}: ")

    def _report(self) -> None:
        now = time.monotonic()
        self._next_report = now + REPORT_S
        is_heartbeat = now >= self._next_heartbeat
        with self._lock:
            if is_heartbeat:
                self._next_heartbeat = now + HEARTBEAT_S
                self._measure_memory()
            own = self._own_report()
            if self._instances > 1:
                self._siblings.publish(own)
            summary = self._summary(own)
        self._report_totals()
        dead = summary["dead_instances"]
        if dead and health.is_replaced(own, self._siblings, self._instances):
            # While more instances go, Triton is unloading them one by one, and our turn will come.
            self._replaced = now if dead != self._dead else min(self._replaced, now)
        self._dead = dead
        if self._replaced < math.inf:  # the gauges are its successors' now
            return
        if self._metrics and (is_heartbeat or summary["ready"] != self._ready):
            self._ready = summary["ready"]
            self._metrics.set(
                ready=self._ready, memory_bytes=summary["memory_bytes"], heartbeat_timestamp_seconds=time.time()
            )

    def _report_totals(self) -> None:
        if self._failures > MAX_FAILURES_A_SECOND:
            self._log.error(f"{self._failures - MAX_FAILURES_A_SECOND:,} more requests failed in the last second.")
        self._failures = 0
        if self._metrics:
            request_log = self._request_log
            self._metrics.raise_totals(
                worker_restarts_total=self._supervisor.restarts.count,
                request_log_written_total=request_log.written if request_log else 0,
                request_log_dropped_total=request_log.dropped if request_log else 0,
            )

    def _measure_memory(self) -> None:
        groups = self._supervisor.process_groups() + (self._request_log.process_groups() if self._request_log else [])
        self._memory_bytes = processes.resident_bytes([os.getpid(), *processes.members_of(groups)])

    def _own_report(self) -> Report:
        state, reason = self._supervisor.health()
        request_log = self._request_log
        return {
            "load": self._load_mark,
            "started": self._started,
            "time": time.monotonic(),
            "state": state,
            "reason": reason,
            "idle": not reason and not self._supervisor.process_groups(),
            "memory_bytes": self._memory_bytes,
            "restarts": self._supervisor.restarts.count,
            "log_dropped": request_log.dropped if request_log else 0,
            "log_problem": request_log.problem if request_log else "",
            "traffic": self._traffic.counts() if self._traffic else None,
        }

    def _summary(self, own: Report) -> dict[str, Any]:
        reports = health.reports_of_all(own, self._siblings, self._instances) if self._instances > 1 else [own]
        return health.summary(reports, self._instances if self._siblings.can_see else 1)


def _drained(queue: collections.deque[T]) -> list[T]:
    """Another thread may append meanwhile."""
    return [queue.popleft() for _ in range(len(queue))]
