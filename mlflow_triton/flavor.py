"""The `triton` flavor: a ready-made Triton model folder, stored as an MLflow model."""

from __future__ import annotations

import inspect
import os
import shutil
import sys
from pathlib import Path

from mlflow.models import Model
from mlflow.models.model import ModelInfo

from .errors import AlreadyExists, InvalidInput, translated
from .record import ARCHIVE, CONFIG, JOURNAL, RECORD

FLAVOR_NAME = "triton"


def is_model_folder(folder: Path) -> bool:
    """Tell whether a folder looks like one model of a Triton repository.

    Args:
        folder: A folder that exists.

    Returns:
        True if it has a config.pbtxt or a version folder, such as `1`.
    """
    return (folder / CONFIG).is_file() or any(child.is_dir() and child.name.isdigit() for child in folder.iterdir())


def _checked(triton_model_path: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.abspath(triton_model_path))
    if not folder.is_dir() or not is_model_folder(folder):
        raise InvalidInput(f"{folder} is not a Triton model folder: it has no config.pbtxt and no version folder.")
    return folder


@translated
def save_model(
    triton_model_path: str | os.PathLike[str], path: str | os.PathLike[str], mlflow_model: Model | None = None
) -> None:
    """Save a Triton model folder as an MLflow model on the local disk.

    Args:
        triton_model_path: One model's folder, with a config.pbtxt or version folders. If it is a deployment's
            folder, its record and its kept releases are left out.
        path: The folder to write. It must be new or empty.
        mlflow_model: The MLflow model to add the flavor to. The default is a new one.

    Raises:
        InvalidInput: `triton_model_path` is not a model folder, or `path` lies inside it.
        AlreadyExists: `path` is not empty.
    """
    folder = _checked(triton_model_path)
    destination = Path(os.path.abspath(path))
    if destination.exists() and any(destination.iterdir()):
        raise AlreadyExists(f"{destination} already exists. Choose a new or empty folder.")
    if destination.resolve().is_relative_to(folder.resolve()):
        raise InvalidInput(f"{destination} lies inside the folder to be saved. Choose another place.")
    ours = shutil.ignore_patterns("__pycache__", ARCHIVE, RECORD, JOURNAL)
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
) -> ModelInfo:
    """Log a Triton model folder to the active run, and register it if `registered_model_name` is given.

    Args:
        triton_model_path: One model's folder, with a config.pbtxt or version folders.
        artifact_path: The older spelling of `name`, which scripts for NVIDIA's plugin use.
        registered_model_name: The registered model that gets a new version. It is created if it does not exist.
        await_registration_for: The seconds to wait until the registry has the version ready.
        name: The model's name within the run. The default is `model`.

    Returns:
        MLflow's description of the logged model, with its `model_uri` and `registered_model_version`.

    Raises:
        InvalidInput: `triton_model_path` is not a model folder.
    """
    folder = _checked(triton_model_path)
    return Model.log(
        **named(name or artifact_path or "model"),
        flavor=sys.modules[__name__],
        triton_model_path=str(folder),
        registered_model_name=registered_model_name,
        await_registration_for=await_registration_for,
    )


def named(name: str) -> dict[str, str | None]:
    """Spell a logged model's name as the installed MLflow wants it. MLflow 3 renamed that argument.

    Args:
        name: The model's name within its run.

    Returns:
        Keyword arguments for any flavor's `log_model`.
    """
    modern = "name" in inspect.signature(Model.log).parameters
    return {"artifact_path": None, "name": name} if modern else {"artifact_path": name}
