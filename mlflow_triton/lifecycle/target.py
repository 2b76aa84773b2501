"""A server together with the repository that it reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ..errors import NotFound
from ..record import RECORD, Record
from ..repositories.protocol import Repository
from ..settings import Settings
from ..transports import Server
from ..transports.addresses import Address
from ..transports.protocol import ControlTransport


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

    @property
    def settings(self) -> Settings:
        return self.server.settings

    @property
    def replicas(self) -> list[ControlTransport]:
        return self.server.controlled()

    def record(self, name: str) -> Record | None:
        data = self.repository.read(name, RECORD)
        if data is None:
            return None
        record = Record.loads(data, f"{self.repository.location(name)}/{RECORD}")
        # The folder may have been copied or mounted elsewhere since.
        return record.model_copy(update={"name": name, "triton_model_path": self.repository.location(name)})

    def existing(self, name: str) -> Record:
        record = self.record(name)
        if record is None:
            raise NotFound(
                f"There is no deployment {name!r} in {self.repository.location()}. "
                "Create it first, or look its name up with `mlflow-triton status`."
            )
        return record
