"""Triton behind a Vertex AI endpoint: every call is a rawPredict, which a header redirects to Triton's own route."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..errors import Denied, InvalidInput, InvalidState
from ..settings import Settings
from . import bodies, rest
from .access import Access
from .addresses import parse_address
from .connections import Pool, Reply
from .protocol import CONTROL_TIMEOUT_S, NO_EXTRAS, Address, CallExtras, Json, Output, Request

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class VertexTransport:
    max_body_bytes = 1_500_000

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        location = address.host.split("/")[3]
        gateway = parse_address(settings.vertex_url or f"https://{location}-aiplatform.googleapis.com")
        self._pool = Pool(gateway, dataclasses.replace(Access.to(address, settings), headers={}))
        self._key_file = settings.vertex_key
        self._credentials: Any = None

    def close(self) -> None:
        self._pool.close()

    def infer(self, request: Request) -> dict[str, Output]:
        if request.compression:
            raise InvalidInput("Triton's front end for Vertex AI does not decompress requests. Leave compression out.")
        body = bodies.write(request)
        headers = {"Content-Type": bodies.cloud_content_type("vertex-ai", body), **(request.headers or {})}
        route = f"{rest.model_path(request.model, request.version)}/infer"
        reply = self._send(route, body, CallExtras(request.timeout_s, headers, request.query))
        return rest.read_outputs(reply, self.address)

    def config(self, model: str, version: str = "", extras: CallExtras = NO_EXTRAS) -> Json:
        reply = self._send(f"{rest.model_path(model, version)}/config", [], extras)
        return rest.read_json(reply, self.address, "name")

    def metadata(self, model: str, version: str = "", extras: CallExtras = NO_EXTRAS) -> Json:
        return rest.read_json(self._send(rest.model_path(model, version), [], extras), self.address, "inputs")

    def ready(self, timeout_s: float = CONTROL_TIMEOUT_S) -> bool:
        return self._send("/health/ready", [], CallExtras(timeout_s)).status == 200

    def _send(self, route: str, body: list[Any], extras: CallExtras) -> Reply:
        ours = {"Authorization": f"Bearer {self._token()}", "X-Vertex-Ai-Triton-Redirect": f"v2{route}"}
        path = rest.with_query(f"/v1/{self.address.host}:rawPredict", extras.query)
        return self._pool.request("POST", path, {**(extras.headers or {}), **ours}, body, extras.timeout_s)

    def _token(self) -> str:
        try:
            import google.auth
            import google.auth.transport.requests
            from google.oauth2 import service_account
        except ImportError as error:
            raise InvalidState("Vertex AI needs google-auth: install mlflow-triton[vertex].") from error
        try:
            if self._credentials is None and self._key_file:
                self._credentials = service_account.Credentials.from_service_account_file(
                    self._key_file, scopes=_SCOPES
                )
            elif self._credentials is None:
                self._credentials, _ = google.auth.default(_SCOPES)
            if not self._credentials.valid:
                self._credentials.refresh(google.auth.transport.requests.Request())
        except (google.auth.exceptions.GoogleAuthError, OSError, ValueError) as error:
            raise Denied(f"There are no valid Google credentials for {self.address}: {error}") from error
        return self._credentials.token
