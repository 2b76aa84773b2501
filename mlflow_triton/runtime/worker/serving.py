"""The worker's end of the link: it takes the host's messages, runs the calls, and reports on each."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .. import wire
from . import tracing
from .handler import Handler, Request
from .loading import LoadedModel
from .merging import Merger

MERGED_SHARE_OF_TIMEOUT = 0.125
"""A merged call should take half the time after which the host doubts it."""
_UNTRACED = contextlib.nullcontext()


class Server:
    """With a concurrency of 1, all happens on the main thread."""

    def __init__(self, channel: wire.Channel, model: LoadedModel) -> None:
        manifest = model.manifest
        self._channel = channel
        self._is_traced = model.tracing.is_on
        self._handler = Handler(model)
        self._merger = Merger(manifest["max_batch_size"], model.rows_independent, self)
        self._merger.limit_time(manifest["predict_timeout_s"] * MERGED_SHARE_OF_TIMEOUT, model.seconds_a_row)
        self._pool = ThreadPoolExecutor(model.concurrency) if model.concurrency > 1 else None
        self._sending = threading.Lock()
        self._open: dict[int, Request] = {}

    def serve(self) -> None:
        while True:
            self._take(*self._channel.receive())

    def _take(self, kind: str, body: Any) -> None:
        if kind == wire.PING:
            self._send(wire.PING, None)
            return
        if kind == wire.CANCEL:
            if cancelled := self._open.get(body):
                cancelled.is_cancelled = True
            return
        requests = [self._handler.read(job_id, message) for job_id, message in body]
        self._open.update([(request.id, request) for request in requests])
        groups = self._merger.groups(requests)
        if len(requests) == 1 or (len(groups) == 1 and not self._pool):
            groups[0][0].is_announced = True
        for group in groups:
            if self._pool:
                self._pool.submit(self._run, group).add_done_callback(_exit_if_failed)
            else:
                self._run(group)

    def _run(self, group: list[Any]) -> None:
        if not group[0].is_stream:
            self._merger.run(group)
        elif self.starting(group):
            self._stream(group[0])

    def _stream(self, request: Request) -> None:
        with self.calling([request]), contextlib.closing(self._handler.parts(request)) as parts:
            for part in parts:
                if "error" in part:
                    self._end([(request.id, part)])
                    return
                self._send(wire.PART, (request.id, part))
                self._hear_cancellations()
                if request.is_cancelled:
                    break
        self._end([(request.id, None)])

    def starting(self, group: list[Any]) -> list[Any]:
        """Announce a call, and return those of its requests that are still wanted."""
        if group[0].is_announced:
            group[0].is_announced = False
            return group
        self._hear_cancellations()
        wanted = []
        for request in group:
            if request.is_cancelled:
                self._end([(request.id, None)])
            else:
                wanted.append(request)
        if wanted:
            self._send(wire.STARTED, [request.id for request in wanted])
        return wanted

    def calling(self, group: list[Any]) -> contextlib.AbstractContextManager[None]:
        return tracing.of_requests([request.caller_id for request in group]) if self._is_traced else _UNTRACED

    def finished(self, group: list[Any]) -> None:
        replies = [(request.id, self._handler.reply(request)) for request in group]
        rows = sum([request.size for request in group]) if len(group) > 1 else group[0].rows_scored()
        self._end(replies, rows)

    def _hear_cancellations(self) -> None:
        """Without a pool, nobody else reads. The host sends no new requests to a worker that is full."""
        while not self._pool and self._channel.has_message():
            self._take(*self._channel.receive())

    def _end(self, replies: list[tuple[int, Any]], rows: int = 0) -> None:
        self._send(wire.DONE, (replies, rows))
        for job_id, _ in replies:
            del self._open[job_id]

    def _send(self, kind: str, body: Any) -> None:
        with self._sending:
            self._channel.send(kind, body)


def _exit_if_failed(call: Future[None]) -> None:
    """As on the main thread, where a model's `sys.exit` ends the worker. A pool would swallow it."""
    error = call.exception()
    if error:
        traceback.print_exception(type(error), error, error.__traceback__)
        os._exit(1)
