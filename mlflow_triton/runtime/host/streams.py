"""The host's end of a stream: a socket to the streamer, which has the caller."""

from __future__ import annotations

import select
import socket

from .. import streamer, wire
from .jobs import Reply

SEND_TIMEOUT_S = 10
"""The streamer reads at once, however slow its caller is. One that does not is frozen."""
_START = b'{"predictions":'
_RELEASE = b',"release":'


class StreamSocket:
    def __init__(self, key: str, keeps_chunks: bool) -> None:
        self._chunks: list[bytes] | None = [] if keeps_chunks else None
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(SEND_TIMEOUT_S)
        try:
            self._socket.connect(streamer.address_of(key))
            self._is_open = streamer.is_our_user(self._socket)
        except OSError:  # the caller has gone already
            self._is_open = False

    def has_closed(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return not self._is_open or bool(poller.poll(0))

    def add(self, part: Reply) -> None:
        message = bytes(wire.unpack_bytes(part["encoded"]))
        if self._chunks is not None:
            self._chunks.append(message[len(_START) : message.rindex(_RELEASE)])
        self._send(message)

    def end(self, failure: Reply | None) -> None:
        self._send(
            streamer.error_message(failure["error"], failure.get("code", "INTERNAL")) if failure else streamer.END
        )
        self._socket.close()

    def as_one_reply(self) -> Reply:
        """For the request log: the list of the chunks."""
        return {"encoded": b"%s[%s]}" % (_START, b",".join(self._chunks or ()))}

    def _send(self, message: bytes) -> None:
        try:
            if self._is_open:
                wire.send_buffers(self._socket, [streamer.LENGTH.pack(len(message)), message])
        except OSError:
            self._is_open = False
