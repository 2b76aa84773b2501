"""`mlflow-triton sidecar`."""

from __future__ import annotations

import click

from .base import Command
from .common import stop_on_signal, target_option


@click.command(cls=Command)
@click.option("--peers", metavar="ADDRESS", required=True, help="The ready replicas, such as dns://triton-ready:8000.")
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:8003", show_default=True, help="Where to listen.")
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 1e6),
    metavar="SECONDS",
    default=10,
    show_default=True,
    help="How often to read the repository.",
)
@click.option(
    "--patience",
    type=click.FloatRange(0, 1e6),
    metavar="SECONDS",
    default=300,
    show_default=True,
    help="How long to wait for a model that no peer serves.",
)
@target_option
def sidecar(peers: str, listen: str, interval: float, patience: float, target: str) -> None:
    """Keep one replica at what the repository has committed.

    It runs beside that replica, and answers its readiness probe at /ready. It only reads the repository. Each hour, it
    prunes the cache.
    """
    from ..sidecar import serve

    serve(target, peers, listen, interval, patience, stop_on_signal())
