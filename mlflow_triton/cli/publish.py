"""`mlflow-triton publish`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .base import Command

_EXISTING = click.Path(exists=True, path_type=Path)


@click.command(cls=Command)
@click.argument("source", metavar="DIR", type=_EXISTING)
@click.option("--name", help="The registered model's name. Default: its folder's.")
@click.option("--batching-file", type=_EXISTING, help="TF Serving's batching parameters.")
@click.option(
    "--requirement", "requirements", multiple=True, help="For a SavedModel's worker. Default: tensorflow-cpu."
)
def publish(source: Path, name: str | None, batching_file: Path | None, requirements: tuple[str, ...]) -> None:
    """Register ready-made models with MLflow.

    DIR is a Triton model folder, a whole model repository, or TF Serving's folders or model.tar.gz.
    """
    import mlflow

    from .. import flavor, sources
    from ..errors import InvalidInput
    from ..layouts import saved_models, tf_serving
    from ..text import one_line

    with sources.scratch_folder() as scratch:
        root = source.absolute()
        if source.is_file():
            root = scratch / (source.name.partition(".")[0] or "model")
            root.mkdir()
            tf_serving.unpack(source, root)
        saved_versions = tf_serving.find(root)
        folders = list(saved_versions) or _triton_folders(root)
        names = [name or folder.name for folder in folders]
        if len(set(names)) < len(names):
            raise InvalidInput(f"{source} holds {len(names)} models, which need a name each. Publish one at a time.")
        # Every version is checked before the first is registered.
        steps: list[tuple[str, Callable[[], Any]]] = []
        for folder, model_name in zip(folders, names):
            if not saved_versions:
                steps.append((model_name, functools.partial(flavor.log_model, folder, "triton", model_name)))
            for version in saved_versions.get(folder, {}).values():
                saved_models.signature(version / "saved_model.pb")
                defaults = tf_serving.deployment_options(batching_file)
                log_version = functools.partial(tf_serving.log_model, version, model_name, defaults, requirements)
                steps.append((model_name, log_version))
        for model_name, log_model in steps:
            with mlflow.start_run(run_name=f"publish {model_name}"):
                click.echo(one_line(f"models:/{model_name}/{log_model().registered_model_version}"))


def _triton_folders(root: Path) -> list[Path]:
    from ..flavor import is_model_folder

    if is_model_folder(root):
        return [root]
    return [child for child in sorted(root.iterdir()) if child.is_dir() and is_model_folder(child)] or [root]
