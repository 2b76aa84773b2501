"""`mlflow-triton gateway`."""

from __future__ import annotations

import click

from .base import Command
from .common import target_option


@click.command(cls=Command)
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:5000", show_default=True, help="Where to listen.")
@click.option("--model", metavar="NAME", help="The deployment that answers at /invocations.")
@click.option("--max-body-mb", type=click.IntRange(1, 2047), default=128, show_default=True, help="The largest body.")
@target_option
def gateway(listen: str, model: str | None, max_body_mb: int, target: str) -> None:
    """Take MLflow's, MLServer's and OpenAI's requests.

    The gateway passes them on to the deployments, and can change none. If MLFLOW_TRITON_GATEWAY_TOKEN is set, callers
    must send it as a bearer token.
    """
    from ..gateway import serve

    serve(target, listen, model, max_body_mb << 20)
