"""Model URIs: checking one, and pinning it to a fixed version."""

from __future__ import annotations

import os
from dataclasses import dataclass
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow
from mlflow.store.artifact.utils.models import _parse_model_uri, get_model_name_and_version
from mlflow.utils.uri import get_databricks_profile_uri_from_artifact_uri

from .. import progress
from ..errors import InvalidInput, NotFound
from .failures import MISSPELT, REGISTERED_FORMS, public, reading


@dataclass(frozen=True)
class Pinned:
    typed: str
    uri: str
    """The same model under a URI that an alias or a stage can no longer move."""
    registered_name: str | None = None
    version: str | None = None


def registry_of(uri: str) -> mlflow.MlflowClient:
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
        local = local_path(uri)
        return Pinned(typed, os.path.abspath(local) if local else uri)
    with reading(uri):
        _parse_model_uri(uri)
        registry = registry_of(uri)
    with reading(uri, lambda: NotFound):  # MLflow has no error code for a missing alias or an empty stage
        found = get_model_name_and_version(registry, uri)
    if len(found) == 1:  # the id of a logged model, which no alias can move
        return Pinned(typed, uri)
    name, version = found
    profile = urlsplit(uri).netloc
    prefix = f"models://{profile}" if profile else "models:"
    return Pinned(typed, f"{prefix}/{name}/{version}", name, str(version))


def look_up(uri: object, typed: str | None = None) -> Pinned:
    """`pin` as a step of a change, which the user is told of if the registry is slow."""
    with progress.step(f"Looking up {public(check_uri(uri))}"):
        return pin(uri, typed)


def no_model_at(uri: str) -> NotFound:
    return NotFound(f"There is no model at {public(uri)}. {REGISTERED_FORMS}")


def own_name(uri: str) -> str | None:
    """The name of the registered model or of the folder at a URI. The other kinds of URI hold no telling name."""
    if MISSPELT.fullmatch(uri):
        raise InvalidInput(f"{public(uri)} is not a model's URI. {REGISTERED_FORMS}")
    if uri.startswith("models:"):
        with reading(uri):
            return _parse_model_uri(uri).name
    local = local_path(uri)
    if local and not os.path.exists(local):
        raise no_model_at(uri)
    return local and os.path.basename(os.path.abspath(local))


def local_path(uri: str) -> str | None:
    scheme = urlsplit(uri).scheme
    if scheme == "file":
        return url2pathname(urlsplit(uri).path)
    return os.path.expanduser(uri) if len(scheme) < 2 or os.path.isdir(uri) else None
