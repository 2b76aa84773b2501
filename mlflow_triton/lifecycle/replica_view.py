"""One replica's view of the deployments: what it has loaded, and what a request there would get."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection

from ..errors import Denied, InvalidInput, ModelFailed, NotFound, TimedOut, Unavailable
from ..layouts import model_config
from ..record import Record
from ..runtime.constants import READY, UNAVAILABLE
from ..transports import Server
from ..transports.protocol import CONTROL_TIMEOUT_S, ControlTransport, Json
from ..transports.replicas import once_more_if_lost
from . import control, health, reloads, routers, usage
from .results import ReplicaStatus
from .stubs import Stubs

_BEHIND = "It serves"


def is_behind(replica: ReplicaStatus) -> bool:
    """Whether it may have missed a change."""
    return replica["reason"].startswith(_BEHIND)


class ReplicaView:
    def __init__(self, server: Server, replica: ControlTransport, names: Collection[str]) -> None:
        self.outage: Unavailable | TimedOut | None = None
        self._server = server
        self._replica = replica
        self._index: dict[str, list[Json]] = collections.defaultdict(list)
        self._configs: dict[str, Json] = {}
        self._reports: dict[str, Json] = {}
        try:
            for entry in _entries(replica, names):
                self._index[entry["name"]].append(entry)
        except (Unavailable, TimedOut) as error:
            self.outage = error
        self._stubs = Stubs(replica.address)

    def status(self, record: Record) -> ReplicaStatus:
        name, live = record.name, record.live
        if self.outage:
            return self._status(health.UNREACHABLE, self.outage.message)
        entries = self._index.get(name)
        if not entries:
            return self._status(UNAVAILABLE, "The server does not see it in its repository.")
        entry = max(entries, key=lambda each: (each.get("state") == READY, int(each.get("version") or -1)))
        version = entry.get("version") or ""
        if entry.get("state") != READY:
            return self._status(entry.get("state") or UNAVAILABLE, entry.get("reason") or "not loaded", version)
        config = control.live_config(self._replica, name)
        if not config:
            return self._status(UNAVAILABLE, "not loaded", version)
        found = health.check(self._replica, config, self._stubs)
        if not found.has_dead_stub:  # else Triton's totals would pass for its traffic
            self._configs[name] = config
            self._reports[name] = found.report
        # A user's own config carries no mark once the server has read it from the repository.
        release = model_config.parameter(config, model_config.RELEASE) or live.id
        difference = ""
        if release != live.id and not live.is_found:
            difference = f"{_BEHIND} {release}, not {live.id}."
        elif routers.is_off_stage(config, record):
            difference = f"{_BEHIND} another stage of a rollout than the record has."
        elif reloads.may_be_behind(self._server, self._replica, config, record):
            difference = f"{_BEHIND} what it read at its start, which may be an earlier release."
        return self._status(found.state, f"{difference} {found.reason}".strip(), version, release)

    def usage(self) -> dict[str, Json]:
        """The figures of each deployment that `status` has found loaded."""
        return usage.of_replica(self._replica, self._stubs, self._configs, self._reports)

    def _status(self, state: str, reason: str, version: str = "", release: str | None = None) -> ReplicaStatus:
        address = str(self._replica.address)
        return ReplicaStatus(address=address, version=version, state=state, release=release, reason=reason)


def _entries(replica: ControlTransport, names: Collection[str]) -> list[Json]:
    """The index is slow on S3, so it is read only to learn why a model does not serve."""
    with contextlib.suppress(NotFound, InvalidInput, ModelFailed, Denied):
        if len(names) == 1:
            (name,) = names
            versions = once_more_if_lost(lambda: replica.metadata(name))["versions"]
            return [{"name": name, "version": each, "state": READY} for each in versions]
        serving = once_more_if_lost(lambda: replica.statistics(CONTROL_TIMEOUT_S))
        if {each["name"] for each in serving} >= set(names):
            return [{"name": each["name"], "version": each["version"], "state": READY} for each in serving]
    return control.index(replica)
