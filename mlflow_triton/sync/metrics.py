"""What a running sync tells Prometheus."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from .result import Result


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "mlflow_triton_sync", "registry": self.registry}
        self.passes = Counter("passes", "Passes over the file", ["outcome"], **common)
        self.changes = Counter("changes", "Changes made", ["action"], **common)
        self.webhooks = Counter("webhooks", "Webhooks received", ["outcome"], **common)
        self.in_step = Gauge("in_step", "Whether a deployment matches the file", ["deployment"], **common)
        self.file_valid = Gauge("file_valid", "Whether the file's last edit could be read", **common)
        self.last_pass = Gauge("last_pass_timestamp_seconds", "When a pass last reached its end", **common)

    def record(self, results: list[Result]) -> None:
        self.in_step.clear()
        for result in results:
            # A rollout can take hours, and must not set off an alert.
            self.in_step.labels(result.name).set(result.in_step or result.action == "rollout")
            if result.changed:
                self.changes.labels(result.action).inc()
        self.passes.labels("done").inc()
        self.last_pass.set_to_current_time()
