"""What our HTTP servers share: the gateway, sync's listener and the sidecar."""

from __future__ import annotations

import contextlib
import inspect
import socket
import threading
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI, Response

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


@contextlib.contextmanager
def in_background(application: FastAPI, address: str) -> Iterator[None]:
    """Serve it, with a /healthz, beside a program whose work is something else."""
    application.add_api_route("/healthz", lambda: Response("ok\n"))
    sock = open_socket(address)
    server = uvicorn.Server(
        uvicorn.Config(
            application, log_config=None, access_log=False, limit_concurrency=256, timeout_graceful_shutdown=2
        )
    )
    thread = threading.Thread(target=server.run, args=[[sock]], daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
