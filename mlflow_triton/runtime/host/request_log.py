"""The host's side of the request log: a bounded queue, and the process that writes it out.

Triton's Python has no pyarrow, and the worker must neither wait for a store nor take entries with it when it dies. So
the writer is a third process, in the model's environment.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import pickle
import threading
import time
from typing import Any

from .. import wire
from .jobs import Finished
from .processes import Launcher, Process

MAX_QUEUED_BYTES = 128 << 20
RESTART_PAUSE_S = 5.0
_ENTRY_BYTES = 1000  # what an entry takes besides its data
_LISTEN_S = 0.25


class RequestLog:
    def __init__(self, launcher: Launcher, signature: str, starts_now: bool) -> None:
        manifest = launcher.manifest
        self.written = 0
        self.problem = ""
        """Why the latest entries were dropped, until some are written again."""
        self._launcher = launcher
        self._idle_timeout_s = manifest["idle_timeout_s"] or math.inf
        self._setup = {"manifest": manifest, "signature": json.loads(signature)}
        self._queue: collections.deque[tuple[list[Any], int]] = collections.deque()
        self._has_work = threading.Event()
        self._is_closed = threading.Event()
        self._writer: Process | None = None
        self._starts_now = starts_now
        self._last_sent = time.monotonic()
        # Each has one thread that changes it: the monitor's for the first three, and ours for the others.
        self._accepted = self._refused = self._bytes_in = 0
        self._sent = self._lost = self._bytes_out = 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._lost

    def process_groups(self) -> list[int]:
        writer = self._writer
        return [writer.group] if writer else []

    def add(self, finished: list[Finished]) -> None:
        """It never waits."""
        entries = []
        held = before = self._bytes_in - self._bytes_out
        for request in finished:
            if not request.is_for_log:
                continue
            if held >= MAX_QUEUED_BYTES:
                self._refused += 1
                self._note("The store does not keep up.")
                continue
            held += _ENTRY_BYTES + _make_sendable(request.message) + _make_sendable(request.reply)
            entries.append(request[:-1])
        if entries:
            self._accepted += len(entries)
            self._bytes_in += held - before
            self._queue.append((entries, held - before))
            self._has_work.set()

    def close(self) -> None:
        """Have all entries written, or give up on them after the time that the writer allows itself."""
        self._is_closed.set()
        self._has_work.set()
        self._thread.join(wire.FLUSH_S)
        self._queue.clear()
        if writer := self._writer:
            writer.kill()
        self._thread.join()
        self._lost = self._accepted - self.written
        if self.dropped:
            self._launcher.log.warning(f"The request log dropped {self.dropped:,} requests in all.")

    def _run(self) -> None:
        while True:
            is_last_round = self._is_closed.is_set()
            try:
                self._send_queue()
                if self._writer and (is_last_round or time.monotonic() - self._last_sent > self._idle_timeout_s):
                    self._end(self._writer)
            except (EOFError, OSError) as error:
                self._lose_writer(error)
            if is_last_round:
                return
            self._has_work.wait(_LISTEN_S if self._writer else None)
            self._has_work.clear()

    def _send_queue(self) -> None:
        if self._writer is None and (self._queue or self._starts_now):
            self._starts_now = False
            self._writer = self._launcher.start_writer()
            self._writer.channel.send(wire.SETUP, self._setup)
        while self._writer:
            while self._writer.channel.has_message():
                self._hear(self._writer)
            try:
                entries, size = self._queue.popleft()
            except IndexError:
                return
            self._sent += len(entries)
            self._last_sent = time.monotonic()
            try:
                self._writer.channel.send(wire.ENTRIES, (entries, size))
            finally:
                self._bytes_out += size

    def _hear(self, writer: Process) -> None:
        _, (written, dropped, problem) = writer.channel.receive()
        self.written += written
        self._lost += dropped
        self._note(problem)

    def _end(self, writer: Process) -> None:
        writer.channel.send(wire.END, None)
        with contextlib.suppress(EOFError):
            while True:
                self._hear(writer)
        self._lost = self._sent - self.written
        self._writer = None
        writer.stop()

    def _lose_writer(self, error: Exception) -> None:
        writer, self._writer = self._writer, None
        ending = writer.stop(_LISTEN_S) if writer else error
        self._note(self.problem or f"Its writer has ended ({ending}).")
        self._lost = self._sent - self.written
        self._is_closed.wait(RESTART_PAUSE_S)
        self._has_work.set()

    def _note(self, problem: str) -> None:
        if problem and problem != self.problem:
            self._launcher.log.warning(f"The request log drops requests. {problem}")
        self.problem = problem


def _make_sendable(message: dict[str, Any]) -> int:
    """Wrap the large buffers of a request or a reply for the wire again. Returns the size of its data."""
    if "encoded" in message:
        message["encoded"], size = _sendable(message["encoded"])
        return size
    total = len(message.get("error", ""))
    tensors = message.get("tensors", {})
    for name, (dtype, shape, data) in tensors.items():
        data, size = _sendable(data)
        tensors[name] = dtype, shape, data
        total += size
    return total


def _sendable(data: Any) -> tuple[Any, int]:
    if type(data) in (bytes, bytearray):
        return data, len(data)
    if type(data) is list:
        return data, sum(map(len, data)) + 48 * len(data)
    return pickle.PickleBuffer(data), memoryview(data).nbytes
