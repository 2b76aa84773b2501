"""What a request to a release would get now, from the reports of all its instances."""

from __future__ import annotations

import collections
import time
from typing import Any

from ..constants import DEGRADED, READY, RESTARTING, UNAVAILABLE
from . import traffic
from .siblings import Report, Siblings

SILENT_AFTER_S = 15
"""An instance reports each second. One that has stopped doing so is frozen."""


def reports_of_all(own: Report, siblings: Siblings, instances: int) -> list[Report]:
    """Ours, and those of the living instances that were loaded with it."""

    def current() -> list[Report]:
        oldest = time.monotonic() - SILENT_AFTER_S
        return [own, *(each for each in siblings.reports() if each["load"] == own["load"] and each["time"] > oldest)]

    reports = current()
    if len(reports) < instances:
        siblings.look()
        reports = current()
    return reports


def is_replaced(own: Report, siblings: Siblings, instances: int) -> bool:
    """Whether a later load of the release is complete, and so gets all new requests."""
    later = collections.Counter(each["load"] for each in siblings.reports() if each["started"] > own["started"])
    return any(load != own["load"] and count >= instances for load, count in later.items())


def summary(reports: list[Report], instances: int) -> dict[str, Any]:
    """The answer to a probe. docs/monitoring.md describes its keys, which clients of every later version read."""
    states = [each["state"] for each in reports] + [UNAVAILABLE] * (instances - len(reports))
    reasons = [each["reason"] for each in sorted(reports, key=lambda each: each["state"] != UNAVAILABLE)]
    dead = max(instances - len(reports), 0)
    if dead:
        reasons.insert(0, f"Triton's Python process has died for {dead} of its {instances} instances.")
    if UNAVAILABLE in states:
        state = UNAVAILABLE if set(states) == {UNAVAILABLE} else DEGRADED
    else:
        state = RESTARTING if RESTARTING in states else READY
    counts = [each["traffic"] for each in reports if each["traffic"]]
    return {
        "state": state,
        "reason": next(filter(None, reasons), ""),
        "ready": states.count(READY) / len(states),
        "dead_instances": dead,
        "idle": all(each["idle"] for each in reports),
        **{key: sum(each[key] for each in reports) for key in ("memory_bytes", "restarts", "log_dropped")},
        "log_problem": next(filter(None, (each["log_problem"] for each in reports)), ""),
        **(traffic.figures(counts) if counts else {}),
    }
