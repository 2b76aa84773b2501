"""Keep-alive HTTP/1.1 connections that are safe in threads and after a fork.

tritonclient's are neither, and http.client copies large bodies and spends longer on the headers of
a small reply than Triton spends on the request.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import ssl
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import ConnectionLost, Denied, InvalidInput, TritonError
from ..runtime import wire
from .access import Access
from .protocol import Address, timed_out, unreachable
from .streams import OnOpen

CONNECT_TIMEOUT_S = 5.0
MAX_IDLE = 64
KEPT_HEADS = 64
MAX_HEAD_BYTES = 1 << 16
MAX_REPLY_BYTES = 16 << 30
JSON_LENGTH = "inference-header-content-length"


@dataclass(slots=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: memoryview


class _NoReply(Exception):
    """The connection closed before the first byte of a reply."""


class Pool:
    def __init__(self, address: Address, access: Access) -> None:
        self.address = address
        self._idle: list[socket.socket] = []
        self._pid = os.getpid()
        headers = {"Host": address.authority, **access.headers}
        self._head = functools.lru_cache(KEPT_HEADS)(functools.partial(_request_head, address.prefix, headers))
        self._tls = _tls_context(access) if address.scheme == "https" else None

    def close(self) -> None:
        """Close the idle connections now, and each of the others when its call ends."""
        idle = self._idle
        self._idle = []
        _close_all(idle)

    __del__ = close

    def request(self, method: str, path: str, headers: Mapping[str, Any], body: list[Any], timeout_s: float) -> Reply:
        head = self._head(method, path, tuple(headers.items()), sum(map(len, body)))
        deadline = time.monotonic() + timeout_s
        idle, sock = self._take(timeout_s)
        try:
            reply, reusable = _exchange(sock, [head, *body], deadline)
        except BaseException as error:
            sock.close()
            if not isinstance(error, (_NoReply, OSError, EOFError, ValueError)):
                raise
            _close_all(idle)  # what ended this one has probably ended them too
            raise self._failure(error, timeout_s) from error
        self._give_back(idle, sock, reusable)
        return reply

    def pieces(
        self, path: str, headers: Mapping[str, Any], body: bytes, timeout_s: float, on_open: OnOpen
    ) -> Generator[Reply, None, None]:
        """POST, and yield each piece of a successful reply as it arrives. Any other reply comes whole."""
        head = self._head("POST", path, tuple(headers.items()), len(body))
        idle, sock = self._take(timeout_s)
        reusable = False
        try:
            on_open(functools.partial(_shut_down, sock))
            reader = _Reader(sock, time.monotonic() + timeout_s)
            found, is_sent = _send(reader, sock, [head, body])
            if found.status != 200 or not found.is_chunked:
                yield Reply(found.status, found.headers, _body(reader, found))
                return
            for chunk in _each_chunk(reader):
                yield Reply(found.status, found.headers, chunk)
                reader.deadline = time.monotonic() + timeout_s
            reusable = is_sent and found.keeps_open and not reader.held
        except (_NoReply, OSError, EOFError, ValueError) as error:
            raise self._failure(error, timeout_s) from error
        finally:
            on_open(None)
            self._give_back(idle, sock, reusable)

    def _take(self, timeout_s: float) -> tuple[list[socket.socket], socket.socket]:
        if self._pid != os.getpid():  # on connections shared with the parent, the replies would cross
            self.close()
            self._pid = os.getpid()
        idle = self._idle
        return idle, _take_open(idle) or self._connect(min(timeout_s, CONNECT_TIMEOUT_S))

    def _give_back(self, idle: list[socket.socket], sock: socket.socket, reusable: bool) -> None:
        if reusable and len(idle) < MAX_IDLE:
            idle.append(sock)
        else:
            sock.close()
        if idle is not self._idle:  # the pool was closed meanwhile
            _close_all(idle)

    def _failure(self, error: BaseException, timeout_s: float) -> TritonError:
        if isinstance(error, TimeoutError):
            return timed_out(self.address, timeout_s)
        if isinstance(error, ssl.SSLError) and "ALERT" in str(error):
            return self._tls_failure(error)
        if isinstance(error, ValueError):
            return TritonError(f"{self.address} did not answer in HTTP ({error}). Is it Triton's HTTP port?")
        what = "without a reply" if isinstance(error, _NoReply) else "in the middle of its reply, which is truncated"
        return ConnectionLost(f"{self.address} closed the connection {what}. Check the server's log.")

    def _tls_failure(self, error: ssl.SSLError) -> Denied:
        return Denied(
            f"TLS with {self.address} failed: {error}. Check TRITON_CA_CERT, TRITON_CLIENT_CERT and TRITON_CLIENT_KEY."
        )

    def _connect(self, timeout_s: float) -> socket.socket:
        try:
            sock = socket.create_connection((self.address.host, self.address.port), timeout_s)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._tls.wrap_socket(sock, server_hostname=self.address.host) if self._tls else sock
        except ssl.SSLError as error:
            raise self._tls_failure(error) from error
        except OSError as error:
            raise unreachable(self.address, error.strerror or error) from error


def _request_head(prefix: str, own: Mapping[str, str], method: str, path: str, more: Any, size: int) -> bytes:
    fields = {name.lower(): f"{name}: {value}\r\n" for name, value in (*own.items(), *more)}
    return f"{method} {prefix}{path} HTTP/1.1\r\n{''.join(fields.values())}Content-Length: {size}\r\n\r\n".encode()


class _ReplyHead(NamedTuple):
    status: int
    headers: Mapping[str, str]
    keeps_open: bool
    is_chunked: bool
    size: int | None
    json_size: int


@functools.lru_cache(KEPT_HEADS)
def _reply_head(text: bytes) -> _ReplyHead:
    first, *lines = text.decode("latin-1").split("\r\n")
    status = int(first[9:12])
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    keeps_open = first.startswith("HTTP/1.1") and headers.get("connection", "").lower() != "close"
    is_chunked = "chunked" in headers.get("transfer-encoding", "")
    has_size = not is_chunked and ("content-length" in headers or status in (204, 304))
    size = int(headers.get("content-length", 0)) if has_size else None
    return _ReplyHead(status, headers, keeps_open, is_chunked, size, int(headers.get(JSON_LENGTH, 0)))


def _take_open(idle: list[socket.socket]) -> socket.socket | None:
    while True:
        try:
            sock = idle.pop()  # atomic, so threads need no lock
        except IndexError:
            return None
        if not _has_closed(sock):
            return sock
        sock.close()


def _shut_down(sock: socket.socket) -> None:
    """Unlike a close, this wakes the thread that reads. TLS's own method would change what that thread is using."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _close_all(idle: list[socket.socket]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().close()


def _has_closed(sock: socket.socket) -> bool:
    if not hasattr(select, "poll"):  # Windows
        return bool(select.select([sock], [], [], 0)[0])
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))


def _tls_context(access: Access) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=access.ca_cert)
        if access.client_cert:
            context.load_cert_chain(access.client_cert, access.client_key, password="")
    except ssl.SSLError as error:
        raise InvalidInput(f"A TRITON_*_CERT or _KEY file is not unencrypted PEM: {error}") from error
    return context


class _Reader:
    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self._sock = sock
        self.deadline = deadline
        self.held = b""  # received, and not yet read

    def set_timeout(self) -> None:
        remaining_s = self.deadline - time.monotonic()
        if remaining_s <= 0:
            raise TimeoutError
        self._sock.settimeout(remaining_s)

    def more(self) -> bool:
        self.set_timeout()
        data = self._sock.recv(1 << 16)
        self.held += data
        return bool(data)

    def until(self, mark: bytes) -> bytes:
        while mark not in self.held:
            if len(self.held) > MAX_HEAD_BYTES:
                raise ValueError("its headers do not end")
            if not self.more():
                raise EOFError
        line, _, self.held = self.held.partition(mark)
        return line

    def exactly(self, size: int, aligned_at: int = 0) -> memoryview:
        """The next bytes, placed so that tensors starting at `aligned_at` need no copy."""
        if size == len(self.held):  # a small reply, whose tensors are copied anyway
            view = memoryview(self.held)
            self.held = b""
            return view
        if not 0 <= size <= MAX_REPLY_BYTES:
            raise ValueError(f"it announces {size:,} bytes")
        view = np.empty(size + 16, np.uint8).data[-aligned_at % 16 :][:size]
        taken = min(size, len(self.held))
        view[:taken] = self.held[:taken]
        self.held = self.held[taken:]
        while taken < size:
            self.set_timeout()
            count = self._sock.recv_into(view[taken:])
            if not count:
                raise EOFError
            taken += count
        return view


def _exchange(sock: socket.socket, parts: list[Any], deadline: float) -> tuple[Reply, bool]:
    """Send a request. Returns the reply, and whether the connection can be used again."""
    reader = _Reader(sock, deadline)
    head, is_sent = _send(reader, sock, parts)
    reply = Reply(head.status, head.headers, _body(reader, head))
    has_end = head.size is not None or head.is_chunked
    return reply, is_sent and has_end and head.keeps_open and not reader.held


def _send(reader: _Reader, sock: socket.socket, parts: list[Any]) -> tuple[_ReplyHead, bool]:
    """Returns the head of the reply, and whether all of the request was sent."""
    is_sent = True
    reader.set_timeout()
    try:
        wire.send_buffers(sock, parts)
    except (ConnectionError, ssl.SSLEOFError):
        is_sent = False  # a server that refuses a large body answers, and closes, before reading it
    try:
        if not reader.more():
            raise _NoReply
    except (ConnectionError, ssl.SSLEOFError) as error:
        raise _NoReply from error
    if not b"HTTP/1.".startswith(reader.held[:7]):
        raise ValueError(f"it began with {reader.held[:12]!r}")
    head = _reply_head(reader.until(b"\r\n\r\n"))
    while head.status < 200:
        head = _reply_head(reader.until(b"\r\n\r\n"))
    return head, is_sent


def _body(reader: _Reader, head: _ReplyHead) -> memoryview:
    if head.size is not None:
        return reader.exactly(head.size, head.json_size)
    return _chunks(reader) if head.is_chunked else _until_closed(reader)


def _each_chunk(reader: _Reader) -> Iterator[memoryview]:
    while size := int(reader.until(b"\r\n").partition(b";")[0], 16):
        yield reader.exactly(size + 2)[:-2]
    while reader.until(b"\r\n"):
        pass


def _chunks(reader: _Reader) -> memoryview:
    body = bytearray()
    for chunk in _each_chunk(reader):
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise ValueError("its reply does not end")
    return memoryview(body)


def _until_closed(reader: _Reader) -> memoryview:
    body = bytearray()
    while reader.held or reader.more():
        body += reader.held
        reader.held = b""
        if len(body) > MAX_REPLY_BYTES:
            raise ValueError("its reply does not end")
    return memoryview(body)
