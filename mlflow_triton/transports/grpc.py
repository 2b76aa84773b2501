"""Triton's gRPC interface."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

from ..errors import ConnectionLost, InvalidInput, TritonError
from ..runtime.constants import CANNOT_START
from ..settings import Settings
from . import tensors
from .access import KEY_HEADER, Access
from .protocol import (
    CONTROL_TIMEOUT_S,
    NO_EXTRAS,
    Address,
    CallExtras,
    Json,
    Output,
    Replies,
    Request,
    StreamRequest,
    refusal,
    timed_out,
    unreachable,
)
from .streams import Cancellable, OnOpen, Watchdog

_OPTIONS = [
    ("grpc.max_send_message_length", 2**31 - 1),
    ("grpc.max_receive_message_length", 2**31 - 1),
    ("grpc.max_metadata_size", 1 << 20),  # an error holds the model's traceback
    ("grpc.use_local_subchannel_pool", 1),  # else a forked child would be handed its parent's connection
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
]
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNKNOWN": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 413,
    "UNAVAILABLE": 503,
}
# gRPC gives the code UNAVAILABLE to all of these, and also to a connection that broke.
_NOT_CONNECTED = ("failed to connect", "errors resolving", "DNS resolution failed", "empty address list")
_REFUSED = re.compile(
    r"(in ensemble '[^']*', )?(\[request id: .*\] )?(Exceeds maximum queue size|Request timeout expired|"
    r"Request for unknown model|Server (not ready|is stopping|exiting)|explicit model load|"
    rf"{re.escape(CANNOT_START)})"
)
_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param", bytes: "bytes_param"}
_COMPRESSIONS = {None: None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}


class _Channel:
    """Counts its users, since closing a gRPC channel would cancel the calls on it."""

    def __init__(self, address: Address, access: Access) -> None:
        if address.scheme == "grpcs":
            files = (access.ca_cert, access.client_key or access.client_cert, access.client_cert)
            credentials = grpc.ssl_channel_credentials(*(file and file.read_bytes() for file in files))
            self._channel = grpc.secure_channel(address.authority, credentials, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address.authority, _OPTIONS)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._users = 1  # the transport
        self._lock = threading.RLock()  # the garbage collector can end a stream on any thread

    def acquire(self) -> bool:
        """False if it has been closed."""
        with self._lock:
            if self._users:
                self._users += 1
            return self._users > 0

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._channel.close()


class GrpcTransport:
    max_body_bytes = 1 << 30

    def __init__(self, address: Address, settings: Settings | None) -> None:
        self.address = address
        self._access = Access.to(address, settings, f"triton-grpc-protocol-{KEY_HEADER}")
        self._channels: dict[int, _Channel] = {}  # by process, since a child must not even close its parent's

    def close(self) -> None:
        channel = self._channels.pop(os.getpid(), None)
        if channel:
            channel.release()

    def _acquire_channel(self) -> _Channel:
        pid = os.getpid()
        while True:
            channel = self._channels.get(pid) or self._channels.setdefault(pid, _Channel(self.address, self._access))
            if channel.acquire():
                return channel

    def _call(
        self, method: str, message: Any, timeout_s: float, headers: Mapping[str, str] | None, **options: Any
    ) -> Any:
        channel = self._acquire_channel()
        try:
            return getattr(channel.stub, method)(
                message, timeout=timeout_s, metadata=self._metadata(headers), **options
            )
        except grpc.RpcError as error:
            raise self._failure(error.code().name, error.details() or "", timeout_s) from error
        finally:
            channel.release()

    def _metadata(self, headers: Mapping[str, str] | None) -> list[tuple[str, str]]:
        fields = {name.lower(): value for name, value in (*self._access.headers.items(), *(headers or {}).items())}
        return list(fields.items())

    def stream(self, request: StreamRequest) -> Replies:
        if request.extras.query:
            raise InvalidInput("query_params exist only over HTTP.")
        return Cancellable(functools.partial(self._replies, request))

    def _replies(self, request: StreamRequest, on_open: OnOpen) -> Iterator[bytes]:
        message = messages.ModelInferRequest(model_name=request.model)
        for name, text in request.inputs.items():
            message.inputs.add(name=name, datatype="BYTES", shape=[1])
            message.raw_input_contents.append(b"".join(tensors.from_message(name, [text.encode()]).parts))
        timeout_s = request.extras.timeout_s
        channel = self._acquire_channel()
        try:
            call = channel.stub.ModelStreamInfer(iter([message]), metadata=self._metadata(request.extras.headers))
        except BaseException:
            channel.release()
            raise
        watchdog = Watchdog(timeout_s, call.cancel)
        try:
            on_open(call.cancel)
            for reply in call:
                watchdog.pause()
                if reply.error_message:  # a stream has no codes, and Triton itself refuses only with 400
                    raise refusal(400, reply.error_message, self.address)
                yield tensors.to_array("BYTES", [1], reply.infer_response.raw_output_contents[0]).item()
                watchdog.restart()
        except grpc.RpcError as error:
            code = "DEADLINE_EXCEEDED" if watchdog.has_fired else error.code().name
            raise self._failure(code, error.details() or "", timeout_s) from error
        finally:
            watchdog.stop()
            call.cancel()
            channel.release()

    def _failure(self, code: str, text: str, timeout_s: float) -> TritonError:
        if code == "DEADLINE_EXCEEDED":
            return timed_out(self.address, timeout_s)
        if code == "UNAVAILABLE" and text.startswith(_NOT_CONNECTED):
            return unreachable(self.address, text)
        if code == "UNAVAILABLE" and text.startswith("This protocol is restricted"):
            return refusal(403, text, self.address)
        if code == "CANCELLED" or (code == "UNAVAILABLE" and not _REFUSED.match(text)):
            return ConnectionLost(f"{self.address} did not finish the call ({text}). Check the server's log.")
        return refusal(_STATUSES.get(code, 500), text, self.address)

    def _ask(
        self, method: str, timeout_s: float = CONTROL_TIMEOUT_S, headers: Mapping[str, str] | None = None, **fields: Any
    ) -> Json:
        reply = self._call(method, getattr(messages, f"{method}Request")(**fields), timeout_s, headers)
        return MessageToDict(reply, preserving_proto_field_name=True)

    def infer(self, request: Request) -> dict[str, Output]:
        if request.query or not request.binary:
            raise InvalidInput("query_params and binary=False exist only over HTTP.")
        message = messages.ModelInferRequest(
            model_name=request.model,
            model_version=request.version,
            id=request.id,
            parameters=_parameters(request.parameters),
            outputs=[{"name": name, "parameters": _parameters(extra)} for name, extra in request.outputs.items()],
        )
        for tensor in request.inputs:
            where = _parameters(tensor.region or {})
            message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape, parameters=where)
            if not tensor.region:
                message.raw_input_contents.append(b"".join(tensor.parts))
        compression = _COMPRESSIONS[request.compression]
        reply = self._call("ModelInfer", message, request.timeout_s, request.headers, compression=compression)
        outputs = {}
        for position, entry in enumerate(reply.outputs):
            shared = "shared_memory_region" in request.outputs.get(entry.name, ())
            shape = list(entry.shape)
            array = None if shared else tensors.to_array(entry.datatype, shape, reply.raw_output_contents[position])
            outputs[entry.name] = Output(entry.datatype, shape, array)
        return outputs

    def config(self, model: str, version: str = "", extras: CallExtras = NO_EXTRAS) -> Json:
        return self._ask("ModelConfig", extras.timeout_s, extras.headers, name=model, version=version)["config"]

    def metadata(self, model: str, version: str = "", extras: CallExtras = NO_EXTRAS) -> Json:
        return self._ask("ModelMetadata", extras.timeout_s, extras.headers, name=model, version=version)

    def server_metadata(self) -> Json:
        return self._ask("ServerMetadata")

    def ready(self, timeout_s: float = CONTROL_TIMEOUT_S) -> bool:
        return self._ask("ServerReady", timeout_s).get("ready", False)

    def model_ready(self, model: str, timeout_s: float) -> bool:
        return self._ask("ModelReady", timeout_s, name=model).get("ready", False)

    def statistics(self, timeout_s: float, model: str = "") -> list[Json]:
        return self._ask("ModelStatistics", timeout_s, name=model).get("model_stats", [])

    def trace_frequency(self, timeout_s: float) -> int:
        settings = self._ask("TraceSetting", timeout_s).get("settings", {})
        return int(settings.get("log_frequency", {}).get("value", [0])[0])

    def index(self) -> list[Json]:
        return self._ask("RepositoryIndex").get("models", [])

    def load(self, model: str, config: str, files: Mapping[str, bytes], timeout_s: float) -> None:
        sent = {f"file:{path}": data for path, data in files.items()}
        self._ask(
            "RepositoryModelLoad", timeout_s, model_name=model, parameters=_parameters({"config": config, **sent})
        )

    def unload(self, model: str, timeout_s: float) -> None:
        self._ask("RepositoryModelUnload", timeout_s, model_name=model)

    def register_region(self, name: str, size: int, timeout_s: float) -> None:
        self._ask("SystemSharedMemoryRegister", timeout_s, name=name, key=f"/{name}", byte_size=size)

    def unregister_region(self, name: str, timeout_s: float) -> None:
        self._ask("SystemSharedMemoryUnregister", timeout_s, name=name)


def _parameters(values: Json) -> Json:
    return {
        key: {"uint64_param" if key == "priority" else _FIELDS[type(value)]: value} for key, value in values.items()
    }
