"""Length-prefixed messages between Triton's Python process and the worker."""

from __future__ import annotations

import math
import socket
import struct
from typing import Any

import numpy as np

from . import codec
from .codec import limits

_LENGTH = struct.Struct("<Q")
_JOIN_BELOW = 1 << 16


def send(sock: socket.socket, value: Any) -> None:
    parts = codec.encode(value)
    send_buffers(sock, [_LENGTH.pack(sum(map(len, parts))), *parts])


def send_buffers(sock: socket.socket, parts: list[Any]) -> None:
    """Send small buffers in one call, and large ones without copying them."""
    small: list[Any] = []
    for part in parts:
        if len(part) < _JOIN_BELOW:
            small.append(part)
            continue
        sock.sendall(b"".join(small))
        sock.sendall(part)
        small = []
    if small:
        sock.sendall(b"".join(small))


def receive(sock: socket.socket) -> Any:
    """The next message. Raises EOFError when the other end has gone."""
    head = memoryview(bytearray(_LENGTH.size))
    fill(sock, head)
    body = np.empty(_LENGTH.unpack(head)[0], np.uint8).data
    fill(sock, body)
    return codec.loads(body, budget=limits.Budget(math.inf))  # a caller's own message is checked where it is opened


def fill(sock: socket.socket, view: memoryview) -> None:
    while view:
        count = sock.recv_into(view)
        if not count:
            raise EOFError
        view = view[count:]
