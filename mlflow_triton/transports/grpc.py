"""Triton's gRPC interface."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

from ..errors import ConnectionLost, InvalidInput, TritonError
from ..settings import Settings
from . import tensors
from .access import Access
from .addresses import Address
from .protocol import ANYONE, CONTROL_TIMEOUT_S, Asker, Json, Output, Request, refusal, timed_out, unreachable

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
    r"Request for unknown model|Server (not ready|is stopping|exiting)|explicit model load)"
)
_COMPRESSIONS = {None: None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}


class GrpcTransport:
    max_body_bytes = 1 << 30

    def __init__(self, address: Address, settings: Settings | None) -> None:
        """Without settings, it sends no credentials."""
        self.address, self._access = address, Access.to(address, settings) if settings else Access()
        self._channels: dict[int, Any] = {}
        self._stubs: dict[int, Any] = {}  # by process; a child must not even close its parent's channel

    def _stub(self) -> Any:
        if os.getpid() not in self._stubs:
            if self.address.scheme == "grpcs":
                files = (
                    self._access.ca_cert,
                    self._access.client_key or self._access.client_cert,
                    self._access.client_cert,
                )
                credentials = grpc.ssl_channel_credentials(
                    *(Path(file).read_bytes() if file else None for file in files)
                )
                channel = grpc.secure_channel(self.address.authority, credentials, _OPTIONS)
            else:
                channel = grpc.insecure_channel(self.address.authority, _OPTIONS)
            self._channels[os.getpid()] = channel
            self._stubs[os.getpid()] = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return self._stubs[os.getpid()]

    def close(self) -> None:
        if self._stubs.pop(os.getpid(), None):
            self._channels.pop(os.getpid()).close()

    def _call(
        self, method: str, message: Any, timeout_s: float, headers: Mapping[str, str] | None = None, **options: Any
    ) -> Any:
        fields = {
            name.lower(): value for given in (self._access.headers, headers or {}) for name, value in given.items()
        }
        try:
            return getattr(self._stub(), method)(message, timeout=timeout_s, metadata=[*fields.items()], **options)
        except grpc.RpcError as error:
            raise self._failure(error.code().name, error.details() or "", timeout_s) from error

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

    def _ask(self, method: str, timeout_s: float = CONTROL_TIMEOUT_S, asker: Asker = ANYONE, **fields: Any) -> Json:
        reply = self._call(method, getattr(messages, f"{method}Request")(**fields), timeout_s, asker.headers)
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

    def config(
        self, model: str, version: str = "", timeout_s: float = CONTROL_TIMEOUT_S, asker: Asker = ANYONE
    ) -> Json:
        return self._ask("ModelConfig", timeout_s, asker, name=model, version=version)["config"]

    def metadata(
        self, model: str, version: str = "", timeout_s: float = CONTROL_TIMEOUT_S, asker: Asker = ANYONE
    ) -> Json:
        return self._ask("ModelMetadata", timeout_s, asker, name=model, version=version)

    def server_metadata(self) -> Json:
        return self._ask("ServerMetadata")

    def ready(self, timeout_s: float = CONTROL_TIMEOUT_S) -> bool:
        return self._ask("ServerReady", timeout_s).get("ready", False)

    def statistics(self, timeout_s: float) -> list[Json]:
        return self._ask("ModelStatistics", timeout_s).get("model_stats", [])

    def trace_frequency(self, timeout_s: float) -> int:
        settings = self._ask("TraceSetting", timeout_s).get("settings", {})
        return int(settings.get("log_frequency", {}).get("value", [0])[0])

    def index(self) -> list[Json]:
        return self._ask("RepositoryIndex").get("models", [])

    def load(self, model: str, config: str, files: Mapping[str, bytes], timeout_s: float) -> None:
        sent = {
            "config": {"string_param": config},
            **{f"file:{path}": {"bytes_param": data} for path, data in files.items()},
        }
        self._ask("RepositoryModelLoad", timeout_s, model_name=model, parameters=sent)

    def unload(self, model: str, timeout_s: float) -> None:
        self._ask("RepositoryModelUnload", timeout_s, model_name=model)

    def register_region(self, name: str, size: int) -> None:
        self._ask("SystemSharedMemoryRegister", 5, name=name, key=f"/{name}", byte_size=size)

    def unregister_region(self, name: str) -> None:
        self._ask("SystemSharedMemoryUnregister", 2, name=name)


def _parameters(values: Json) -> Json:
    kinds = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
    return {key: {"uint64_param" if key == "priority" else kinds[type(value)]: value} for key, value in values.items()}
