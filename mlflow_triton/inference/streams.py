"""Reading a model's chunks as it makes them, through the streamer beside its deployment."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any, Protocol

from typing_extensions import Self

from ..errors import CannotStream, ConnectionLost, InvalidState, NotFound, TritonError, translated
from ..record import STREAMER, side_name
from ..runtime import REQUEST, RESPONSE, codec
from ..runtime.constants import REQUEST_ID
from ..schema import ModelKind
from ..transports.protocol import CallExtras, Replies, StreamRequest, StreamTransport, Transport, refusal
from .call import Call
from .remote import RemoteModel
from .spec import ModelSpec

Message = dict[str, Any]
_END = object()
_STATUSES = {"INVALID_ARG": 400, "NOT_FOUND": 404, "UNAVAILABLE": 503}


class Source(Protocol):
    release: str | None

    def streamed(self) -> Generator[Any, None, None]: ...

    def close(self) -> None:
        """Any thread may call it."""


class Stream(Iterator[Any]):
    """An iterator over the chunks that a model yields. The request is sent when the first is asked for.

    The model is stopped when the iterator is closed, dropped, or at the end of a `with` block.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._chunks = source.streamed()

    @property
    def release(self) -> str | None:
        """The release that answers. It is known from the first chunk on."""
        return self._source.release

    def __next__(self) -> Any:
        chunk = self._read_stream()
        if chunk is _END:
            raise StopIteration
        return chunk

    @translated
    def _read_stream(self) -> Any:
        return next(self._chunks, _END)

    def close(self) -> None:
        """Stop the model at its next chunk. Any thread may call this, and one that waits for a chunk gets no more."""
        self._source.close()
        with contextlib.suppress(ValueError):  # another thread is reading, and ends it
            self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Exchange:
    """It is apart from the Stream, so that no cycle keeps a dropped one open."""

    def __init__(self, remote: RemoteModel, model: ModelSpec, data: Any, call: Call) -> None:
        server = remote.server
        if not all(isinstance(replica, StreamTransport) for replica in server.replicas):
            raise CannotStream(f"{server.replicas[0].address} gives only whole answers. Call predict.")
        if model.model_kind is not ModelKind.PYFUNC or not model.traits.get("streams"):
            raise CannotStream(
                f"{model.name!r} cannot stream: its model has no predict_stream. Call predict. If it has one, and an "
                "earlier version of mlflow-triton deployed it, deploy it again."
            )
        self.release: str | None = None
        self._remote = remote
        self._call = call
        self._name = model.name
        inputs = {REQUEST: codec.dumps({"data": data, "params": call.params}, binary=False).decode()}
        if call.request_id:
            inputs[REQUEST_ID] = str(call.request_id)
        extras = CallExtras(call.timeout or server.settings.timeout, call.headers, call.query_params)
        self._request = StreamRequest(side_name(model.name, STREAMER), inputs, RESPONSE, extras)
        self._replies: Replies | None = None
        self._is_cancelled = False

    def close(self) -> None:
        self._is_cancelled = True
        if self._replies:
            self._replies.cancel()

    def streamed(self) -> Generator[Any, None, None]:
        try:  # only until its first chunk may a request go to another replica
            messages = self._remote.server.call(self._open, time.monotonic() + self._request.extras.timeout_s)
        except TritonError as error:
            if self._request.model not in error.message:
                raise
            self._remote.describe(refresh=True, call=self._call)  # it raises NotFound if a delete took the streamer
            if not isinstance(error, NotFound):
                raise
            raise InvalidState(
                f"The server has not loaded the streamer of {self._name!r}. Start it with --load-model='*', or run "
                f"`mlflow deployments update -t TARGET --name {self._name}`."
            ) from None
        for message in messages:
            if self._is_cancelled:
                return
            self.release = message["release"]
            yield message["predictions"]

    def _open(self, replica: Transport) -> Iterator[Message]:
        assert isinstance(replica, StreamTransport)
        self._replies = replica.stream(self._request)
        messages = self._messages(replica, self._replies)
        return itertools.chain(list(itertools.islice(messages, 1)), messages)

    def _messages(self, replica: Transport, replies: Replies) -> Iterator[Message]:
        has_ended = False
        try:
            for reply in () if self._is_cancelled else replies:
                message = codec.loads(reply)
                if "error" in message:
                    raise self._failure(message, replica)
                has_ended = "end" in message
                if not has_ended:
                    yield message
            if not has_ended:
                raise ConnectionLost(f"The stream from {replica.address} has broken off. Check the server's log.")
        except TritonError:
            if not self._is_cancelled:
                raise
        finally:
            replies.cancel()  # an error's traceback would keep the connection open

    def _failure(self, message: Message, replica: Transport) -> TritonError:
        if message["code"] == "UNSUPPORTED":
            return CannotStream(f"{self._name!r} cannot stream: {message['error']}. Call predict.")
        return refusal(_STATUSES.get(message["code"], 500), message["error"], replica.address)
