"""Which tracking server and experiment a model's traces go to, and whether the worker can reach them."""

from __future__ import annotations

import importlib.util
import os
import queue
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import mlflow

from .. import secrets
from ..constants import TRACKING_CREDENTIALS, TRACKING_URI
from ..errors import headline
from ..redaction import redact

EXPERIMENT_ID = "MLFLOW_EXPERIMENT_ID"
EXPERIMENT_NAME = "MLFLOW_EXPERIMENT_NAME"
PROBE_TIMEOUT_S = 5
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": str(PROBE_TIMEOUT_S)}
"""By default, MLflow tries a server that is down for four minutes."""
NO_DRIVER = "the model's environment has only mlflow-skinny, which opens no database"
_MAX_PROBLEM_CHARS = 300
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def choose(manifest: dict[str, Any]) -> str:
    """Set MLflow's variables, unless the deployment has. Returns why the model's own tracking server is not used."""
    named = {*manifest["env_vars"], *manifest["secrets"]}
    origin = manifest["origin"]
    if named & {EXPERIMENT_ID, EXPERIMENT_NAME}:
        for variable in {EXPERIMENT_ID, EXPERIMENT_NAME} - named:  # the server's own would contradict it
            os.environ.pop(variable, None)
    if origin is None or (TRACKING_URI in named and os.environ[TRACKING_URI] != origin["tracking_uri"]):
        return ""
    uri = origin["tracking_uri"]
    servers_own = os.environ.get(TRACKING_URI) or uri
    is_another = servers_own.rstrip("/") != uri.rstrip("/")
    has_credentials = bool(named & TRACKING_CREDENTIALS)
    if is_another and not has_credentials and any(map(os.environ.get, TRACKING_CREDENTIALS)):
        return public(f"The model came from {uri}, and the server's credentials are for {servers_own}")
    # During an outage, the origin's credentials must not go to another server.
    is_settled = is_remote(uri) and (has_credentials or TRACKING_URI in named)
    if not is_settled and (problem := _why_unreachable(uri, origin["experiment_id"])):
        return public(f"The server cannot reach {uri}, where the model came from: {problem}")
    if is_another and not has_credentials:  # the registry would follow the tracking server
        os.environ.setdefault("MLFLOW_REGISTRY_URI", servers_own)
    os.environ[TRACKING_URI] = uri
    if not named & {EXPERIMENT_ID, EXPERIMENT_NAME}:
        os.environ.pop(EXPERIMENT_NAME, None)
        os.environ[EXPERIMENT_ID] = origin["experiment_id"]
    return ""


def experiment() -> str:
    return os.environ.get(EXPERIMENT_NAME) or os.environ.get(EXPERIMENT_ID, "")


def open_experiment() -> None:
    """Until one is set, MLflow looks up the experiment that a variable names in the middle of each traced call."""
    if name := os.environ.get(EXPERIMENT_NAME):
        mlflow.set_experiment(name)
    elif number := os.environ.get(EXPERIMENT_ID):
        mlflow.set_experiment(experiment_id=number)
    else:
        mlflow.MlflowClient().search_experiments(max_results=1)


def is_remote(uri: str) -> bool:
    return urlsplit(uri).scheme not in ("", "file", "sqlite")


def lacks_driver(uri: str) -> bool:
    return urlsplit(uri).scheme.partition("+")[0] in _DATABASES and not importlib.util.find_spec("alembic")


def public(text: str) -> str:
    return redact(secrets.hidden(text))


def problem_of(action: Callable[[], object]) -> str:
    """Empty if it has worked."""
    try:
        action()
    except Exception as error:
        cause: BaseException = error
        while cause.__context__:  # four layers repeat the URL around "Connection refused"
            cause = cause.__context__
        return public(headline(cause if isinstance(cause, OSError) else error))[:_MAX_PROBLEM_CHARS]
    return ""


def probe(action: Callable[[], object]) -> str:
    """`problem_of`, with little patience. It runs on a thread, since no variable limits the tries at a database."""
    before = {name: os.environ[name] for name in IMPATIENT if name in os.environ}
    os.environ.update(IMPATIENT)
    outcome: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=lambda: outcome.put(problem_of(action)), daemon=True).start()
    try:
        return outcome.get(timeout=2 * PROBE_TIMEOUT_S)
    except queue.Empty:
        return f"it gave no answer in {2 * PROBE_TIMEOUT_S} s"
    finally:
        for name in IMPATIENT:
            del os.environ[name]
        os.environ.update(before)


def _why_unreachable(uri: str, experiment_id: str) -> str:
    if lacks_driver(uri):
        return NO_DRIVER
    if is_remote(uri):
        return probe(lambda: mlflow.MlflowClient(uri).get_experiment(experiment_id))
    path = uri.removeprefix("sqlite:///").partition("?")[0] if uri.startswith("sqlite:") else urlsplit(uri).path
    return "" if os.access(path, os.W_OK) else "it has no such file that it may write"  # opening would create it
