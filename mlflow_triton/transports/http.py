"""Triton's HTTP interface."""

from __future__ import annotations

import base64
import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from ..errors import TritonError
from ..settings import Settings
from . import bodies
from .access import Access
from .addresses import Address
from .connections import JSON_LENGTH, MAX_REPLY_BYTES, Pool, Reply
from .protocol import ANYONE, CONTROL_TIMEOUT_S, Asker, Json, Output, Request, refusal

_WINDOW_BITS = {"gzip": 31, "deflate": 15}


def model_path(model: str, version: str = "") -> str:
    # Triton does not percent-decode names, so only what would break the request line is escaped.
    path = f"/v2/models/{quote(model, safe='+@=,:~')}"
    return f"{path}/versions/{quote(version, safe='')}" if version else path


class HttpTransport:
    max_body_bytes = 64 << 20  # Triton's default limit; a lower one is learnt from a refusal

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self._pool = Pool(address, Access.to(address, settings))

    def _send(self, method: str, path: str, headers: Json, body: list[Any], timeout_s: float) -> Reply:
        return self._pool.request(method, path, headers, body, timeout_s)

    def _checked(self, reply: Reply) -> memoryview:
        body = reply.body
        if reply.headers.get("content-encoding") in _WINDOW_BITS:
            try:
                body = memoryview(zlib.decompressobj(47).decompress(body, MAX_REPLY_BYTES))
            except zlib.error as error:
                raise self._not_triton(reply) from error
        if reply.status == 200:
            return body
        try:
            said = json.loads(bytes(body))["error"]
        except (ValueError, LookupError, TypeError):
            if reply.status not in (401, 403, 413, 429, 502, 503, 504):
                raise self._not_triton(reply) from None
            said = f"HTTP {reply.status} {_excerpt(body)}, which is not from Triton"
        raise refusal(reply.status, str(said.get("message") if isinstance(said, dict) else said), self.address)

    def _not_triton(self, reply: Reply) -> TritonError:
        return TritonError(
            f"The reply from {self.address} is not Triton's: HTTP {reply.status}, "
            f"{reply.headers.get('content-type', 'no content type')}, {_excerpt(reply.body)}. "
            "Check the address, its path prefix and any proxy."
        )

    def _json(
        self, path: str, payload: Json | None = None, timeout_s: float = CONTROL_TIMEOUT_S, asker: Asker = ANYONE
    ) -> Any:
        body = [] if payload is None else [json.dumps(payload).encode()]
        method = "POST" if body else "GET"
        reply = self._send(method, _with_query(path, asker.query), dict(asker.headers or {}), body, timeout_s)
        try:
            return json.loads(bytes(self._checked(reply)) or b"{}")
        except json.JSONDecodeError as error:
            raise self._not_triton(reply) from error

    def _content_headers(self, json_size: int | None) -> Json:
        if json_size is None:
            return {"Content-Type": "application/json"}
        return {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": json_size}

    def infer(self, request: Request) -> dict[str, Output]:
        body = bodies.write(request)
        headers = self._content_headers(len(body[0]) if len(body) > 1 else None)
        if request.headers:
            headers.update(request.headers)
        if request.compression:
            packer = zlib.compressobj(1, wbits=_WINDOW_BITS[request.compression])
            body = [*map(packer.compress, body), packer.flush()]
            headers["Content-Encoding"] = headers["Accept-Encoding"] = request.compression
        path = _with_query(f"{model_path(request.model, request.version)}/infer", request.query)
        reply = self._send("POST", path, headers, body, request.timeout_s)
        content, json_size = self._checked(reply), reply.headers.get(JSON_LENGTH)
        try:
            return bodies.read(content, int(json_size) if json_size else None)
        except (ValueError, LookupError, TypeError, struct.error) as error:
            raise self._not_triton(reply) from error

    def _object(self, path: str, key: str, timeout_s: float = CONTROL_TIMEOUT_S, asker: Asker = ANYONE) -> Json:
        found = self._json(path, None, timeout_s, asker)
        if not isinstance(found, dict) or key not in found:
            raise self._not_triton(Reply(200, {}, memoryview(json.dumps(found).encode())))
        return found

    def config(
        self, model: str, version: str = "", timeout_s: float = CONTROL_TIMEOUT_S, asker: Asker = ANYONE
    ) -> Json:
        return self._object(f"{model_path(model, version)}/config", "name", timeout_s, asker)

    def metadata(
        self, model: str, version: str = "", timeout_s: float = CONTROL_TIMEOUT_S, asker: Asker = ANYONE
    ) -> Json:
        return self._object(model_path(model, version), "inputs", timeout_s, asker)

    def server_metadata(self) -> Json:
        return self._object("/v2", "version")

    def ready(self, timeout_s: float = CONTROL_TIMEOUT_S) -> bool:
        return self._send("GET", "/v2/health/ready", {}, [], timeout_s).status == 200

    def statistics(self, timeout_s: float) -> list[Json]:
        return self._object("/v2/models/stats", "model_stats", timeout_s)["model_stats"]

    def trace_frequency(self, timeout_s: float) -> int:
        return int(self._object("/v2/trace/setting", "log_frequency", timeout_s)["log_frequency"])

    def set_trace_frequency(self, value: int) -> None:
        self._json("/v2/trace/setting", {"log_frequency": str(value)})

    def index(self) -> list[Json]:
        return self._json("/v2/repository/index", {})

    def load(self, model: str, config: str, files: Mapping[str, bytes], timeout_s: float) -> None:
        sent = {f"file:{path}": base64.b64encode(data).decode() for path, data in files.items()}
        self._json(f"{_repository_path(model)}/load", {"parameters": {"config": config, **sent}}, timeout_s)

    def unload(self, model: str, timeout_s: float) -> None:
        self._json(f"{_repository_path(model)}/unload", {}, timeout_s)

    def register_region(self, name: str, size: int) -> None:
        self._json(
            f"/v2/systemsharedmemory/region/{name}/register",
            {"key": f"/{name}", "offset": 0, "byte_size": size},
            timeout_s=5,
        )

    def unregister_region(self, name: str) -> None:
        self._json(f"/v2/systemsharedmemory/region/{name}/unregister", {}, timeout_s=2)


def _with_query(path: str, query: Mapping[str, Any] | None) -> str:
    return f"{path}?{urlencode(query, doseq=True)}" if query else path


def _repository_path(model: str) -> str:
    return model_path(model).replace("/v2/", "/v2/repository/", 1)


def _excerpt(body: memoryview) -> str:
    return repr(" ".join(str(body[:120], "utf-8", "replace").split()))
