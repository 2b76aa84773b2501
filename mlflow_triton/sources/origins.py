"""The tracking server and the experiment that a model came from."""

from __future__ import annotations

import contextlib
import os
from urllib.parse import urlsplit

import mlflow
from mlflow.exceptions import MlflowException

from .downloads import Source
from .uris import registry_of

_DEFAULT_EXPERIMENT = "0"


def origin_of(source: Source) -> dict[str, str] | None:
    """None for a folder or a bucket. The URI has no login, since it is stored."""
    if not source.pinned.uri.startswith(("models:", "runs:")):
        return None
    return {"tracking_uri": _for_a_server(mlflow.get_tracking_uri()), "experiment_id": _experiment_of(source)}


def _for_a_server(uri: str) -> str:
    scheme = urlsplit(uri).scheme
    if scheme == "sqlite":
        return f"sqlite:///{os.path.abspath(uri.removeprefix('sqlite:///'))}"
    if scheme == "file" or uri == "databricks":
        return uri
    if not scheme:
        return os.path.abspath(uri)
    return f"{scheme}://{uri.partition('://')[2].rpartition('@')[2].partition('?')[0]}"


def _experiment_of(source: Source) -> str:
    """A model that was copied from another server names a run that this one lacks."""
    client, pinned = mlflow.MlflowClient(), source.pinned
    if (model_id := source.mlmodel.get("model_id")) and hasattr(client, "get_logged_model"):
        with contextlib.suppress(MlflowException):
            return client.get_logged_model(model_id).experiment_id
    with contextlib.suppress(MlflowException):
        run_id = source.mlmodel.get("run_id")
        if pinned.version:
            run_id = registry_of(pinned.uri).get_model_version(pinned.registered_name, pinned.version).run_id or run_id
        elif pinned.uri.startswith("runs:"):
            run_id = urlsplit(pinned.uri).path.split("/")[1]
        if run_id:
            return client.get_run(run_id).info.experiment_id
    return _DEFAULT_EXPERIMENT
