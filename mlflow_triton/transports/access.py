"""The headers and certificates with which a client reaches one address."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import InvalidInput
from ..settings import Settings
from .addresses import Address

KEY_HEADER = "mlflow-triton-key"
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")


@dataclass(frozen=True)
class Access:
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_cert: str | None = None
    client_cert: str | None = None
    client_key: str | None = None

    @classmethod
    def to(cls, address: Address, settings: Settings) -> Access:
        headers = dict(settings.headers)
        login = address.login or (settings.username and f"{settings.username}:{settings.password or ''}")
        if settings.token:
            headers["Authorization"] = f"Bearer {settings.token}"
        elif login:
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        if address.key:
            headers[f"triton-grpc-protocol-{KEY_HEADER}" if address.scheme == "grpc" else KEY_HEADER] = address.key
        files = [_pem_file(settings, name) for name in ("ca_cert", "client_cert", "client_key")]
        return cls(check_headers(headers), *files)


def _pem_file(settings: Settings, name: str) -> str | None:
    path = getattr(settings, name)
    if path and not os.path.isfile(path):
        raise InvalidInput(f"{Settings.variable(name)} must be the path of a PEM file, and no such file exists.")
    return path and str(path)


def check_headers(headers: Mapping[str, object]) -> dict[str, str]:
    for position, (name, value) in enumerate(headers.items(), 1):
        if not (_HEADER_NAME.fullmatch(str(name)) and _HEADER_VALUE.fullmatch(str(value))):
            raise InvalidInput(f"Header {position} has a line break or another character that HTTP forbids.")
        if str(name).lower() in ("content-length", "transfer-encoding", "inference-header-content-length"):
            raise InvalidInput(f"The header {name} is set from the body, and cannot be given.")
    return {str(name): str(value) for name, value in headers.items()}
