"""The queue of one model instance, and the life of its worker.

A quick request is sent, awaited and answered on the thread that brings it. Only what takes longer passes to a thread in
the background. One lock covers all state, and neither thread acts without it.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import select
import threading
import time
import traceback

from ..constants import CANNOT_START, READY, RESTARTING, UNAVAILABLE
from .jobs import EXPIRED, QUEUE_FULL, Job, Reply
from .processes import Launcher, WorkerFailed
from .restarts import Restarts
from .workers import Call, Worker

TICK_S = 0.1
"""How often the timers are looked at while there is work."""
OVERDUE = 0.25
"""The share of the timeout that must pass before a call gets a second worker, for the requests behind it."""
SMALL_WORKER_BYTES = 1 << 30
"""Two larger workers might not fit in memory, so they overlap only to find which of several requests is at fault."""
CLEARLY_LONGER = 1.2
"""After a call that proved only slow, the next must be this many times as long to get a second worker."""
MAX_JOBS_AT_ONCE = 1024
KEPT_BATCHES = 1 << 16


class Supervisor:
    def __init__(self, launcher: Launcher) -> None:
        """Raises WorkerFailed unless the first worker loads."""
        manifest = launcher.manifest
        self._launcher = launcher
        self._load_timeout_s = manifest["load_timeout_s"]
        self._timeout_s = manifest["predict_timeout_s"]
        self._idle_timeout_s = manifest["idle_timeout_s"] or math.inf
        self._max_waiting = manifest["max_queue_size"] or math.inf
        self._jobs_at_once = min(manifest["max_batch_size"], MAX_JOBS_AT_ONCE) or 1

        self._lock = threading.Lock()
        self._waiting: collections.deque[Job] = collections.deque()
        self._worker: Worker | None = None
        self._retired: list[Worker] = []
        """Workers that take no more jobs, and end with their last call."""
        self.restarts = Restarts()
        self.batch_rows: collections.deque[int] = collections.deque(maxlen=KEPT_BATCHES)
        """The rows of each call of the model, for another thread to take."""
        self._overlaps = False
        """Whether the latest worker was started beside a retired one."""
        self._next_check = 0.0
        self._last_used = time.monotonic()
        self._is_closed = False
        self._is_watching = False
        """Whether the background thread is waiting for the workers' messages."""
        self._alarm, self._bell = os.pipe()
        os.set_blocking(self._alarm, False)
        os.set_blocking(self._bell, False)

        self.concurrency = self._load_first_worker().concurrency
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def run(self, jobs: list[Job], until: float) -> None:
        """Take the jobs, and wait for them until that time. Those that are not over by then are detached.

        With `math.inf`, it waits until they are over or the worker has room for more.
        """
        with self._lock:
            for job in jobs:
                if not job.is_over:
                    self._waiting.append(job)
            self._dispatch()
            self._refuse_excess(len(jobs))
            if not self._wait_for(jobs, until) and not all(job.is_over or job.detach() for job in jobs):
                while not all(job.is_over for job in jobs):
                    self._advance(TICK_S)
            if self._is_busy() and not self._is_watching:
                self._wake()

    def rest(self) -> None:
        """End the worker until a request needs it."""
        with self._lock:
            self._stop_worker()

    def close(self) -> None:
        """Triton waits for every request before it unloads a model, but it knows nothing of the streams."""
        while self._has_streams():
            time.sleep(TICK_S)
        with self._lock:
            self._is_closed = True
            self._stop_worker()
            for worker in self._retired:
                worker.stop()
            self._wake()
        self._thread.join()
        self._close_pipe()

    # These go without the lock, which a slow request can hold.

    def health(self) -> tuple[str, str]:
        """The state, and the reason for it."""
        if load_error := self.restarts.load_error:
            return UNAVAILABLE, f"{CANNOT_START} {load_error}"
        if loss := self.restarts.loss:
            return RESTARTING, f"The model's worker {loss}. Requests wait until a new one has loaded."
        now = time.monotonic()
        age_s = max((now - call.since for worker in self._workers() for call in list(worker.calls)), default=0)
        is_overdue = age_s > OVERDUE * self._timeout_s
        return READY, f"One call of the model has run for {age_s:.0f} s, and may hang." if is_overdue else ""

    def has_rested_for(self, seconds: float) -> bool:
        return not self._is_busy() and time.monotonic() - self._last_used > seconds

    def process_groups(self) -> list[int]:
        return [worker.process.group for worker in self._workers()]

    # Waiting

    def _wait_for(self, jobs: list[Job], until: float) -> bool:
        for job in jobs:
            while not job.is_over:
                left_s = until - time.monotonic()
                if left_s <= 0 or (until == math.inf and self._has_room(job)):
                    return False
                self._advance(min(left_s, TICK_S))
        return True

    def _has_room(self, job: Job) -> bool:
        return not self._waiting and self._worker is not None and self._worker.has_room(job)

    def _watch(self) -> None:
        while True:
            poller = select.poll()
            poller.register(self._alarm, select.POLLIN)
            with self._lock:
                if self._is_closed:
                    return
                self._advance(0)
                self._is_watching = self._is_busy()
                for worker in self._workers() if self._is_watching else ():
                    poller.register(worker.descriptor, select.POLLIN)
                due = self._idle_at() if self._worker else self.restarts.due
                pause_s = TICK_S if self._is_watching else max(due - time.monotonic(), TICK_S)
            poller.poll(None if pause_s == math.inf else pause_s * 1000)
            with contextlib.suppress(BlockingIOError):
                os.read(self._alarm, 4096)

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._bell, b"!")

    def _close_pipe(self) -> None:
        os.close(self._alarm)
        os.close(self._bell)

    def _workers(self) -> list[Worker]:
        worker = self._worker
        return [worker, *self._retired] if worker else list(self._retired)

    def _has_streams(self) -> bool:
        with self._lock:
            running = [job for worker in self._workers() for call in worker.calls for job in call.jobs.values()]
            queued = [job for worker in self._workers() for job in worker.queued.values()]
            return any(job.is_stream and not job.is_over for job in [*self._waiting, *queued, *running])

    def _is_busy(self) -> bool:
        worker = self._worker
        return bool(self._waiting or self._retired or (worker and (worker.calls or not worker.is_loaded)))

    def _idle_at(self) -> float:
        return self._last_used + self._idle_timeout_s if self._worker else math.inf

    def _advance(self, wait_s: float) -> None:
        """Act on the workers' next messages and on the timers, and hand out what can run now."""
        workers = {worker.descriptor: worker for worker in self._workers()}
        poller = select.poll()
        for descriptor in workers:
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(wait_s * 1000):
            self._read(workers[descriptor])
            self._last_used = time.monotonic()
        if self._retired:
            self._review_retired()
        if time.monotonic() >= self._next_check:
            self._check_timers()
        if self._worker is None and not self._retired and time.monotonic() >= self.restarts.due:
            self._start_worker()
        if self._waiting:
            self._dispatch()

    # The queue

    def _dispatch(self) -> None:
        waiting = self._waiting
        while waiting:
            if self.restarts.load_error:  # at once, so that the caller can try another replica
                waiting.popleft().finish({"error": self.health()[1], "code": "UNAVAILABLE"})
                continue
            if self._worker is None and not self._retired:
                self._start_worker()
            worker = self._worker
            if worker is None and self.restarts.load_error:
                continue
            if worker is None or not worker.has_room(waiting[0]):
                return
            jobs = self._next_jobs()
            try:
                if jobs:
                    worker.send(jobs)
            except OSError:
                self._retry_unsent(jobs)
                self._lose(worker)

    def _next_jobs(self) -> list[Job]:
        """Those to send together. The worker decides which of them share a call."""
        waiting = self._waiting
        now = time.monotonic()
        jobs: list[Job] = []
        while waiting and len(jobs) < self._jobs_at_once:
            if jobs and (jobs[0].is_suspect or waiting[0].is_suspect):
                break
            job = waiting.popleft()
            if now >= job.expires:
                job.finish(EXPIRED)
            else:
                jobs.append(job)
        return jobs

    def _refuse_excess(self, arrived: int) -> None:
        """Only jobs that have just arrived are refused."""
        if not self._waiting:
            return
        room = self._max_waiting - sum(len(worker.queued) for worker in self._workers())
        while arrived and self._waiting and len(self._waiting) > room:
            self._waiting.pop().finish(QUEUE_FULL)
            arrived -= 1

    def _requeue(self, jobs: list[Job]) -> None:
        self._waiting.extendleft(job for job in reversed(jobs) if not job.is_over)

    def _retry_unsent(self, jobs: list[Job]) -> None:
        """The worker may have died before, or of their size. So each gets one more try, alone."""
        for job in jobs:
            if job.is_suspect:
                job.finish(_blamed("died while it read the request"))
            job.is_suspect = True
        self._requeue(jobs)

    def _blame(self, jobs: list[Job], problem: str) -> None:
        """One of these jobs has crashed or hung the worker. If it is not known which, each runs again alone."""
        for job in jobs:
            job.is_suspect = True
            if len(jobs) == 1 or job.has_parts:
                job.finish(_blamed(problem))
        self._requeue(jobs)

    # The timers

    def _check_timers(self) -> None:
        now = time.monotonic()
        for job in self._waiting:
            job.drop_if_unwanted(now)
        self._waiting = collections.deque(job for job in self._waiting if not job.is_over)
        for worker in self._workers():
            worker.drop_unwanted(now)
        # Asking Triton about each job of a long queue must take only a small share of the time.
        self._next_check = now + max(TICK_S, 20 * (time.monotonic() - now))

        for worker in self._workers():
            if not worker.is_loaded and now - worker.started > self._load_timeout_s:
                self._fail_load(worker, _failure(_unanswered(self._load_timeout_s, "timeout")))
            if len(worker.calls) > 1 and self._is_frozen(worker, now):
                self._lose(worker, _unanswered(self._timeout_s, "predict_timeout"))
                continue
            for call in list(worker.calls):
                self._check_call(worker, call, now - call.since)
        if now >= self._idle_at() and not self._is_busy():
            self._stop_worker()

    def _is_frozen(self, worker: Worker, now: float) -> bool:
        """Whether a call is out of time while no thread can run. Any of the calls may then be the one at fault."""
        age_s = now - min(call.since for call in worker.calls)
        if age_s > OVERDUE * self._timeout_s:
            worker.ping(now)
        return age_s > self._timeout_s and now - worker.pinged > OVERDUE * self._timeout_s

    def _check_call(self, worker: Worker, call: Call, age_s: float) -> None:
        if age_s > self._timeout_s and not self._is_slowed_by_successor(worker, age_s):
            self._report(_unanswered(self._timeout_s, "predict_timeout"))
            self._give_up(worker, call)
        elif worker is self._worker:
            holds_up_others = len(call.jobs) > 1 or self._waiting or worker.queued
            if holds_up_others and not self._retired and self._is_successor_due(worker, call, age_s):
                self._report(f"has been in one call for {age_s:.0f} s, so a second worker starts")
                self._retired.append(worker)
                self._start_worker()
        elif len(call.jobs) > 1 and age_s > OVERDUE * self._timeout_s and self._worker and self._worker.is_loaded:
            self._report(f"is replaced, and the {len(call.jobs)} requests of its call run again one by one")
            self._give_up(worker, call)
        else:
            worker.longest_call_s = max(worker.longest_call_s, age_s)

    def _is_successor_due(self, worker: Worker, call: Call, age_s: float) -> bool:
        """It starts as late as it can without the others waiting longer than the timeout. The call may be only slow."""
        if age_s <= OVERDUE * self._timeout_s:
            return False
        left_s = self._timeout_s - age_s
        if len(call.jobs) > 1:  # finding the one at fault takes two loads and another overdue call. A third is slack
            return left_s < OVERDUE * self._timeout_s + 3 * worker.load_s
        if call.is_suspect:
            return True
        is_due = left_s < worker.load_s and age_s > CLEARLY_LONGER * worker.longest_call_s
        can_overlap = worker.concurrency == 1 and not self._launcher.has_gpu
        return is_due and can_overlap and worker.process.resident_bytes() < SMALL_WORKER_BYTES

    def _is_slowed_by_successor(self, worker: Worker, age_s: float) -> bool:
        """A load takes CPU time from the call. More time for the call costs the others nothing until the load ends."""
        is_loading = self._worker is not None and not self._worker.is_loaded
        return is_loading and age_s < self._timeout_s + worker.load_s and worker.process.is_computing()

    def _give_up(self, worker: Worker, call: Call) -> None:
        """The worker's other calls may still end, while a new one takes over."""
        self.restarts.count += not worker.is_stuck
        self._requeue(worker.give_up(call))
        self._blame(list(call.jobs.values()), _unanswered(self._timeout_s, "predict_timeout"))
        if worker is self._worker:
            self._worker = None
            self._retired.append(worker)
        if self._worker is None or not self._worker.is_loaded:
            self.restarts.note_loss(_unanswered(self._timeout_s, "predict_timeout"), was_in_call=True)
        if not worker.calls:  # first, since the next worker may need its memory
            self._retired.remove(worker)
            worker.stop()
        if self._worker is None:
            self._start_worker()

    def _review_retired(self) -> None:
        """One that was only slow is taken back, if its replacement is still loading."""
        for worker in [each for each in self._retired if not each.calls]:
            self._retired.remove(worker)
            if worker.is_stuck or (self._worker and self._worker.is_loaded):
                worker.stop(gently=True)
                continue
            if self._worker:
                self._worker.stop()
            self._worker = worker
            self.restarts.note_loaded()

    # The workers

    def _load_first_worker(self) -> Worker:
        self._start_worker()
        while self._worker and not self._worker.is_loaded:
            self._advance(TICK_S)
        if self._worker is None:
            self._close_pipe()
            raise WorkerFailed(self.restarts.load_error)
        return self._worker

    def _start_worker(self) -> None:
        self._overlaps = bool(self._retired)
        try:
            self._worker = Worker(self._launcher, self._wake, self.batch_rows.append)
        except OSError as error:
            self._worker = None
            self._note_load_error(f"The model's worker could not be started. {error}")
        self._wake()

    def _stop_worker(self) -> None:
        self.restarts.due = math.inf
        if self._worker:
            self._worker.stop(gently=True)
            self._worker = None

    def _read(self, worker: Worker) -> None:
        was_loaded = worker.is_loaded
        try:
            worker.read()
            if worker.is_loaded and not was_loaded:
                self._launcher.log.info(f"The worker has loaded in {worker.load_s:.1f} s.")
                self.restarts.note_loaded()
        except WorkerFailed as error:
            self._fail_load(worker, str(error))
        except (EOFError, OSError):
            self._lose(worker)
        except Exception:  # such as no memory for a reply, which leaves the link in the middle of a message
            self._launcher.log.error(traceback.format_exc())
            self._lose(worker)

    def _lose(self, worker: Worker, problem: str | None = None) -> None:
        ending = worker.stop(gently=problem is None)
        problem = problem or f"died ({ending})"
        if worker is self._worker:
            self._worker = None
        else:
            self._retired.remove(worker)
        if not worker.is_loaded:
            self._note_load_error(_failure(problem))
            return
        self.restarts.count += not worker.is_stuck
        pause_s = 0.0
        if self._worker is None or not self._worker.is_loaded:
            pause_s = self.restarts.note_loss(problem, was_in_call=bool(worker.calls))
        self._report(f"{problem}. The next starts in {pause_s:g} s" if pause_s else problem)
        self._requeue(list(worker.queued.values()))
        self._blame([job for call in worker.calls for job in call.jobs.values()], problem)
        if self._worker is None and not pause_s:
            self._start_worker()

    def _fail_load(self, worker: Worker, reason: str) -> None:
        worker.stop()
        self._worker = None
        self._note_load_error(reason)

    def _note_load_error(self, reason: str) -> None:
        self._launcher.log.error(reason)
        if self._overlaps:  # the other may have held a lock or a port, so the next is tried once that one has gone
            self.restarts.due = 0
        else:
            self.restarts.note_load_error(reason)
            self._wake()

    def _report(self, event: str) -> None:
        self._launcher.log.warning(f"The worker {event}.")


def _failure(problem: str) -> str:
    return f"The model's worker {problem}. The server's log has its output."


def _blamed(problem: str) -> Reply:
    return {"error": f"{_failure(problem)} It is being restarted."}


def _unanswered(timeout_s: float, option: str) -> str:
    return f"did not answer in {timeout_s:g} s (the deployment option {option})"
