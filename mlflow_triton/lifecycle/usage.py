"""A deployment's memory and traffic, for `mlflow-triton status`."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Mapping

from ..errors import TritonError
from ..layouts.base import EMBEDDED
from ..runtime.redaction import printable, redact
from ..transports.protocol import CONTROL_TIMEOUT_S, ControlTransport, Json
from .stubs import Stubs

SAMPLE_S = 1.0
_KEYS = (
    *("memory_bytes", "requests_per_second", "requests", "errors", "bad_inputs"),
    *("median_seconds", "p95_seconds", "mean_seconds", "restarts", "idle", "log_dropped", "log_problem"),
)
Counts = dict[str, collections.Counter[str]]


def of_replica(
    replica: ControlTransport, stubs: Stubs, configs: Mapping[str, Json], reports: Mapping[str, Json]
) -> dict[str, Json]:
    """The figures of each loaded model, with None for those that are not known. docs/monitoring.md has the keys."""
    found = {name: {key: reports[name].get(key) for key in _KEYS} for name in configs}
    for name, figures in found.items():
        figures["memory_bytes"] = figures["memory_bytes"] or stubs.memory_bytes(configs[name])
        figures["log_problem"] = printable(redact(figures["log_problem"] or "")) or None
    uncounted = [name for name in found if found[name]["requests"] is None]
    if uncounted:
        with contextlib.suppress(TritonError):  # a server can restrict its statistics
            for name, figures in _from_triton(replica, {name: configs[name] for name in uncounted}).items():
                found[name].update(figures)
    return found


def _from_triton(replica: ControlTransport, configs: Mapping[str, Json]) -> dict[str, Json]:
    """Triton has only totals since the load, so a rate takes two looks."""
    is_embedded = replica.server_metadata().get("name") == EMBEDDED
    before = totals_by_model(replica)
    time.sleep(SAMPLE_S)
    after = totals_by_model(replica)
    found = {}
    for name, config in configs.items():
        totals = after[name]
        requests = totals["success"] + totals["fail"]
        added = requests - before[name]["success"] - before[name]["fail"]
        # The Python backend counts an error that a model returns as a success.
        counts_errors = not is_embedded and config.get("backend") != "python"
        found[name] = {
            "requests": requests,
            "requests_per_second": max(added, 0) / SAMPLE_S,
            "errors": totals["fail"] if counts_errors else None,
            "mean_seconds": totals["ns"] / totals["success"] / 1e9 if totals["success"] else None,
        }
    return found


def totals_by_model(replica: ControlTransport, timeout_s: float = CONTROL_TIMEOUT_S, only: str = "") -> Counts:
    """Triton's counts of "success" and "fail" since each model's load, and the "ns" that the successes took."""
    totals: Counts = collections.defaultdict(collections.Counter)
    for version in replica.statistics(timeout_s, only):
        success, fail = (version["inference_stats"].get(key, {}) for key in ("success", "fail"))
        totals[version["name"]].update(
            success=int(success.get("count", 0)), ns=int(success.get("ns", 0)), fail=int(fail.get("count", 0))
        )
    return totals
