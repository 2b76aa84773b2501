"""One worker as the host sees it: whether it has loaded, and which calls of the model it is running."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any, Callable

from .. import secrets, wire
from .jobs import Job
from .processes import Launcher, WorkerFailed


class Call:
    """The jobs that share one call of the model."""

    def __init__(self, jobs: dict[int, Job], is_announced: bool = False) -> None:
        self.jobs = jobs
        self.may_split = len(jobs) > 1 and not is_announced
        """Whether the worker may yet make several calls of it."""
        self.since = time.monotonic()
        """Its start, or its latest part."""

    @property
    def is_suspect(self) -> bool:
        return any(job.is_suspect for job in self.jobs.values())


class Worker:
    def __init__(self, launcher: Launcher, on_exit: Callable[[], None], on_call: Callable[[int], None]) -> None:
        """`on_call` gets the rows of each call of the model."""
        self._launcher = launcher
        self._on_call = on_call
        self.process = launcher.start_worker(on_exit)
        self._channel = self.process.channel
        self.descriptor = self._channel.sock.fileno()
        self.started = time.monotonic()
        self.is_loaded = False
        self.load_s = 0.0
        self.longest_call_s = 0.0
        """Of those for which a second worker was started."""
        self.concurrency = 1
        self._sends_traces = False
        self.is_stuck = False
        """Whether it is still in a call that we have given up on."""
        self.pinged = math.inf
        """When it was sent the PING that it has not answered."""
        self.calls: list[Call] = []
        self.queued: dict[int, Job] = {}
        """The jobs that it has, and has not started."""

    def has_room(self, job: Job) -> bool:
        if not self.calls:
            return self.is_loaded
        if job.is_suspect or self.queued or len(self.calls) >= self.concurrency:
            return False
        if any(call.may_split for call in self.calls):
            return False
        return not self.calls[0].is_suspect

    def send(self, jobs: list[Job]) -> None:
        """Raises OSError if the worker cannot have got them."""
        self._channel.send(wire.RUN, [(job.id, job.request) for job in jobs])
        self.calls.append(Call({job.id: job for job in jobs}))

    def read(self) -> None:
        """Act on the messages that have arrived. Raises EOFError or OSError if it has gone."""
        self._act_on(*self._channel.receive())
        while self._channel.holds_more:
            self._act_on(*self._channel.receive())

    def _act_on(self, kind: str, body: Any) -> None:
        if kind == wire.DONE:
            self._finish(*body)
        elif kind == wire.STARTED:
            self._start(body)
        elif kind == wire.PART:
            job_id, reply = body
            for call in self.calls:
                if job_id in call.jobs:
                    call.since = time.monotonic()
                    call.jobs[job_id].add_part(reply)
        elif kind == wire.PING:
            self.pinged = math.inf
        elif kind == wire.LOADED:
            self.is_loaded = True
            self.load_s = time.monotonic() - self.started
            self.concurrency, self._launcher.measured, self._sends_traces = body
        else:
            raise WorkerFailed(secrets.hidden(body))

    def _take_call_of(self, job_id: int) -> None:
        """End the call that has this job. Its jobs count as queued again."""
        for call in self.calls:
            if job_id in call.jobs:
                self.calls.remove(call)
                self.queued.update(call.jobs)
                return

    def _start(self, ids: list[int]) -> None:
        self._take_call_of(ids[0])
        jobs = {each: self.queued.pop(each) for each in ids if each in self.queued}
        if jobs:
            self.calls.append(Call(jobs, is_announced=True))

    def _finish(self, replies: list[tuple[int, Any]], rows: int) -> None:
        if rows:
            self._on_call(rows)
        self._take_call_of(replies[0][0])
        for job_id, reply in replies:
            job = self.queued.pop(job_id, None)
            if job:
                job.finish(reply)
        if self.queued and not self.calls:  # so that a timer runs until the next call is announced
            self.calls.append(Call(self.queued))
            self.queued = {}

    def drop_unwanted(self, now: float) -> None:
        """A call that has started cannot be stopped, unless it is a stream."""
        streams = [job for call in self.calls for job in call.jobs.values() if job.is_stream]
        for job in [*self.queued.values(), *streams]:
            if job.drop_if_unwanted(now):
                self._cancel(job)

    def give_up(self, call: Call) -> list[Job]:
        """Forget a call, and the jobs that wait behind it. Returns the latter."""
        self.is_stuck = True
        self.calls.remove(call)
        queued = list(self.queued.values())
        self.queued = {}
        for job in queued:
            self._cancel(job)
        return queued

    def ping(self, now: float) -> None:
        if self.pinged == math.inf:
            self.pinged = now
            with contextlib.suppress(OSError):
                self._channel.send_unless_full(wire.PING, None)

    def _cancel(self, job: Job) -> None:
        with contextlib.suppress(OSError):
            self._channel.send_unless_full(wire.CANCEL, job.id)

    def stop(self, gently: bool = False) -> str:
        """Returns how its process ended. A gentle stop lets the model's exit handlers run."""
        if not gently or self.is_stuck:
            return self.process.stop()
        return self.process.stop(wire.EXIT_GRACE_S + (wire.FLUSH_S if self._sends_traces and not self.calls else 0))
