"""The link between Triton's Python process and the worker, or the writer of the request log.

A message is a pair of a kind and a body. Both ends are this package, so they exchange pickles of built-in types, which
any two Pythons read alike. What a caller has sent stays bytes in them.
"""

from __future__ import annotations

import pickle
import select
import socket
import struct
from typing import Any

import numpy as np

# From the host.
RUN = "run"
"""A list of pairs of an id and a request."""
CANCEL = "cancel"
"""An id. The request is skipped if it has not started, and a stream ends. DONE follows in any case."""
PING = "ping"
"""Nothing. A worker that runs several calls at once sends it back, unless one of them holds Python's lock."""

# From the worker.
LOADED = "loaded"
"""How many calls the worker runs at once, what it has measured for its successors, and whether it sends traces."""
NOT_LOADED = "not loaded"
"""The reason."""
STARTED = "started"
"""The ids that share the call of the model which starts now.

A call of all of a RUN's requests starts without it, unless they are several and the worker runs several calls at once.
"""
PART = "part"
"""An id, and a reply after which more follow."""
DONE = "done"
"""A list of pairs of an id and its last reply, and the rows of their call, or 0 if the model was not called.

The reply is None after a stream or a CANCEL.
"""

# From the host to the writer.
SETUP = "setup"
"""The manifest and the signature."""
ENTRIES = "entries"
"""A list of finished requests, and their size in bytes."""
END = "end"
"""Nothing. The writer writes what it has, and exits."""
FLUSH_S = 10
"""The time that it gets for that, and a worker for its last traces."""
EXIT_GRACE_S = 1
"""The time for a model's exit handlers."""

# From the writer.
STORED = "stored"
"""How many more requests it has written, how many it has dropped, and why."""

_HEAD = struct.Struct("<QQ")  # the size of the pickle, and the number of large buffers
_LARGE = 1 << 16


class Channel:
    """One end of the link. Only one thread may send at a time, and only one may receive."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._held = b""  # received, and not yet read

    def send(self, kind: str, body: Any) -> None:
        large: list[pickle.PickleBuffer] = []
        data = pickle.dumps((kind, body), 5, buffer_callback=large.append)
        head = _HEAD.pack(len(data), len(large))
        if not large:
            self.sock.sendall(head + data)
            return
        views = [buffer.raw() for buffer in large]
        send_buffers(self.sock, [head, struct.pack(f"<{len(views)}Q", *map(len, views)), data, *views])

    def send_unless_full(self, kind: str, body: Any) -> None:
        """For a short message that may be lost. A busy worker does not read, and we must not wait for it."""
        if self._is_ready(select.POLLOUT):
            self.send(kind, body)

    def receive(self) -> tuple[str, Any]:
        """The next message. Raises EOFError when the other end has gone."""
        if not self._held:
            self._held = self.sock.recv(_LARGE)
        size, count = _HEAD.unpack(self._read(_HEAD.size))
        if not count:
            return pickle.loads(self._read(size))
        sizes = struct.unpack(f"<{count}Q", self._read(8 * count))
        data = self._read(size)
        return pickle.loads(data, buffers=[self._read_array(each) for each in sizes])

    @property
    def holds_more(self) -> bool:
        """Whether a further message has begun, which the socket would not show."""
        return bool(self._held)

    def has_message(self, wait_s: float | None = 0) -> bool:
        return self.holds_more or self._is_ready(select.POLLIN, wait_s)

    def _is_ready(self, event: int, wait_s: float | None = 0) -> bool:
        poller = select.poll()
        poller.register(self.sock, event)
        return bool(poller.poll(None if wait_s is None else wait_s * 1000))

    def _read(self, size: int) -> Any:
        held = self._held
        if size > len(held):
            return self._read_array(size)
        self._held = held[size:]
        return held[:size]

    def _read_array(self, size: int) -> np.ndarray:
        array = np.empty(size, np.uint8)
        taken = min(size, len(self._held))
        view = array.data
        view[:taken] = self._held[:taken]
        self._held = self._held[taken:]
        while taken < size:
            count = self.sock.recv_into(view[taken:], 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            taken += count
        return array


def send_buffers(sock: socket.socket, parts: list[Any]) -> None:
    """Send small buffers in one call, and large ones without copying them."""
    if sum(map(len, parts)) < _LARGE:
        sock.sendall(b"".join(parts))
        return
    small: list[Any] = []
    for part in parts:
        if len(part) < _LARGE:
            small.append(part)
            continue
        sock.sendall(b"".join(small))
        sock.sendall(part)
        small = []
    if small:
        sock.sendall(b"".join(small))


def pack_bytes(data: bytes) -> Any:
    """Bytes for a message. Large ones go beside the pickle, which saves two copies."""
    return data if len(data) < _LARGE else pickle.PickleBuffer(data)


def unpack_bytes(packed: Any) -> Any:
    """A buffer, which is writable if it is large."""
    return packed.obj if type(packed) is memoryview else packed


def pack_array(array: np.ndarray) -> tuple[str, tuple[int, ...], Any]:
    """An array for a message. NumPy's own pickles do not open across its versions."""
    if array.dtype.hasobject:
        return "O", array.shape, array.ravel().tolist()
    if array.nbytes < _LARGE:
        return array.dtype.char, array.shape, bytearray(array.tobytes())
    return array.dtype.char, array.shape, pickle.PickleBuffer(np.ascontiguousarray(array).data)


def unpack_array(packed: tuple[str, tuple[int, ...], Any]) -> np.ndarray:
    dtype, shape, data = packed
    if dtype == "O":
        return np.fromiter(data, object, len(data)).reshape(shape)
    return np.ndarray(shape, dtype, unpack_bytes(data))
