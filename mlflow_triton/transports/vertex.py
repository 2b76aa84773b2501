"""Triton behind a Vertex AI endpoint: every call is a rawPredict, redirected by a header."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..errors import Denied, InvalidInput, InvalidState
from ..settings import Settings
from .access import Access
from .addresses import Address, parse_address
from .connections import Pool, Reply
from .http import HttpTransport
from .protocol import Json

_BINARY = "application/vnd.vertex-ai-triton.binary+json;json-header-size="


class VertexTransport(HttpTransport):
    max_body_bytes = 1_500_000

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        host = settings.vertex_url or f"https://{address.host.split('/')[3]}-aiplatform.googleapis.com"
        self._pool = Pool(parse_address(host), dataclasses.replace(Access.to(address, settings), headers={}))
        self._credentials: Any = None

    def _token(self) -> str:
        try:
            import google.auth
            from google.auth.transport.requests import Request
        except ImportError as error:
            raise InvalidState("Vertex AI needs google-auth: install mlflow-triton[vertex].") from error
        try:
            if self._credentials is None:
                self._credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
            if not self._credentials.valid:
                self._credentials.refresh(Request())
        except google.auth.exceptions.GoogleAuthError as error:
            raise Denied(f"There are no valid Google credentials for {self.address}: {error}") from error
        return self._credentials.token

    def _content_headers(self, json_size: int | None) -> Json:
        return {"Content-Type": "application/json" if json_size is None else f"{_BINARY}{json_size}"}

    def _send(self, method: str, path: str, headers: Json, body: list[Any], timeout_s: float) -> Reply:
        if "Content-Encoding" in headers:
            raise InvalidInput("Triton's front end for Vertex AI does not decompress requests. Leave compression out.")
        if path.startswith("/v2/repository/"):
            raise InvalidState(f"{self.address} can only predict. Deploy to it with Vertex AI's own tools.")
        route, mark, query = path[1:].partition("?")
        headers = {**headers, "Authorization": f"Bearer {self._token()}", "X-Vertex-Ai-Triton-Redirect": route}
        return super()._send("POST", f"/v1/{self.address.host}:rawPredict{mark}{query}", headers, body, timeout_s)
