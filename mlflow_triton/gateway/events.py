"""A language model's stream as server-sent events."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..inference.results import dumps
from ..llm import LanguageModel
from . import refusals

InThread = Callable[..., Awaitable[Any]]
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream(Response):
    """Starlette's own waits for the next chunk before it notices that the caller has gone."""

    def __init__(self, is_response: bool, request_id: str, in_thread: InThread) -> None:
        self.status_code = 200
        self.init_headers(_HEADERS)
        self._model: LanguageModel | None = None
        self._is_closed = False
        self._is_response = is_response
        self._request_id = request_id
        self._in_thread = in_thread

    def open(self, model: LanguageModel) -> str | None:
        """Wait for the first chunk, since a failure before it can still have its own status. Returns the release."""
        self._model = model
        if self._is_closed:
            model.close()
        self._chunks = model.streamed()
        self._first = list(itertools.islice(self._chunks, 1))
        return model.release

    async def begin(self, request: Request, opening: Awaitable[str | None]) -> str | None:
        """Wait for `open` on its thread, and from now on stop the model if the caller goes."""
        self._watcher = asyncio.ensure_future(self._stop_when_gone(request.receive))
        try:
            return await opening
        except BaseException:
            self._watcher.cancel()
            raise

    def _close(self) -> None:
        self._is_closed = True
        if self._model:
            self._model.close()

    async def _stop_when_gone(self, receive: Receive) -> None:
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            self._close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = self._events()
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            event = next(events) if self._first else await self._in_thread(next, events, None)
            while event:
                await send({"type": "http.response.body", "body": event, "more_body": True})
                event = await self._in_thread(next, events, None)
            await send({"type": "http.response.body", "body": b""})
        finally:
            self._watcher.cancel()
            self._close()

    def _events(self) -> Iterator[bytes]:
        sent = 0
        try:
            for sent, chunk in enumerate(itertools.chain(self._first, self._chunks), 1):  # noqa: B007
                yield self._event(chunk)
        except Exception as error:
            _, body = refusals.of(error, self._request_id).for_openai()
            as_event = {**body["error"], "type": "error", "sequence_number": sent} if self._is_response else {}
            yield self._event({**as_event, **body})
            return
        if not self._is_response:
            yield b"data: [DONE]\n\n"

    def _event(self, chunk: dict[str, Any]) -> bytes:
        name = f"event: {' '.join(str(chunk['type']).split())}\n" if self._is_response else ""
        return f"{name}data: {dumps(chunk)}\n\n".encode()
