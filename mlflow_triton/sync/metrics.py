"""What a running sync tells Prometheus."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from .reconcile import Result


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "mlflow_triton_sync", "registry": self.registry}
        self.passes = Counter("passes", "Passes over the file", ["outcome"], **own)
        self.changes = Counter("changes", "Changes made", ["action"], **own)
        self.webhooks = Counter("webhooks", "Webhooks received", ["outcome"], **own)
        self.in_step = Gauge("in_step", "Whether a deployment matches the file", ["deployment"], **own)
        self.file_valid = Gauge("file_valid", "Whether the file's last edit could be read", **own)
        self.last_pass = Gauge("last_pass_timestamp_seconds", "When a pass last reached its end", **own)

    def record(self, results: list[Result]) -> None:
        self.in_step.clear()
        for result in results:
            self.in_step.labels(result.name).set(result.in_step)
            if result.in_step and result.action != "none":
                self.changes.labels(result.action).inc()
        self.passes.labels("done").inc()
        self.last_pass.set_to_current_time()
