"""`mlflow-triton` itself, with the list of its commands."""

from __future__ import annotations

import click

from .. import __version__
from . import (
    deploy,
    gateway,
    logs,
    predict,
    prune,
    publish,
    releases,
    rollout,
    server,
    sidecar,
    status,
    sync,
    transform,
)
from .base import Group


@click.group(
    cls=Group,
    commands=[
        deploy.deploy,
        deploy.delete,
        status.status,
        logs.logs,
        releases.history,
        releases.rollback,
        rollout.rollout,
        predict.predict,
        gateway.gateway,
        transform.transform,
        publish.publish,
        sync.sync,
        sync.webhook,
        prune.prune,
        sidecar.sidecar,
        server.server,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def main() -> None:
    """Serve MLflow models with NVIDIA's Triton Inference Server.

    \b
    To start, deploy a model to a server on this machine:
      mlflow-triton deploy models:/NAME/1 -t triton:/local
    """
