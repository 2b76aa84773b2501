"""What is recorded, beside what is really live."""

from __future__ import annotations

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from mlflow.exceptions import MlflowException

from ..errors import Denied, InvalidInput, InvalidState, NotFound, Unavailable
from ..record import FORMAT_VERSION, JOURNAL, Record
from ..transports.protocol import ControlTransport, Json
from ..transports.replicas import once_more_if_lost
from . import control, failures
from .results import DeploymentStatus, HistoryEntry, ReplicaStatus
from .switch import exclusive
from .target import Target

Indexes = list[tuple[ControlTransport, dict[str, list[Json]] | Unavailable]]
_SHOWN = {"resolved_uri", "model_version", "model_id", "digest", "options", "deployed_at", "deployed_by", "details"}


def get(target: Target, name: str) -> DeploymentStatus:
    pending = _repair(target, name)
    record = target.existing(name)
    return _row(record, _indexes(target, name), pending)


def list_all(target: Target, repair: bool = True) -> list[DeploymentStatus]:
    def read(name: str) -> tuple[Record | None, bool] | InvalidState:
        try:
            pending = _repair(target, name) if repair else target.repository.read(name, JOURNAL) is not None
            return target.record(name), pending
        except InvalidState as error:
            return error

    names = target.repository.names()
    with ThreadPoolExecutor(1 if target.repository.shares_disk else 16) as pool:
        found = list(pool.map(read, names))
    indexes = _indexes(target)
    rows = []
    for name, each in zip(names, found):
        if isinstance(each, InvalidState):  # one damaged record must not hide the others
            rows.append(_damaged(name, target.repository.location(name), each.message))
            continue
        record, pending = each
        if record:
            rows.append(_row(record, indexes, pending))
    return rows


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
    _repair(target, name)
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


def _repair(target: Target, name: str) -> bool:
    """Repair an interrupted change if its process is dead. Returns whether a change is still pending."""
    if target.repository.read(name, JOURNAL) is None:
        return False
    with contextlib.suppress(MlflowException, OSError), exclusive(target, name, 0):
        return False
    return True


def _entries(replica: ControlTransport, only: str | None) -> list[Json]:
    if only:  # a model that serves can spare the index, which is slow on S3
        with contextlib.suppress(NotFound, InvalidInput, Denied):
            versions = once_more_if_lost(lambda: replica.metadata(only))["versions"]
            return [{"name": only, "version": each, "state": "READY"} for each in versions]
    return control.index(replica)


def _indexes(target: Target, only: str | None = None) -> Indexes:
    found: Indexes = []
    for replica in target.replicas:
        try:
            by_name = collections.defaultdict(list)
            for entry in _entries(replica, only):
                by_name[entry["name"]].append(entry)
            found.append((replica, by_name))
        except Unavailable as error:
            found.append((replica, error))
    unreachable = [index for _, index in found if isinstance(index, Unavailable)]
    if len(unreachable) == len(found):
        raise unreachable[0]
    return found


def _on_replica(record: Record, replica: ControlTransport, index: dict[str, list[Json]] | Unavailable) -> ReplicaStatus:
    def status(state: str, reason: str, version: str = "", release: str | None = None) -> ReplicaStatus:
        return ReplicaStatus(address=str(replica.address), version=version, state=state, release=release, reason=reason)

    if isinstance(index, Unavailable):
        return status("UNREACHABLE", index.message)
    entries = index.get(record.name)
    if not entries:
        return status("UNAVAILABLE", "The server does not see it in its repository.")
    entry = max(entries, key=lambda each: (each.get("state") == "READY", int(each.get("version") or -1)))
    version = entry.get("version") or ""
    if entry.get("state") != "READY":
        return status(entry.get("state") or "UNAVAILABLE", entry.get("reason") or "not loaded", version)
    # A user's own config carries no mark once the server has read it from the repository.
    release = control.serves(replica, record.name) or record.live.id
    differs = release != record.live.id and not record.live.is_found
    reason = f"It serves {release}, not {record.live.id}." if differs else ""
    return status("READY", reason, version, release)


def _row(record: Record, indexes: Indexes, pending: bool) -> DeploymentStatus:
    replicas = [_on_replica(record, replica, index) for replica, index in indexes]
    worst = max(replicas, key=lambda each: (each["state"] != "READY", bool(each["reason"])))
    serving = [each for each in replicas if each["state"] == "READY"]
    live = record.live
    row: dict[str, Any] = {
        "name": record.name,
        "version": (serving or [worst])[0]["version"],
        "state": "DEGRADED" if serving and worst["state"] != "READY" else worst["state"],
        "triton_model_path": record.triton_model_path,
        "mlflow_model_uri": live.mlflow_model_uri,
        "flavor": live.flavor,
        "reason": worst["reason"] or ("A change is in progress." if pending else ""),
        "release": live.id,
        **live.model_dump(include=_SHOWN),
        "format_version": FORMAT_VERSION,
        "rolled_back_from": record.rolled_back_from,
        "managed_by": record.managed_by,
        "replicas": replicas,
    }
    return cast(DeploymentStatus, row)
