"""The HTTP side of a running sync: MLflow's webhooks, /healthz and /metrics."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import prometheus_client
from fastapi import FastAPI, Request, Response

from .. import listening
from .metrics import Metrics
from .webhooks import is_authentic

MAX_BODY_BYTES = 1 << 20


def _application(secret: str | None, wake: Callable[[], None], metrics: Metrics) -> FastAPI:
    application = listening.new_application()

    @application.get("/metrics")
    def export_metrics() -> Response:
        return Response(prometheus_client.generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    def answer(status: int, outcome: str) -> Response:
        metrics.webhooks.labels(outcome).inc()
        return Response(f"{outcome}\n", status)

    @application.post("/{anywhere:path}")
    async def webhook(request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return answer(413, "too large")
        if not is_authentic(secret, request.headers, bytes(body)):
            return answer(401, "bad signature or timestamp")
        wake()  # the payload is never read: the next pass asks the registry itself
        return answer(202, "accepted")

    return application


def serving(
    address: str, secret: str | None, wake: Callable[[], None], metrics: Metrics
) -> contextlib.AbstractContextManager[None]:
    return listening.in_background(_application(secret, wake, metrics), address)
