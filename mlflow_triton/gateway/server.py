"""Running the gateway."""

from __future__ import annotations

import contextlib
import gc
import ipaddress
import logging

import uvicorn

from .. import cores, listening
from ..record import check_name
from ..session import Session
from .routes import MAX_REQUESTS, Gateway

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 75
"""Longer than a load balancer's usual 60 s, or that would send requests on connections which we are closing."""
DRAIN_S = 25
"""Within the 30 s that Kubernetes allows by default."""


def serve(target: str, address: str, model: str | None, max_body_bytes: int) -> None:
    """Answer until SIGTERM or SIGINT."""
    if model is not None:
        check_name(model, ours=False)
    with contextlib.closing(Session(target)) as session, listening.open_socket(address) as sock:
        host, port = sock.getsockname()[:2]
        if not session.settings.gateway_token and not ipaddress.ip_address(host).is_loopback:
            log.warning("Whoever can reach %s can call every model. Set MLFLOW_TRITON_GATEWAY_TOKEN.", host)
        session.server()  # for triton:/local, no request should wait for the start
        shown = f"[{host}]" if ":" in host else host
        log.info("The gateway to %s is at http://%s:%d. Its /docs page has the routes.", session.label, shown, port)
        for name in ("mlflow.pyfunc", "mlflow.models.utils"):  # they would log callers' data, and a line for each
            logging.getLogger(name).setLevel(logging.CRITICAL)
        config = uvicorn.Config(
            Gateway(session, model, max_body_bytes).application(),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            limit_concurrency=4 * MAX_REQUESTS,  # it counts idle connections too
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=DRAIN_S,
        )
        gc.freeze()  # else the collections that a large body causes walk every imported module
        cores.share_one()
        uvicorn.Server(config).run([sock])
