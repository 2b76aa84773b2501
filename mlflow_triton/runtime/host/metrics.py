"""A release's series on Triton's metrics port. docs/monitoring.md lists them.

Each change of a series is a round trip to Triton's main process, which costs a fifth of a quick request. So counts are
added in bulk. A histogram takes one value at a time, so at a high rate it gets a sample.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from .jobs import OUTCOMES
from .sampling import Sampler

_SECONDS = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300]
_ROWS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096, 16384, 65536]
_TOTALS = {
    "worker_restarts_total": "Workers that were started in place of a lost one",
    "request_log_written_total": "Requests that were written to the request log",
    "request_log_dropped_total": "Requests that the request log had to drop",
}
_GAUGES = {
    "ready": "The share of the instances that can answer",
    "memory_bytes": "The resident memory of all the release's processes",
    "heartbeat_timestamp_seconds": "When Triton's Python process last showed that it lives",
}


class Metrics:
    def __init__(self, labels: dict[str, str]) -> None:
        self._labels = labels
        self._families: list[Any] = []
        requests = self._family("requests_total", "Requests by their outcome", "COUNTER")
        self._requests = {each: requests.Metric(labels={**labels, "outcome": each}) for each in OUTCOMES}
        self._totals = {name: self._series(name, text, "COUNTER") for name, text in _TOTALS.items()}
        self._counted = dict.fromkeys(_TOTALS, 0)
        self._gauges = {name: self._series(name, text, "GAUGE") for name, text in _GAUGES.items()}
        self._seconds = self._histogram("request_seconds", "The time that a request takes", _SECONDS)
        self._rows = self._histogram("batch_rows", "The rows in one call of the model", _ROWS)

    def add(self, outcomes: Mapping[str, int], seconds: Mapping[float, int], batch_rows: Mapping[Any, int]) -> None:
        """Each maps a value to how often it has occurred."""
        for outcome, count in outcomes.items():
            self._requests[outcome].increment(count)
        self._seconds.observe(seconds)
        self._rows.observe(batch_rows)

    def raise_totals(self, **totals: int) -> None:
        """Takes this instance's own totals. A series holds the sum of all."""
        for name, total in totals.items():
            if total > self._counted[name]:
                self._totals[name].increment(total - self._counted[name])
                self._counted[name] = total

    def set(self, **values: float) -> None:
        for name, value in values.items():
            self._gauges[name].set(value)

    def remove(self) -> None:
        """Only for the last process that has these series. Triton would crash at another's next use of one."""
        while self._families:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._families.pop()))

    def _family(self, name: str, text: str, kind: str) -> Any:
        family = pb_utils.MetricFamily(
            name=f"mlflow_triton_{name}", description=text, kind=getattr(pb_utils.MetricFamily, kind)
        )
        # Freeing a family removes its series for all processes, so even our exit must not free it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(family))
        self._families.append(family)
        return family

    def _series(self, name: str, text: str, kind: str) -> Any:
        return self._family(name, text, kind).Metric(labels=self._labels)

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> _Histogram:
        if not hasattr(pb_utils.MetricFamily, "HISTOGRAM"):  # before NVIDIA's container 24.08
            return _Histogram(None)
        return _Histogram(self._family(name, text, "HISTOGRAM").Metric(labels=self._labels, buckets=buckets))


class _Histogram:
    def __init__(self, series: Any) -> None:
        self._series = series
        self._sampler = Sampler()

    def observe(self, counts: Mapping[float, int]) -> None:
        for value in self._sampler.pick(counts, time.monotonic()) if self._series else ():
            self._series.observe(value)
