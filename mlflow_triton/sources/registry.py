"""Calls to the model registry, which must never hold a command or a pass of sync up for long."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import mlflow

from ..errors import Unavailable

T = TypeVar("T")

TIMEOUT_S = 15.0


def is_configured() -> bool:
    """Without a registry, MLflow would make an empty one in the working folder."""
    is_named = mlflow.is_tracking_uri_set() or bool(os.environ.get("MLFLOW_REGISTRY_URI"))
    return is_named or os.path.exists("mlflow.db") or os.path.exists("mlruns")


class Registry:
    def __init__(self, stop: threading.Event, timeout_s: float = TIMEOUT_S) -> None:
        self._stop = stop
        self._timeout_s = timeout_s
        self.outage: Unavailable | None = None
        """Once it is set, the pass makes no further call: each would wait as long."""

    def ask(self, call: Callable[[], T]) -> T:
        if self.outage:
            raise self.outage
        try:
            return self._bounded(call)
        except Unavailable as error:
            self.outage = error
            raise

    def _bounded(self, call: Callable[[], T]) -> T:
        """MLflow's own timeouts are set for the whole process, and add up to many minutes."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        deadline = time.monotonic() + self._timeout_s
        while not wait([future], 0.2).done:
            if self._stop.is_set():
                raise Unavailable("Sync stopped before the model registry answered.")
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"The model registry did not answer in {self._timeout_s:g} s. Check MLFLOW_TRACKING_URI."
                )
        return future.result()
