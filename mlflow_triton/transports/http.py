"""Triton's HTTP interface."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..settings import Settings
from . import bodies, rest
from .access import Access
from .connections import Pool
from .protocol import CONTROL_TIMEOUT_S, NO_EXTRAS, Address, CallExtras, Json, Output, Replies, Request, StreamRequest
from .streams import Cancellable, OnOpen


class HttpTransport:
    max_body_bytes = 64 << 20  # Triton's default limit; a lower one is learnt from a refusal

    def __init__(self, address: Address, settings: Settings | None) -> None:
        self.address = address
        self._pool = Pool(address, Access.to(address, settings))

    def close(self) -> None:
        self._pool.close()

    def infer(self, request: Request) -> dict[str, Output]:
        body = bodies.write(request)
        headers: Json = {"Content-Type": "application/json"}
        if len(body) > 1:
            headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": len(body[0])}
        if request.headers:
            headers.update(request.headers)
        if request.compression:
            packer = zlib.compressobj(1, wbits=rest.WINDOW_BITS[request.compression])
            body = [*map(packer.compress, body), packer.flush()]
            headers["Content-Encoding"] = headers["Accept-Encoding"] = request.compression
        path = rest.with_query(f"/v2{rest.model_path(request.model, request.version)}/infer", request.query)
        return rest.read_outputs(self._pool.request("POST", path, headers, body, request.timeout_s), self.address)

    def stream(self, request: StreamRequest) -> Replies:
        return Cancellable(functools.partial(self._events, request))

    def _events(self, request: StreamRequest, on_open: OnOpen) -> Iterator[bytes]:
        """Triton writes each server-sent event as one line. A proxy may cut the lines anywhere."""
        extras = request.extras
        path = rest.with_query(f"/v2{rest.model_path(request.model)}/generate_stream", extras.query)
        headers = {"Content-Type": "application/json", **(extras.headers or {})}
        pieces = self._pool.pieces(path, headers, json.dumps(request.inputs).encode(), extras.timeout_s, on_open)
        unfinished = bytearray()
        with contextlib.closing(pieces):
            for piece in pieces:
                *lines, start_of_next = bytes(rest.content_of(piece, self.address)).split(b"\n")
                for line in lines:
                    unfinished += line
                    if unfinished.startswith(b"data:"):
                        yield rest.read_event(unfinished[len(b"data:") :], piece, request.output, self.address)
                    unfinished.clear()
                unfinished += start_of_next

    def _get(self, path: str, key: str, extras: CallExtras = NO_EXTRAS) -> Json:
        """A JSON object, which is Triton's only if it has `key`."""
        path = rest.with_query(path, extras.query)
        reply = self._pool.request("GET", path, extras.headers or {}, [], extras.timeout_s)
        return rest.read_json(reply, self.address, key)

    def _post(self, path: str, payload: Json, timeout_s: float = CONTROL_TIMEOUT_S) -> Any:
        reply = self._pool.request("POST", path, {}, [json.dumps(payload).encode()], timeout_s)
        return rest.read_json(reply, self.address)

    def config(self, model: str, version: str = "", extras: CallExtras = NO_EXTRAS) -> Json:
        return self._get(f"/v2{rest.model_path(model, version)}/config", "name", extras)

    def metadata(self, model: str, version: str = "", extras: CallExtras = NO_EXTRAS) -> Json:
        return self._get(f"/v2{rest.model_path(model, version)}", "inputs", extras)

    def ready(self, timeout_s: float = CONTROL_TIMEOUT_S) -> bool:
        return self._pool.request("GET", "/v2/health/ready", {}, [], timeout_s).status == 200

    def server_metadata(self) -> Json:
        return self._get("/v2", "version")

    def model_ready(self, model: str, timeout_s: float) -> bool:
        status = self._pool.request("GET", f"/v2{rest.model_path(model)}/ready", {}, [], timeout_s).status
        return status not in (400, 503)  # any other is a proxy's or a restriction's, and says nothing of the model

    def statistics(self, timeout_s: float, model: str = "") -> list[Json]:
        path = rest.model_path(model) if model else "/models"
        return self._get(f"/v2{path}/stats", "model_stats", CallExtras(timeout_s))["model_stats"]

    def trace_frequency(self, timeout_s: float) -> int:
        return int(self._get("/v2/trace/setting", "log_frequency", CallExtras(timeout_s))["log_frequency"])

    def set_trace_frequency(self, value: int) -> None:
        self._post("/v2/trace/setting", {"log_frequency": str(value)})

    def index(self) -> list[Json]:
        return self._post("/v2/repository/index", {})

    def load(self, model: str, config: str, files: Mapping[str, bytes], timeout_s: float) -> None:
        sent = {f"file:{path}": base64.b64encode(data).decode() for path, data in files.items()}
        path = f"/v2/repository{rest.model_path(model)}/load"
        self._post(path, {"parameters": {"config": config, **sent}}, timeout_s)

    def unload(self, model: str, timeout_s: float) -> None:
        self._post(f"/v2/repository{rest.model_path(model)}/unload", {}, timeout_s)

    def register_region(self, name: str, size: int, timeout_s: float) -> None:
        payload = {"key": f"/{name}", "offset": 0, "byte_size": size}
        self._post(f"/v2/systemsharedmemory/region/{name}/register", payload, timeout_s)

    def unregister_region(self, name: str, timeout_s: float) -> None:
        self._post(f"/v2/systemsharedmemory/region/{name}/unregister", {}, timeout_s)
