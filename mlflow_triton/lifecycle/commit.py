"""Making a release the live one, in the record and on the server."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from ..errors import InvalidState
from ..layouts import model_config
from ..layouts.base import Layout
from ..options import Options
from ..record import CONFIG, KEPT_RELEASES, Files, Record, Release, content
from . import checks
from .switch import files_digest, fingerprint, fingerprint_of, switch
from .target import Target

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Outcome:
    record: Record
    changed: bool = True
    dry_run: bool = False
    interface_changes: list[str] = dataclasses.field(default_factory=list)


def is_intact(target: Target, record: Record) -> bool:
    repository, name = target.repository, record.name
    return record.live.fingerprint == fingerprint(record.live.id, repository.files(name), repository.read(name, CONFIG))


def check_kept(name: str, release: Release, files: Files) -> None:
    """Raise unless these are the files that were kept. Without a digest, their names and sizes must do."""
    if release.files_digest:
        same = release.files_digest == files_digest(files)
    else:
        same = release.id.endswith("-found") or release.fingerprint == fingerprint_of(release.id, files)
    if not same:
        raise InvalidState(
            f"The kept files of release {release.id} of {name!r} have been changed, so nothing was rolled back. "
            f"Deploy {release.resolved_uri or release.mlflow_model_uri} again."
        )
    release.files_digest = release.files_digest or files_digest(files)


def without_response_cache(name: str, files: Files) -> Files:
    """Triton's cache knows a model by its name and version number, and nothing clears it, not even an unload."""
    config = model_config.parse(content(files, CONFIG) or b"", CONFIG)
    if not config.response_cache.enable:
        return files
    log.warning("response_cache is turned off for %r: it would go on giving an earlier release's answers.", name)
    config.ClearField("response_cache")
    return {**files, CONFIG: model_config.dumps(config)}


def go_live(target: Target, record: Record, release: Release, files: Files, layout: Layout | None) -> Outcome:
    """Switch to the release and record it. A rollback has no layout."""
    name = record.name
    files = without_response_cache(name, files)
    if release.action != "rollback" or not release.id.endswith("-found"):
        release.fingerprint = fingerprint_of(release.id, files)
    if record.releases and not is_intact(target, record):
        record = _with_found_release(target, record)
    before = record if record.releases else None
    others = [each.model_copy() for each in record.releases if each.id != release.id]
    after = record.model_copy(update={"releases": [release, *others][:KEPT_RELEASES]})
    was = (before.live.interface or checks.live_interface(target.server, name)) if before else {}
    timeout_s = Options(**release.options).timeout
    switch(
        target,
        before,
        after,
        files,
        lambda replica: checks.loaded_release(target.server.only(replica), name, release, layout),
        timeout_s,
    )
    changes = checks.changes(was, release.interface)
    if changes:
        log.warning("The interface of %r has changed: %s.", name, "; ".join(changes))
    log.info("%r is live: release %s of %s.", name, release.id, release.resolved_uri or release.mlflow_model_uri)
    return Outcome(after, interface_changes=changes)


def _with_found_release(target: Target, record: Record) -> Record:
    """Treat what NVIDIA's plugin wrote, or someone has edited, as a release of its own, to return to."""
    if record.live.fingerprint is None:
        return record
    log.warning("%r was changed by hand. What is there now is kept as a release of its own.", record.name)
    found: dict[str, Any] = {
        "id": f"r{record.serial}-found",
        "action": "found",
        "fingerprint": None,
        "digest": None,
        "files_digest": None,
        "interface": {},
    }
    edited = record.live.model_copy(update={**found, "generated": False})
    return record.model_copy(update={"releases": [edited, *record.releases], "serial": record.serial + 1})
