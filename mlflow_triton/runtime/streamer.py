"""The model through which a deployment streams. docs/encoding.md describes what it takes and gives.

Only a decoupled model can reply in parts, and Triton's HTTP route for predictions refuses such a model. So this one is
loaded beside the deployment. It passes each request on, with the name of a socket on which the host then writes the
replies. This file is a whole model by itself, and serves the releases of every version.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import struct
import threading
from typing import Any

import triton_python_backend_utils as pb_utils

SOCKET_KEY = "mlflow_stream"
"""The request parameter that names the socket."""
LENGTH = struct.Struct("<Q")
"""It precedes each message on the socket."""
END = b'{"end":true}'
MAX_STREAMS = 1024
MAX_STREAM_BYTES = 1 << 30
"""Triton keeps in memory all that a caller has not yet read."""
TICK_S = 0.05
WATCH_S = 0.5
_CALLS_AT_ONCE = 16  # Triton's Python backend has 32 threads for these and for all replies
_REQUEST = "mlflow_request"
_REQUEST_ID = "mlflow_request_id"
_RESPONSE = "mlflow_response"
_ERROR = b'{"error":'
_CREDENTIALS = struct.Struct("3i")


def address_of(key: str) -> str:
    return f"\0mlflow_triton_stream_{key}"


def is_our_user(peer: socket.socket) -> bool:
    """Any user of the machine can reach an abstract socket."""
    _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return user == os.geteuid()


def error_message(text: str, code: str) -> bytes:
    """An error goes as a reply, since Triton's server-sent events have no room for its code."""
    return json.dumps({"error": text, "code": code}).encode()


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model: Any) -> Any:
        """On S3, a server that starts may find this file before the config."""
        if not model.as_dict()["input"]:
            model.add_input({"name": _REQUEST, "data_type": "TYPE_STRING", "dims": [1]})
            model.add_output({"name": _RESPONSE, "data_type": "TYPE_STRING", "dims": [1]})
        return model

    def initialize(self, args: dict[str, str]) -> None:
        self.deployment = args["model_name"].removeprefix(".mlflow-triton.").removesuffix(".streamer")
        self.calls = threading.Semaphore(_CALLS_AT_ONCE)
        self.streams: set[_Stream] = set()
        self._is_closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            stream = _Stream(self, request)
            if len(self.streams) >= MAX_STREAMS:
                stream.send(error_message("Exceeds maximum queue size", "UNAVAILABLE"), is_last=True)
                continue
            self.streams.add(stream)
            threading.Thread(target=stream.run, daemon=True).start()

    def finalize(self) -> None:
        self._is_closed.set()

    def _watch(self) -> None:
        """A release waits for its streams before it unloads, which suits an update and would hold up a delete."""
        while not self._is_closed.wait(WATCH_S):
            streams = list(self.streams)
            with contextlib.suppress(pb_utils.TritonModelException):  # the server is stopping, and lets them end
                if streams and not pb_utils.is_model_ready(self.deployment):
                    for stream in streams:
                        stream.failure = error_message("The deployment was unloaded during the stream.", "NOT_FOUND")


class _Stream:
    def __init__(self, model: TritonPythonModel, request: Any) -> None:
        self.failure: bytes | None = None
        """Another thread sets it to end the stream."""
        self._model = model
        self._sender = request.get_response_sender()
        self._cells = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
        self._key = os.urandom(16).hex()

    def run(self) -> None:
        try:
            with self._accept() as host:
                last = self._relay(host)
        except _Ended:
            last = self.failure or error_message("The request was cancelled.", "CANCELLED")
        except Exception as error:
            last = error_message(f"The stream has broken off: {type(error).__name__}: {error}", "INTERNAL")
        self._model.streams.discard(self)
        self.send(last, is_last=True)

    def send(self, message: bytes, is_last: bool = False) -> None:
        cells = self._cells[_REQUEST].copy()
        cells[0] = message
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_last else 0
        self._sender.send(pb_utils.InferenceResponse([pb_utils.Tensor(_RESPONSE, cells)]), flags)

    def _accept(self) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address_of(self._key))
            listener.listen()
            # On a thread, since a busy host may answer the call only at the end of the stream.
            threading.Thread(target=self._call_deployment, daemon=True).start()
            while True:
                self._wait_for(listener)
                peer, _ = listener.accept()
                if is_our_user(peer):
                    return peer
                peer.close()

    def _call_deployment(self) -> None:
        try:
            with self._model.calls:
                if self not in self._model.streams:
                    return
                response = pb_utils.InferenceRequest(
                    model_name=self._model.deployment,
                    request_id=self._cells.get(_REQUEST_ID, [b""])[0].decode(errors="backslashreplace"),
                    inputs=[pb_utils.Tensor(_REQUEST, self._cells[_REQUEST].reshape(1, 1))],
                    requested_output_names=[_RESPONSE],
                    parameters={SOCKET_KEY: self._key, "mlflow_live_only": True},
                    preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
                ).exec()
            if response.has_error():
                self.failure = error_message(response.error().message(), "UNAVAILABLE")
            elif response.output_tensors()[0].as_numpy().item() != self._key.encode():
                self.failure = error_message("its model has no predict_stream", "UNSUPPORTED")
        except Exception as error:
            self.failure = error_message(f"The stream did not start: {type(error).__name__}: {error}", "INTERNAL")

    def _relay(self, host: socket.socket) -> bytes:
        """Send each message but the last, and return that."""
        total = 0
        while True:
            (size,) = LENGTH.unpack(self._read(host, LENGTH.size))
            total += size
            if total > MAX_STREAM_BYTES:
                return error_message(f"The stream is longer than {MAX_STREAM_BYTES >> 30} GiB.", "INTERNAL")
            message = self._read(host, size)
            if message == END or message.startswith(_ERROR):
                return message
            self.send(message)

    def _read(self, host: socket.socket, size: int) -> bytes:
        self._wait_for(host)
        data = host.recv(size, socket.MSG_WAITALL)
        if len(data) < size:
            raise EOFError("Triton's Python process for the release has gone.")
        return data

    def _wait_for(self, sock: socket.socket) -> None:
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        while not self.failure and not self._sender.is_cancelled():
            if poller.poll(TICK_S * 1000):
                return
        raise _Ended


class _Ended(Exception):
    """The caller has gone, or the stream has its `failure`."""
