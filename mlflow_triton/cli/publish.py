"""`mlflow-triton publish`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import mlflow

from .. import flavor, sources
from ..errors import InvalidInput, translated
from ..layouts import saved_models, tf_serving
from ..text import one_line

_EXISTING = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("source", metavar="DIR", type=_EXISTING)
@click.option("--name", help="The registered model's name. Default: its folder's.")
@click.option("--batching-file", type=_EXISTING, help="TF Serving's batching parameters.")
@click.option(
    "--requirement", "requirements", multiple=True, help="For a SavedModel's worker. Default: tensorflow-cpu."
)
@translated
def publish(source: Path, name: str | None, batching_file: Path | None, requirements: tuple[str, ...]) -> None:
    """Register a Triton model folder, each model of a repository, or TF Serving's folders or model.tar.gz."""
    with sources.scratch_folder() as scratch:
        root = source.absolute()
        if source.is_file():
            root = scratch / (source.name.partition(".")[0] or "model")
            root.mkdir()
            tf_serving.unpack(source, root)
        served = tf_serving.find(root)
        folders = list(served) or _triton_folders(root)
        names = [name or folder.name for folder in folders]
        if len(set(names)) < len(names):
            raise InvalidInput(f"{source} holds {len(names)} models, which need a name each. Publish one at a time.")
        steps: list[tuple[str, Callable[[], Any]]] = []
        for folder, registered in zip(folders, names):
            if not served:
                steps.append((registered, functools.partial(flavor.log_model, folder, "triton", registered)))
            for version in served.get(folder, {}).values():
                saved_models.signature(version / "saved_model.pb")  # fail before any version is registered
                defaults = tf_serving.deployment_options(batching_file)
                steps.append(
                    (registered, functools.partial(tf_serving.log_model, version, registered, defaults, requirements))
                )
        for registered, log_model in steps:
            with mlflow.start_run(run_name=f"publish {registered}"):
                click.echo(one_line(f"models:/{registered}/{log_model().registered_model_version}"))


def _triton_folders(root: Path) -> list[Path]:
    if flavor.is_model_folder(root):
        return [root]
    return [child for child in sorted(root.iterdir()) if child.is_dir() and flavor.is_model_folder(child)] or [root]
