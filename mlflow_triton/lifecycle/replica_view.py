"""One replica's view of the deployments: what it has loaded, and what a request there would get."""

from __future__ import annotations

import collections
import contextlib

from ..errors import Denied, InvalidInput, NotFound, Unavailable
from ..layouts import model_config
from ..record import Record
from ..runtime.constants import READY, UNAVAILABLE
from ..transports.protocol import ControlTransport, Json
from ..transports.replicas import once_more_if_lost
from . import control, health, usage
from .results import ReplicaStatus
from .stubs import Stubs


class ReplicaView:
    def __init__(self, replica: ControlTransport, only: str | None = None) -> None:
        self.outage: Unavailable | None = None
        self._replica = replica
        self._index: dict[str, list[Json]] = collections.defaultdict(list)
        self._configs: dict[str, Json] = {}
        self._reports: dict[str, Json] = {}
        try:
            for entry in _entries(replica, only):
                self._index[entry["name"]].append(entry)
        except Unavailable as error:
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
        difference = f"It serves {release}, not {live.id}." if release != live.id and not live.is_found else ""
        return self._status(found.state, f"{difference} {found.reason}".strip(), version, release)

    def usage(self) -> dict[str, Json]:
        """The figures of each deployment that `status` has found loaded."""
        return usage.of_replica(self._replica, self._stubs, self._configs, self._reports)

    def _status(self, state: str, reason: str, version: str = "", release: str | None = None) -> ReplicaStatus:
        address = str(self._replica.address)
        return ReplicaStatus(address=address, version=version, state=state, release=release, reason=reason)


def _entries(replica: ControlTransport, only: str | None) -> list[Json]:
    if only:  # a model that serves can spare the index, which is slow on S3
        with contextlib.suppress(NotFound, InvalidInput, Denied):
            versions = once_more_if_lost(lambda: replica.metadata(only))["versions"]
            return [{"name": only, "version": each, "state": READY} for each in versions]
    return control.index(replica)
