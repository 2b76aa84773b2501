"""Getting a pinned model's files onto the local disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import mlflow
import yaml
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository

from .. import progress, settings
from ..errors import InvalidInput, NotFound, TritonError, Unavailable
from .failures import class_of, public, reading
from .folders import walk
from .uris import Pinned, local_path, no_model_at, registry_of

ABANDONED_AFTER_S = 7 * 86400
IN_USE = ".in-use"
"""A download's folder has this file, which its process locks."""
MAX_MLMODEL_BYTES = 16 << 20


@dataclass(frozen=True)
class Source:
    """An MLflow model on the local disk."""

    pinned: Pinned
    path: Path
    mlmodel: dict[str, Any]
    files: dict[str, Path]
    scratch: Path

    @property
    def flavors(self) -> dict[str, Any]:
        return self.mlmodel["flavors"]

    def under(self, folder: str) -> dict[str, Path]:
        """The files in a folder that MLmodel names, by their paths inside it."""
        prefix = f"{self.inside(folder)}/".removeprefix("./")
        return {
            name[len(prefix) :]: path for name, path in self.files.items() if name.startswith(prefix) and name != prefix
        }

    def inside(self, relative: object) -> str:
        """A path that the model's own files name, which must not lead out of the model."""
        path = os.path.normpath(str(relative)).replace(os.sep, "/")
        if os.path.isabs(path) or path.split("/")[0] == "..":
            raise InvalidInput(f"The model names the path {relative!r}, which lies outside it.")
        return path


def stored_locally(pinned: Pinned) -> str | None:
    """The model's folder, if it is on this disk. Reading it there saves a copy and shows its symlinks."""
    uri = pinned.uri
    with reading(pinned.typed):
        if uri.startswith("models:") and mlflow.get_registry_uri().startswith(("databricks", "uc:")):
            return None
        if pinned.version:
            uri = registry_of(uri).get_model_version_download_uri(pinned.registered_name, pinned.version)
        if uri.startswith("models:") and hasattr(mlflow, "get_logged_model") and uri.count("/") == 1:
            uri = mlflow.get_logged_model(uri.removeprefix("models:/")).artifact_location
        elif uri.startswith("runs:"):
            uri = RunsArtifactRepository.get_underlying_uri(uri)
        path = local_path(uri)
        return path if path and (uri == pinned.uri or os.path.isfile(os.path.join(path, "MLmodel"))) else None


@contextlib.contextmanager
def fetch(pinned: Pinned) -> Iterator[Source]:
    with scratch_folder() as scratch:
        with progress.step(f"Finding the files of {public(pinned.uri)}"):
            folder = stored_locally(pinned)
        folder = folder or _download(pinned, scratch / "download")
        path = Path(folder).resolve()
        if not path.exists():
            raise no_model_at(pinned.typed)
        yield Source(pinned, path, _read_mlmodel(path, public(pinned.typed)), walk(path), scratch)


def _download(pinned: Pinned, folder: Path) -> str:
    def by_listing() -> type[TritonError]:
        """MLflow reports the files that failed to download only as text."""
        failed = sys.exc_info()[1]
        try:
            return Unavailable if mlflow.artifacts.list_artifacts(pinned.uri) else NotFound
        except Exception as error:
            return class_of(error, failed) or InvalidInput

    def downloaded() -> str:
        with contextlib.suppress(OSError):  # MLflow renames files as it goes
            return f"received {sum(path.stat().st_size for path in folder.rglob('*')) / 1e6:,.0f} MB"
        return "received more"

    with reading(pinned.typed, by_listing), progress.step(f"Downloading {public(pinned.uri)}", downloaded):
        folder.mkdir()
        return mlflow.artifacts.download_artifacts(pinned.uri, dst_path=str(folder))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    # Not the system's temporary folder, which is often in memory.
    downloads = settings.cache() / "downloads"
    downloads.mkdir(parents=True, exist_ok=True)
    for old in downloads.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > ABANDONED_AFTER_S:  # its process was killed
                shutil.rmtree(old)
    with (
        tempfile.TemporaryDirectory(dir=downloads) as folder,
        filelock.FileLock(Path(folder, IN_USE), thread_local=False),
    ):
        yield Path(folder)


def _read_mlmodel(folder: Path, shown: str) -> dict[str, Any]:
    file = folder / "MLmodel"
    if folder.name == file.name and folder.is_file():
        raise InvalidInput(f"{shown} is one file of a model. Give the folder that holds it.")
    if not file.is_file():
        raise InvalidInput(
            f"{shown} is not an MLflow model: it has no MLmodel file. For a Triton model folder, run "
            "`mlflow-triton publish` first. For an ONNX file, call mlflow.onnx.save_model."
        )
    if file.stat().st_size > MAX_MLMODEL_BYTES:
        raise InvalidInput(f"The MLmodel file of {shown} is larger than {MAX_MLMODEL_BYTES >> 20} MB.")
    try:
        mlmodel = yaml.safe_load(file.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidInput(f"The MLmodel file of {shown} is not valid YAML: {error}") from error
    if not isinstance(mlmodel, dict) or not isinstance(mlmodel.get("flavors"), dict):
        raise InvalidInput(f"The MLmodel file of {shown} lists no flavors.")
    return mlmodel


def logged_beside(source: Source) -> dict[str, Path]:
    """The config and label files that MLflow 3 put on the model's run instead of in the model."""
    run_id, model_id = source.mlmodel.get("run_id"), source.mlmodel.get("model_id")
    if not (run_id and model_id and source.pinned.uri.startswith(("models:", "runs:"))):
        return {}
    with reading(source.pinned.typed):
        try:
            client = mlflow.MlflowClient()
            name = client.get_logged_model(model_id).name
            artifacts = get_artifact_repository(client.get_run(run_id).info.artifact_uri)
        except (MlflowException, AttributeError) as error:
            # The run is gone, belongs to another server, or this is MLflow 2.
            if getattr(error, "error_code", "RESOURCE_DOES_NOT_EXIST") == "RESOURCE_DOES_NOT_EXIST":
                return {}
            raise
        folder = tempfile.mkdtemp(dir=source.scratch)
        return {
            Path(item.path).name: Path(artifacts.download_artifacts(item.path, folder))
            for item in artifacts.list_artifacts(name)
            if not item.is_dir and item.path.endswith((".txt", "/config.pbtxt"))
        }
