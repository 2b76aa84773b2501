"""Model URIs: pinning one to a fixed version, and getting its files."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow
import requests
import yaml
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository
from mlflow.store.artifact.utils.models import _parse_model_uri, get_model_name_and_version
from mlflow.utils.uri import get_databricks_profile_uri_from_artifact_uri

from . import progress, settings
from .errors import Denied, InvalidInput, NotFound, TritonError, Unavailable
from .runtime.redaction import redact

ABANDONED_AFTER_S = 7 * 86400
MAX_FILES = 200_000
MAX_DEPTH = 64
MAX_MLMODEL_BYTES = 16 << 20
_BUSY = ("TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED", "DEADLINE_EXCEEDED")
_UNREACHABLE = (
    ConnectionError,
    TimeoutError,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.RetryError,
)


@dataclass(frozen=True)
class Pinned:
    typed: str
    uri: str
    """The same model under a URI that an alias or a stage can no longer move."""
    registered_name: str | None = None
    version: str | None = None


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


def public(uri: str) -> str:
    """A URI without the password or the signed query that it may carry."""
    return redact(uri.partition("?")[0] if "://" in uri else uri)


@contextlib.contextmanager
def _reading(uri: str, otherwise: Callable[[], type[TritonError]] = lambda: InvalidInput) -> Iterator[None]:
    """`otherwise` gives the class of an error whose type and code say nothing. Its text can be a user's."""
    callers = sys.exc_info()[1]
    try:
        yield
    except TritonError:
        raise
    except Exception as error:
        kind, text = _kind_of(error, callers) or otherwise(), str(error).replace(uri, public(uri))
        raise kind(f"Could not read the model {public(uri)}: {text} Check the URI and MLFLOW_TRACKING_URI.") from error


def _kind_of(error: BaseException | None, callers: BaseException | None) -> type[TritonError] | None:
    """By the first error in the chain that says anything: MLflow wraps those of its HTTP library.

    The chain goes on into the error that our caller was handling, if there is one.
    """
    while error is not None and error is not callers:
        code = getattr(error, "error_code", None)
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", 0)
        if isinstance(response, dict):  # boto3's
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code in ("PERMISSION_DENIED", "UNAUTHENTICATED") or status in (401, 403):
            return Denied
        if code == "RESOURCE_DOES_NOT_EXIST" or status == 404 or isinstance(error, FileNotFoundError):
            return NotFound
        if code in _BUSY or status == 429 or status >= 500 or isinstance(error, _UNREACHABLE):
            return Unavailable
        if isinstance(error, OSError):
            return Denied if isinstance(error, PermissionError) else TritonError
        error = error.__cause__ or error.__context__
    return None


def registry_of(uri: str) -> Any:
    return mlflow.MlflowClient(registry_uri=get_databricks_profile_uri_from_artifact_uri(uri))


def check_uri(uri: object) -> str:
    if not isinstance(uri, (str, os.PathLike)) or not os.fspath(uri).strip():
        raise InvalidInput("A model URI is needed, such as models:/NAME@ALIAS, runs:/ID/model or a folder.")
    return os.fspath(uri)


def pin(uri: object, typed: str | None = None) -> Pinned:
    """`typed` is how the user once wrote the URI, if this is one that was resolved then."""
    uri = check_uri(uri)
    typed = typed or uri
    if not uri.startswith("models:"):
        local = _local_path(uri)
        return Pinned(typed, os.path.abspath(local) if local else uri)
    with _reading(uri):
        _parse_model_uri(uri)
        registry = registry_of(uri)
    with _reading(uri, lambda: NotFound):  # MLflow has no error code for a missing alias or an empty stage
        found = get_model_name_and_version(registry, uri)
    if len(found) == 1:
        return Pinned(typed, uri)
    name, version = found
    profile = urlsplit(uri).netloc
    return Pinned(typed, f"models:{'//' + profile if profile else ''}/{name}/{version}", name, str(version))


def own_name(uri: str) -> str | None:
    """The name of the registered model or of the folder at a URI. The other kinds of URI hold no telling name."""
    if uri.startswith("models:"):
        with _reading(uri):
            return _parse_model_uri(uri).name
    local = _local_path(uri)
    return local and os.path.basename(os.path.abspath(local))


def _local_path(uri: str) -> str | None:
    scheme = urlsplit(uri).scheme
    if scheme == "file":
        return url2pathname(urlsplit(uri).path)
    return os.path.expanduser(uri) if len(scheme) < 2 or os.path.isdir(uri) else None


def stored_locally(pinned: Pinned) -> str | None:
    """The model's folder, if it is on this disk. Reading it there saves a copy and shows its symlinks."""
    with _reading(pinned.typed):
        return _stored_locally(pinned)


def _stored_locally(pinned: Pinned) -> str | None:
    uri = pinned.uri
    if uri.startswith("models:") and mlflow.get_registry_uri().startswith(("databricks", "uc:")):
        return None
    if pinned.version:
        uri = registry_of(uri).get_model_version_download_uri(pinned.registered_name, pinned.version)
    if uri.startswith("models:") and hasattr(mlflow, "get_logged_model") and uri.count("/") == 1:
        uri = mlflow.get_logged_model(uri.removeprefix("models:/")).artifact_location
    elif uri.startswith("runs:"):
        uri = RunsArtifactRepository.get_underlying_uri(uri)
    path = _local_path(uri)
    return path if path and (uri == pinned.uri or os.path.isfile(os.path.join(path, "MLmodel"))) else None


@contextlib.contextmanager
def fetch(pinned: Pinned) -> Iterator[Source]:
    with scratch_folder() as scratch:
        folder = stored_locally(pinned) or _download(pinned, scratch / "download")
        path = Path(folder).resolve()
        if not path.exists():
            raise NotFound(f"There is no model at {public(pinned.typed)}.")
        yield Source(pinned, path, _read_mlmodel(path, public(pinned.typed)), walk(path), scratch)


def _download(pinned: Pinned, folder: Path) -> str:
    def by_listing() -> type[TritonError]:
        """MLflow reports the files that failed to download only as text."""
        failed = sys.exc_info()[1]
        try:
            return Unavailable if mlflow.artifacts.list_artifacts(pinned.uri) else NotFound
        except Exception as error:
            return _kind_of(error, failed) or InvalidInput

    def downloaded() -> str:
        with contextlib.suppress(OSError):  # MLflow renames files as it goes
            return f"received {sum(path.stat().st_size for path in folder.rglob('*')) / 1e6:,.0f} MB"
        return "received more"

    with _reading(pinned.typed, by_listing), progress.step(f"Downloading {public(pinned.uri)}", downloaded):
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
    with tempfile.TemporaryDirectory(dir=downloads) as folder:
        yield Path(folder)


def _read_mlmodel(folder: Path, shown: str) -> dict[str, Any]:
    file = folder / "MLmodel"
    if not file.is_file():
        raise InvalidInput(
            f"{shown} is not an MLflow model: it has no MLmodel file. For a Triton model folder, run "
            "`mlflow-triton publish` first."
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


def walk(root: Path) -> dict[str, Path]:
    """Every file under `root`, and every empty folder as "name/". Symlinks must stay inside it."""
    found: dict[str, Path] = {}

    def visit(folder: Path, prefix: str) -> None:
        if prefix.count("/") > MAX_DEPTH or len(found) > MAX_FILES:
            raise InvalidInput(f"The model has over {MAX_FILES:,} files, or folders over {MAX_DEPTH} deep.")
        children = sorted(child for child in folder.iterdir() if child.name != "__pycache__")
        if prefix and not children:
            found[prefix] = folder
        for child in children:
            name, real = prefix + child.name, Path(os.path.realpath(child))
            if not real.is_relative_to(root) or folder.is_relative_to(real):
                raise InvalidInput(
                    f"The model's {name} is a link that leads out of it, or in a circle. Copy the file in."
                )
            if real.is_dir():
                visit(real, f"{name}/")
            elif real.is_file():
                found[name] = real
            else:
                raise InvalidInput(f"The model's {name} is neither a file nor a folder.")

    visit(root, "")
    return found


def digest(files: Mapping[str, Path | bytes]) -> str:
    total = hashlib.sha256()
    for name, path in sorted(files.items()):
        if name.endswith("/") or name == "registered_model_meta":  # MLflow adds that one as it downloads
            continue
        size = len(path) if isinstance(path, bytes) else path.stat().st_size
        total.update(os.fsencode(f"{name}\0{size}\0"))
        with io.BytesIO(path) if isinstance(path, bytes) else path.open("rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
    return f"sha256:{total.hexdigest()}"


def logged_beside(source: Source) -> dict[str, Path]:
    """The config and label files that MLflow 3 put on the model's run instead of in the model."""
    run_id, model_id = source.mlmodel.get("run_id"), source.mlmodel.get("model_id")
    if not (run_id and model_id and source.pinned.uri.startswith(("models:", "runs:"))):
        return {}
    with _reading(source.pinned.typed):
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
