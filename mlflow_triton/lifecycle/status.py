"""What is recorded, beside what is really live."""

from __future__ import annotations

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from mlflow.exceptions import MlflowException

from ..errors import InvalidState
from ..record import JOURNAL, Record
from ..repositories import stored
from ..repositories.protocol import Bookkeeping
from ..runtime.constants import DEGRADED, READY, RESTARTING
from ..transports.protocol import Json
from . import failures
from .replica_view import ReplicaView
from .results import DeploymentStatus, HistoryEntry, running_rollout
from .switch import exclusive
from .target import Target

PROBES_AT_ONCE = 16
_SEVERITY = {READY: 0, RESTARTING: 1, DEGRADED: 2}  # any other state is worse
_SHOWN = {"resolved_uri", "model_version", "model_id", "digest", "options", "deployed_at", "deployed_by", "details"}


def get(target: Target, name: str) -> DeploymentStatus:
    return _one(target, name)[0][0]


def list_all(target: Target) -> list[DeploymentStatus]:
    return _all(target, repair=True)[0]


def with_records(target: Target, repair: bool) -> tuple[list[DeploymentStatus], dict[str, Record]]:
    rows, _, records = _all(target, repair)
    return rows, records


def with_usage(target: Target, name: str | None) -> list[Json]:
    """One deployment or all, with each replica's figures. They change all the time, so `get` leaves them out."""
    found, views = _one(target, name) if name else _all(target, repair=True)[:2]
    rows = cast(list[Json], found)
    with ThreadPoolExecutor(PROBES_AT_ONCE) as pool:
        figures = list(pool.map(ReplicaView.usage, views))
    for row in rows:
        for replica, by_name in zip(row.get("replicas", ()), figures):
            replica["usage"] = by_name.get(row["name"])
    return rows


def _one(target: Target, name: str) -> tuple[list[DeploymentStatus], list[ReplicaView]]:
    pending = repair_if_abandoned(target, name)
    record = target.existing(name)
    views = _views(target, [name])
    return [_row(record, views, pending)], views


def _all(target: Target, repair: bool) -> tuple[list[DeploymentStatus], list[ReplicaView], dict[str, Record]]:
    def read(name: str, surveyed: Bookkeeping) -> tuple[Record | None, bool] | InvalidState:
        try:
            if surveyed.has_journal and repair:
                pending = repair_if_abandoned(target, name)
                return target.record(name), pending
            return stored.parsed(target.repository, name, surveyed.record), surveyed.has_journal
        except InvalidState as error:
            return error

    survey = target.repository.survey()
    with ThreadPoolExecutor(1 if target.repository.shares_disk else 16) as pool:  # a lock on S3 takes seconds to try
        found = dict(zip(survey, pool.map(read, survey, survey.values())))
    records = {name: each[0] for name, each in found.items() if isinstance(each, tuple) and each[0]}
    views = _views(target, list(records))

    def row(name: str, each: tuple[Record | None, bool] | InvalidState) -> DeploymentStatus | None:
        if isinstance(each, InvalidState):  # one damaged record must not hide the others
            return _damaged(name, target.repository.location(name), each.message)
        record, pending = each
        return _row(record, views, pending) if record else None

    with ThreadPoolExecutor(PROBES_AT_ONCE) as pool:  # a model that is busy or dead takes seconds
        return list(filter(None, pool.map(row, found, found.values()))), views, records


def _damaged(name: str, location: str, reason: str) -> DeploymentStatus:
    return DeploymentStatus(
        name=name,
        version="",
        state="UNKNOWN",
        triton_model_path=location,
        mlflow_model_uri="",
        flavor="",
        reason=reason,
    )


def history(target: Target, name: str) -> list[HistoryEntry]:
    repair_if_abandoned(target, name)
    record = target.existing(name)
    failed = collections.defaultdict(list)
    for attempt in failures.read(target, name):
        failed[attempt.live_release].append(attempt.model_dump(exclude={"live_release"}))
    entries = [
        {
            "release": release.id,
            "live": release is record.live,
            **release.model_dump(include={"action", "mlflow_model_uri", "flavor", "earlier_changes", *_SHOWN}),
            "failed_attempts": failed[release.id],
        }
        for release in record.releases
    ]
    return cast(list[HistoryEntry], entries)


def repair_if_abandoned(target: Target, name: str) -> bool:
    """Repair an interrupted change if its process is dead. Returns whether a change is still pending."""
    if target.repository.read(name, JOURNAL) is None:
        return False
    with contextlib.suppress(MlflowException, OSError), exclusive(target, name, 0):
        return False
    return True


def _views(target: Target, names: list[str]) -> list[ReplicaView]:
    with ThreadPoolExecutor(PROBES_AT_ONCE) as pool:
        views = list(pool.map(lambda replica: ReplicaView(target.server, replica, names), target.server.controlled()))
    outages = [view.outage for view in views if view.outage]
    if len(outages) == len(views):
        raise outages[0]
    return views


def _row(record: Record, views: list[ReplicaView], pending: bool) -> DeploymentStatus:
    replicas = [view.status(record) for view in views]
    worst = max(replicas, key=lambda each: (_SEVERITY.get(each["state"], 3), bool(each["reason"])))
    serving = [each for each in replicas if each["state"] in (READY, DEGRADED)]
    live = record.live
    row: dict[str, Any] = {
        "name": record.name,
        "version": (serving or [worst])[0]["version"],
        "state": DEGRADED if serving and worst["state"] != READY else worst["state"],
        "triton_model_path": record.triton_model_path,
        "mlflow_model_uri": live.mlflow_model_uri,
        "flavor": live.flavor,
        "reason": worst["reason"] or ("A change is in progress." if pending else ""),
        "release": live.id,
        **live.model_dump(include=_SHOWN),
        "format_version": record.format_version,
        "rolled_back_from": record.rolled_back_from,
        "managed_by": record.managed_by,
        "replicas": replicas,
    }
    if record.running_rollout:
        row["rollout"] = running_rollout(record.running_rollout)
    return cast(DeploymentStatus, row)
