"""The `triton` flavor: a ready-made Triton model folder, stored as an MLflow model."""

from __future__ import annotations

import inspect
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from mlflow.models import Model

from .errors import AlreadyExists, InvalidInput, translated

FLAVOR_NAME = "triton"


def is_model_folder(folder: Path) -> bool:
    return (folder / "config.pbtxt").is_file() or any(
        child.is_dir() and child.name.isdigit() for child in folder.iterdir()
    )


def _checked(triton_model_path: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.abspath(triton_model_path))
    if not folder.is_dir() or not is_model_folder(folder):
        raise InvalidInput(f"{folder} is not a Triton model folder: it has no config.pbtxt and no version folder.")
    return folder


@translated
def save_model(
    triton_model_path: str | os.PathLike[str], path: str | os.PathLike[str], mlflow_model: Model | None = None
) -> None:
    """Save the Triton model folder `triton_model_path` as an MLflow model in `path`."""
    folder, destination = _checked(triton_model_path), Path(os.path.abspath(path))
    if destination.exists() and any(destination.iterdir()):
        raise AlreadyExists(f"{destination} already exists. Choose a new or empty folder.")
    if destination.resolve().is_relative_to(folder.resolve()):
        raise InvalidInput(f"{destination} lies inside the folder to be saved. Choose another place.")
    ours = shutil.ignore_patterns("__pycache__", "mlflow-releases", "mlflow-meta.json", "mlflow-pending.json")
    shutil.copytree(folder, destination / folder.name, ignore=ours)
    model = mlflow_model or Model()
    model.add_flavor(FLAVOR_NAME, data=folder.name)
    model.save(str(destination / "MLmodel"))


@translated
def log_model(
    triton_model_path: str | os.PathLike[str],
    artifact_path: str | None = None,
    registered_model_name: str | None = None,
    await_registration_for: int = 300,
    *,
    name: str | None = None,
) -> Any:
    """Log a Triton model folder to the active run, and register it if a name is given."""
    folder = _checked(triton_model_path)
    return Model.log(
        **named(name or artifact_path or "model"),
        flavor=sys.modules[__name__],
        triton_model_path=str(folder),
        registered_model_name=registered_model_name,
        await_registration_for=await_registration_for,
    )


def named(name: str) -> dict[str, str | None]:
    """The arguments that name a logged model: MLflow 3 renamed them."""
    modern = "name" in inspect.signature(Model.log).parameters
    return {"artifact_path": None, "name": name} if modern else {"artifact_path": name}
