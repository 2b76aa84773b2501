"""What our two HTTP servers, sync's listener and the gateway, share."""

from __future__ import annotations

import inspect
import socket

from fastapi import FastAPI

from .errors import InvalidInput


def open_socket(address: str) -> socket.socket:
    """Without a host, it listens on loopback."""
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]") or "127.0.0.1", int(port)), family=family)
    except (OSError, ValueError, OverflowError) as error:
        raise InvalidInput(f"Cannot listen on {address!r}: {error}. Give a free HOST:PORT.") from error


def new_application() -> FastAPI:
    """It has no routes. Newer versions of FastAPI would report each request to any OpenTelemetry collector."""
    if "telemetry" not in inspect.signature(FastAPI).parameters:
        return FastAPI(openapi_url=None)
    return FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
