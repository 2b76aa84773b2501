"""The headers and certificates with which a client reaches one address."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InvalidInput
from ..settings import Settings
from .protocol import Address

KEY_HEADER = "mlflow-triton-key"
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")


@dataclass(frozen=True)
class Access:
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_cert: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None

    @classmethod
    def to(cls, address: Address, settings: Settings | None, key_header: str = KEY_HEADER) -> Access:
        """Without settings, no credentials are sent."""
        if settings is None:
            return cls()
        headers = dict(settings.headers)
        login = settings.username and f"{settings.username}:{settings.password or ''}"
        if address.login and not _has_passed_login(settings):
            login = address.login
        if settings.token:
            headers["Authorization"] = f"Bearer {settings.token}"
        elif login:
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        if address.key:
            headers[key_header] = address.key
        for name in ("ca_cert", "client_cert", "client_key"):
            path = getattr(settings, name)
            if path and not path.is_file():
                raise InvalidInput(
                    f"{Settings.variable(name)} must be the path of a PEM file, and no such file exists."
                )
        return cls(check_headers(headers), settings.ca_cert, settings.client_cert, settings.client_key)


def _has_passed_login(settings: Settings) -> bool:
    passed = settings.model_dump(include={"username", "headers"}, exclude_unset=True)
    return bool(passed.get("username")) or "authorization" in map(str.lower, passed.get("headers", {}))


def check_headers(headers: Mapping[str, object]) -> dict[str, str]:
    for position, (name, value) in enumerate(headers.items(), 1):
        if not (_HEADER_NAME.fullmatch(str(name)) and _HEADER_VALUE.fullmatch(str(value))):
            raise InvalidInput(f"Header {position} has a line break or another character that HTTP forbids.")
        if str(name).lower() in ("content-length", "transfer-encoding", "inference-header-content-length"):
            raise InvalidInput(f"The header {name} is set from the body, and cannot be given.")
    return {str(name): str(value) for name, value in headers.items()}
