"""Where a model's traces go. Left alone, MLflow writes them to a new database in the server's working folder."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import mlflow
from mlflow.exceptions import MlflowException

from .. import secrets
from ..errors import headline
from ..redaction import redact

URI = "MLFLOW_TRACKING_URI"
EXPERIMENT_ID = "MLFLOW_EXPERIMENT_ID"
EXPERIMENT_NAME = "MLFLOW_EXPERIMENT_NAME"
_CREDENTIALS = {f"MLFLOW_TRACKING_{each}" for each in ("TOKEN", "USERNAME", "PASSWORD", "CLIENT_CERT_PATH")}
_OTLP = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
PROBE_TIMEOUT_S = 5
_MAX_PROBLEM_CHARS = 300
_MAX_CLIENT_ID_CHARS = 50  # MLflow's column. A longer one would lose the trace
_MAX_TAG_CHARS = 250
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_NO_DRIVER = "the model's environment has only mlflow-skinny, which opens no database"
T = TypeVar("T")


class Tracing:
    """Make it before the model loads, and start it after. MLflow opens the destination only for the first trace."""

    def __init__(self, manifest: dict[str, Any], deployment: str, release: str) -> None:
        self.is_on = False
        self._tags = {"mlflow_triton.deployment": deployment, "mlflow_triton.release": release}
        self._problem = choose_destination(manifest)
        self._is_supported = hasattr(mlflow, "flush_trace_async_logging")  # MLflow 2.17
        self._began_on = self._is_supported and self._has_destination()
        if self._is_supported and not self._began_on:
            mlflow.tracing.disable()

    def untraced(self, checks: Callable[[], T]) -> T:
        """Their calls are no traffic."""
        return mlflow.tracing.provider.trace_disabled(checks)() if self._began_on else checks()

    def start(self) -> None:
        """The model's own code may have named a tracking server by now."""
        self.is_on = self._is_supported and self._has_destination()
        if self.is_on:
            self._tag_new_traces()
            if not self._began_on:
                self._enable()
        elif self._is_supported:
            mlflow.tracing.disable()

    def _enable(self) -> None:
        """No fault of tracing may keep a model from loading."""
        try:
            mlflow.tracing.enable()
        except MlflowException as error:
            self.is_on, self._problem = False, _problem_of(error)

    def _has_destination(self) -> bool:
        if not mlflow.is_tracking_uri_set():
            return any(map(os.environ.get, _OTLP))
        if _lacks_driver(mlflow.get_tracking_uri()):
            self._problem = _public(f"Traces cannot go to {mlflow.get_tracking_uri()}: {_NO_DRIVER}")
            return False
        return True

    def report(self) -> dict[str, Any]:
        uri = _public(mlflow.get_tracking_uri()) if mlflow.is_tracking_uri_set() else "the OTLP collector"
        experiment = os.environ.get(EXPERIMENT_NAME) or os.environ.get(EXPERIMENT_ID, "")
        return {"to": uri if self.is_on else None, "experiment": _public(experiment), "problem": self._problem}

    def flush(self) -> None:
        if self.is_on:
            mlflow.flush_trace_async_logging()

    def _tag_new_traces(self) -> None:
        """Only the latest versions of MLflow have a public way to tag a trace that the model starts."""
        from mlflow.pyfunc.context import get_prediction_context
        from mlflow.tracing.trace_manager import InMemoryTraceManager

        manager = InMemoryTraceManager.get_instance()
        register = manager.register_trace

        def register_tagged(*arguments: Any, **named: Any) -> Any:
            info = named["trace_info"] if "trace_info" in named else arguments[1]
            info.tags.update(self._tags)
            if request_id := getattr(get_prediction_context(), "request_id", None):
                info.tags["mlflow_triton.request_id"] = request_id
                info.client_request_id = getattr(info, "client_request_id", None) or request_id[:_MAX_CLIENT_ID_CHARS]
            return register(*arguments, **named)

        manager.register_trace = register_tagged


@contextlib.contextmanager
def of_requests(ids: list[str]) -> Iterator[None]:
    """MLflow hands this context on to the threads that its own flavors start."""
    from mlflow.pyfunc.context import Context, set_prediction_context

    with set_prediction_context(Context(request_id=",".join(ids)[:_MAX_TAG_CHARS])):
        yield


def choose_destination(manifest: dict[str, Any]) -> str:
    """Set MLflow's variables, unless the deployment has. Returns why the model's own tracking server is not used."""
    named = {*manifest["env_vars"], *manifest["secrets"]}
    origin = manifest["origin"]
    if named & {EXPERIMENT_ID, EXPERIMENT_NAME}:
        for variable in {EXPERIMENT_ID, EXPERIMENT_NAME} - named:  # the server's own would contradict it
            os.environ.pop(variable, None)
    if origin is None or (URI in named and os.environ[URI] != origin["tracking_uri"]):
        return ""
    uri = origin["tracking_uri"]
    servers_own = os.environ.get(URI) or uri
    is_another = servers_own.rstrip("/") != uri.rstrip("/")
    if is_another and not named & _CREDENTIALS and any(map(os.environ.get, _CREDENTIALS)):
        return _public(f"The model came from {uri}, and the server's credentials are for {servers_own}")
    if is_another:
        for variable in _CREDENTIALS - named:
            os.environ.pop(variable, None)
    if problem := _why_unreachable(uri, origin["experiment_id"]):
        return _public(f"The server cannot reach {uri}, where the model came from: {problem}")
    if is_another and not named & _CREDENTIALS:  # the registry would follow the tracking server
        os.environ.setdefault("MLFLOW_REGISTRY_URI", servers_own)
    os.environ[URI] = uri
    if not named & {EXPERIMENT_ID, EXPERIMENT_NAME}:
        os.environ.pop(EXPERIMENT_NAME, None)
        os.environ[EXPERIMENT_ID] = origin["experiment_id"]
    return ""


def _public(text: str) -> str:
    return redact(secrets.hidden(text))


def _problem_of(error: Exception) -> str:
    return _public(headline(error))[:_MAX_PROBLEM_CHARS]


def _lacks_driver(uri: str) -> bool:
    return urlsplit(uri).scheme.partition("+")[0] in _DATABASES and not importlib.util.find_spec("alembic")


def _why_unreachable(uri: str, experiment_id: str) -> str:
    if _lacks_driver(uri):
        return _NO_DRIVER
    scheme = urlsplit(uri).scheme
    if scheme in ("", "file", "sqlite"):  # opening one that is missing would create it
        path = uri.removeprefix("sqlite:///").partition("?")[0] if scheme == "sqlite" else urlsplit(uri).path
        return "" if os.access(path, os.W_OK) else "it has no such file that it may write"
    patience = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": str(PROBE_TIMEOUT_S)}
    before = {name: os.environ[name] for name in patience if name in os.environ}
    os.environ.update(patience)
    try:
        mlflow.MlflowClient(uri).get_experiment(experiment_id)
    except Exception as error:
        return _problem_of(error)
    finally:
        for name in patience:
            del os.environ[name]
        os.environ.update(before)
    return ""
