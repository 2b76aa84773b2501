"""A model's tracing. Left alone, MLflow writes traces to a new database in the server's working folder."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import mlflow
from packaging.version import Version

from ..constants import TRACKING_URI
from . import destinations
from .destinations import public

RETRY_S = 5
_OTLP = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_FIRST_IN_BACKGROUND = (3, 2)  # earlier versions call the tracking server at the start of each trace
_MAX_CLIENT_ID_CHARS = 50  # MLflow's column. A longer one would lose the trace
_MAX_TAG_CHARS = 250
T = TypeVar("T")


class Tracing:
    """Make it before the model loads, and start it after. No fault of tracing may hold up a load or a request."""

    def __init__(self, manifest: dict[str, Any], deployment: str, release: str) -> None:
        self.is_on = False
        self._tags = {"mlflow_triton.deployment": deployment, "mlflow_triton.release": release}
        self._names_server = TRACKING_URI in {*manifest["env_vars"], *manifest["secrets"]}
        self._problem = destinations.choose(manifest)
        self._outage = ""
        self._is_supported = hasattr(mlflow, "flush_trace_async_logging")  # MLflow 2.17
        self._began_on = self._is_supported and self._has_destination() and self._reaches_it()
        if self._is_supported and not self._began_on:
            mlflow.tracing.disable()

    def untraced(self, checks: Callable[[], T]) -> T:
        """Their calls are no traffic."""
        return mlflow.tracing.provider.trace_disabled(checks)() if self._began_on else checks()

    def start(self) -> None:
        """The model's own code may have named a tracking server by now."""
        self.is_on = self._is_supported and self._has_destination()
        if not self.is_on:
            if self._is_supported:
                mlflow.tracing.disable()
            return
        self._tag_new_traces()
        if self._outage or not (self._began_on or self._reaches_it()):
            mlflow.tracing.disable()
            threading.Thread(target=self._enable_once_reached, daemon=True).start()
        elif not self._began_on:
            self._enable()
        if Version(mlflow.__version__).release < _FIRST_IN_BACKGROUND and _is_remote():
            os.environ.update({**destinations.IMPATIENT, **os.environ})

    def _enable(self) -> None:
        if problem := destinations.problem_of(mlflow.tracing.enable):
            self.is_on, self._problem = False, problem

    def _enable_once_reached(self) -> None:
        while destinations.problem_of(destinations.open_experiment):
            time.sleep(RETRY_S)
        self._outage = ""
        self._enable()

    def _has_destination(self) -> bool:
        if not mlflow.is_tracking_uri_set():
            return any(map(os.environ.get, _OTLP))
        if destinations.lacks_driver(mlflow.get_tracking_uri()):
            self._problem = public(f"Traces cannot go to {mlflow.get_tracking_uri()}: {destinations.NO_DRIVER}")
            return False
        return True

    def _reaches_it(self) -> bool:
        """Most models make no traces, so a file is left for the first trace to open, and so is Triton's own default."""
        if _is_remote() and (self._names_server or destinations.experiment()):
            problem = destinations.probe(destinations.open_experiment)
            self._outage = problem and f"Traces are lost until the worker can open their experiment: {problem}"
        return not self._outage

    def report(self) -> dict[str, Any]:
        uri = public(mlflow.get_tracking_uri()) if mlflow.is_tracking_uri_set() else "the OTLP collector"
        problem = ". ".join(filter(None, [self._problem.rstrip("."), self._outage]))
        return {"to": uri if self.is_on else None, "experiment": public(destinations.experiment()), "problem": problem}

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


def _is_remote() -> bool:
    return mlflow.is_tracking_uri_set() and destinations.is_remote(mlflow.get_tracking_uri())
