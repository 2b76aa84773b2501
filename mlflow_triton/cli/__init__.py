"""`mlflow-triton`: the commands that `mlflow deployments` lacks."""

from __future__ import annotations

from typing import Any

import click
from mlflow.exceptions import MlflowException

from ..deployments import warn_of_rival_plugins
from ..runtime.redaction import printable
from . import predict, publish, releases, server, sync, transform


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except MlflowException as error:
            raise click.ClickException(printable(error.message)) from error


@click.group(cls=_Commands)
@click.version_option(package_name="mlflow-triton")
def main() -> None:
    """Serve MLflow models with Triton. `mlflow deployments` creates, updates and deletes them."""
    warn_of_rival_plugins()


for command in (
    server.server,
    publish.publish,
    transform.transform,
    sync.sync,
    sync.webhook,
    predict.predict,
    releases.status,
    releases.history,
    releases.rollback,
):
    main.add_command(command)
