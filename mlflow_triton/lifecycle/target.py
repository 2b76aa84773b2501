"""A server together with the repository that it reads."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import NotFound
from ..record import Record
from ..repositories import stored
from ..repositories.protocol import Repository
from ..settings import Settings
from ..transports import Server
from ..transports.addresses import Address
from ..transports.protocol import ControlTransport
from ..transports.replicas import is_up

log = logging.getLogger(__name__)

SILENT_AFTER_S = 2.0


@dataclass(frozen=True)
class Target:
    server: Server
    repository: Repository
    label: str
    """The server, as the tags of model versions name it."""
    log_file: Path | None = None
    """The server's log, if we can read it."""
    grpc_addresses: dict[ControlTransport, Address | None] = field(default_factory=dict, compare=False)
    """Of the HTTP replicas, once they have been looked for."""
    skips_replicas: bool = False
    """Whether a change goes ahead without a replica that is down. It always does for one that DNS has found."""
    skipped: dict[Address, bool] = field(default_factory=dict, compare=False)
    """The replicas that this change has left out, and whether each was silent, and so is not waited for again."""

    @property
    def settings(self) -> Settings:
        return self.server.settings

    @property
    def replicas(self) -> list[ControlTransport]:
        """Those that take part in a change. If none is up, it is all of them, so that the first call says why."""
        every = self.server.controlled()
        return list(filter(self._takes_part, every)) or every

    def answering(self) -> Server:
        """For a question to any of those."""
        return self.server.only(*self.replicas)

    def in_turn(self) -> Iterator[ControlTransport]:
        """Like `replicas`, for steps that take so long that replicas come and go between them."""
        done: set[Address] = set()
        while True:
            every = self.server.controlled()
            waiting = (each for each in every if each.address not in done and self._takes_part(each))
            replica = next(waiting, None if done else every[0])
            if replica is None:
                return
            done.add(replica.address)
            yield replica

    def _takes_part(self, replica: ControlTransport) -> bool:
        if not (self.skips_replicas or self.server.is_discovered(replica)):
            return True
        started = time.monotonic()
        if not self.skipped.get(replica.address) and is_up(replica):
            return True
        if replica.address not in self.skipped:
            log.warning(
                "Triton at %s is down, and is left out. Sync or its sidecar catches it up when it returns.",
                replica.address,
            )
        self.skipped[replica.address] = self.skipped.get(replica.address) or time.monotonic() - started > SILENT_AFTER_S
        return False

    def record(self, name: str) -> Record | None:
        return stored.record(self.repository, name)

    def existing(self, name: str) -> Record:
        record = self.record(name)
        if record is None:
            raise NotFound(
                f"There is no deployment {name!r} in {self.repository.location()}. "
                "Create it first, or look its name up with `mlflow-triton status`."
            )
        return record
