"""`mlflow-triton publish`."""

from __future__ import annotations

from pathlib import Path

import click
import mlflow

from .. import flavor
from ..errors import InvalidInput, translated


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.option("--name", help="The registered model's name. Default: the folder's.")
@translated
def publish(folder: Path, name: str | None) -> None:
    """Put a Triton model folder, or each model of a repository, into the MLflow registry."""
    models = [folder]
    if folder.is_dir() and not flavor.is_model_folder(folder):
        models = [
            child for child in sorted(folder.iterdir()) if child.is_dir() and flavor.is_model_folder(child)
        ] or models
    if name and len(models) > 1:
        raise InvalidInput(f"{folder} holds {len(models)} models. Leave --name out, or publish one of them.")
    for model in models:
        registered = name or model.absolute().name
        with mlflow.start_run(run_name=f"publish {registered}"):
            logged = flavor.log_model(model, "triton", registered)
        click.echo(f"models:/{registered}/{logged.registered_model_version}")
