"""An HTTP client that adds next to nothing to a peer's time, and whose requests wrk can send byte for byte."""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
import pandas as pd

Headers = dict[bytes, bytes]


def post(path: str, body: bytes, content_type: str, *headers: str) -> bytes:
    """A whole request."""
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: 127.0.0.1",
        f"Content-Type: {content_type}",
        f"Content-Length: {len(body)}",
        *headers,
    ]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


def _read_reply(stream: BinaryIO) -> tuple[bytes, Headers]:
    status = stream.readline()
    if not status:
        raise ConnectionError("The server closed the connection.")
    headers = {}
    while line := stream.readline().strip():
        name, _, value = line.partition(b":")
        headers[name.lower()] = value
    body = stream.read(int(headers[b"content-length"]))
    assert status.startswith(b"HTTP/1.1 200"), status + body[:500]
    return body, headers


class Endpoint:
    """One model on one server, called over a kept connection for each thread."""

    def __init__(
        self, port: int, encode: Callable[[pd.DataFrame], bytes], decode: Callable[[bytes, Headers], np.ndarray]
    ) -> None:
        self.port = port
        self.encode = encode
        self._decode = decode
        self._local = threading.local()

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        return self.send(self.encode(frame))

    def send(self, request: bytes) -> np.ndarray:
        if hasattr(self._local, "connection"):
            with contextlib.suppress(ConnectionError):  # uvicorn closes idle connections after 5 s
                return self._exchange(request)
        self._local.connection = socket.create_connection(("127.0.0.1", self.port))
        self._local.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._local.stream = self._local.connection.makefile("rb")
        return self._exchange(request)

    def _exchange(self, request: bytes) -> np.ndarray:
        self._local.connection.sendall(request)
        return self._decode(*_read_reply(self._local.stream))
