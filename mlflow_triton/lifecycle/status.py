"""What is recorded, beside what is really live."""

from __future__ import annotations

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mlflow.exceptions import MlflowException

from ..errors import Denied, InvalidInput, InvalidState, NotFound, Unavailable
from ..record import FORMAT_VERSION, JOURNAL, Record
from ..transports.protocol import Json, Transport
from ..transports.replicas import once_more_if_lost
from . import control
from .switch import exclusive
from .target import Target

Row = dict[str, Any]
Indexes = list[tuple[Transport, dict[str, list[Json]] | Unavailable]]
_SHOWN = {"resolved_uri", "model_version", "model_id", "digest", "options", "deployed_at", "details"}


def get(target: Target, name: str) -> Row:
    pending = _repair(target, name)
    record = target.existing(name)
    return _row(record, _indexes(target, name), pending)


def list_all(target: Target, repair: bool = True) -> list[Row]:
    def read(name: str) -> tuple[Record | None, bool] | InvalidState:
        try:
            pending = _repair(target, name) if repair else target.repository.read(name, JOURNAL) is not None
            return target.record(name), pending
        except InvalidState as error:
            return error

    names = target.repository.names()
    with ThreadPoolExecutor(1 if target.repository.shares_disk else 16) as pool:
        found = list(pool.map(read, names))
    indexes, rows = _indexes(target), []
    for name, each in zip(names, found):
        if isinstance(each, InvalidState):  # one damaged record must not hide the others
            unknown = {
                "triton_model_path": target.repository.location(name),
                "mlflow_model_uri": "",
                "flavor": "",
            }
            rows.append({"name": name, "version": "", "state": "UNKNOWN", **unknown, "reason": each.message})
        elif each[0]:
            rows.append(_row(each[0], indexes, each[1]))
    return rows


def history(target: Target, name: str) -> list[Row]:
    _repair(target, name)
    return [
        {
            "release": release.id,
            "live": not position,
            **release.model_dump(include={"action", "mlflow_model_uri", "flavor", *_SHOWN}),
        }
        for position, release in enumerate(target.existing(name).releases)
    ]


def _repair(target: Target, name: str) -> bool:
    """Repair an interrupted change if its process is dead. Returns whether a change is still pending."""
    if target.repository.read(name, JOURNAL) is None:
        return False
    with contextlib.suppress(MlflowException, OSError), exclusive(target, name, 0):
        return False
    return True


def _entries(replica: Transport, only: str | None) -> list[Json]:
    if only:  # a model that serves can spare the index, which is slow on S3
        with contextlib.suppress(NotFound, InvalidInput, Denied):
            versions = once_more_if_lost(lambda: replica.metadata(only))["versions"]
            return [{"name": only, "version": each, "state": "READY"} for each in versions]
    return control.index(replica)


def _indexes(target: Target, only: str | None = None) -> Indexes:
    found: Indexes = []
    for replica in target.server.replicas:
        try:
            by_name = collections.defaultdict(list)
            for entry in _entries(replica, only):
                by_name[entry["name"]].append(entry)
            found.append((replica, by_name))
        except Unavailable as error:
            found.append((replica, error))
    failures = [index for _, index in found if isinstance(index, Unavailable)]
    if len(failures) == len(found):
        raise failures[0]
    return found


def _on_replica(record: Record, replica: Transport, index: dict[str, list[Json]] | Unavailable) -> Row:
    row = {"address": str(replica.address), "version": "", "state": "UNAVAILABLE", "release": None}
    if isinstance(index, Unavailable):
        return {**row, "state": "UNREACHABLE", "reason": index.message}
    entries = index.get(record.name)
    if not entries:
        return {**row, "reason": "The server does not see it in its repository."}
    entry = max(entries, key=lambda each: (each.get("state") == "READY", int(each.get("version") or -1)))
    row.update({key: entry[key] for key in ("version", "state") if entry.get(key)})
    if row["state"] != "READY":
        return {**row, "reason": entry.get("reason") or "not loaded"}
    # A user's own config carries no mark once the server has read it from the repository.
    release = control.serves(replica, record.name) or record.live.id
    differs = release != record.live.id and not record.live.id.endswith("-found")
    return {
        **row,
        "release": release,
        "reason": f"It serves {release}, not {record.live.id}." if differs else "",
    }


def _row(record: Record, indexes: Indexes, pending: bool) -> Row:
    replicas = [_on_replica(record, replica, index) for replica, index in indexes]
    worst = max(replicas, key=lambda each: (each["state"] != "READY", bool(each["reason"])))
    serving = [each for each in replicas if each["state"] == "READY"]
    live = record.live
    return {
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
