"""Tags on model versions, which show in the registry where each is live, or why it failed."""

from __future__ import annotations

import logging
import re

from mlflow.exceptions import MlflowException

from ..record import Record, Rollout
from ..runtime.redaction import redact
from ..runtime.routing import describe
from .listing import Listing
from .registry import Registry
from .uris import registry_of

log = logging.getLogger(__name__)
MAX_BYTES = 1000  # Unity Catalog takes no longer value


class Tagger:
    def __init__(self, where: str, registry: Registry) -> None:
        self._where = where
        self._registry = registry
        self._written: dict[str, str] = {}  # only saves calls: a new process checks each tag once
        self.listing: Listing | None = None

    def live(self, record: Record) -> None:
        live = record.live
        if self._written.get(record.name) != live.id:
            value = f"live as {record.name} at {self._where}, release {live.id}"
            if record.rollout and record.rollout.candidate.id == live.id:
                value += f", promoted by its rollout: {record.rollout.reason}"
            self._set(record.name, live.resolved_uri, value)
            self.gone(record, keep=live.resolved_uri)
            if not self._registry.outage:
                self._written[record.name] = live.id

    def gone(self, record: Record, keep: str | None = None) -> None:
        for uri in {release.resolved_uri for release in record.releases} - {keep}:
            self._set(record.name, uri, None)
        if keep is None:
            self._written.pop(record.name, None)

    def failed(self, name: str, uri: str, reason: str) -> None:
        self._set(name, uri, f"failed as {name} at {self._where}: {reason}")

    def verdict(self, name: str, rollout: Rollout) -> None:
        """Only sync says "live", since only sync would remove that again."""
        candidate = rollout.candidate
        if rollout.state == "promoted":
            self._set(name, candidate.resolved_uri, f"promoted as {name} at {self._where}: {rollout.reason}")
        else:
            self.failed(name, candidate.uri, f"its rollout was aborted at {describe(rollout.stage)}. {rollout.reason}")

    def _set(self, name: str, uri: str | None, value: str | None) -> None:
        found = re.fullmatch(r"models:(?://[^/]*)?/([^/]+)/([0-9]+)", uri or "")
        if not found or self._registry.outage:
            return
        model, version = found.groups()
        # Unity Catalog takes no dots or colons in a key.
        key = re.sub(r"[^A-Za-z0-9_]+", "_", f"triton_{name}_{self._where}")[:250]
        if value:
            value = value.encode(errors="replace")[:MAX_BYTES].decode(errors="ignore")

        def differs(tags: dict[str, str]) -> bool:
            return tags.get(key, "").startswith("live") if value is None else tags.get(key) != value

        def write() -> None:
            client = registry_of(found[0])
            if not differs(client.get_model_version(model, version).tags):
                return
            if value is None:
                client.delete_model_version_tag(model, version, key)
            else:
                client.set_model_version_tag(model, version, key, value)

        # After that first check, the listing may be older than a tag of ours.
        listed = self.listing.tags(found[0]) if self.listing and name not in self._written else None
        if listed is not None and not differs(listed):
            return
        try:
            self._registry.ask(write)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                log.warning("%s: could not tag %s: %s", name, uri, redact(error.message.partition("\n")[0]))
