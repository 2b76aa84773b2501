"""Making a release the live one, in the record and on the server."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidState
from ..inference.predictor import Predictor
from ..inference.spec import ModelSpec
from ..layouts import model_config, weights
from ..layouts.base import Layout
from ..options import Options
from ..record import CONFIG, KEPT_RELEASES, Files, Record, Release, config_bytes, content
from ..transports.protocol import ControlTransport
from . import checks, interfaces, kept, releases, reloads, routers
from .digests import files_digest, fingerprint, fingerprint_of
from .results import DeploymentResult, Plan, running_rollout
from .switch import switch
from .target import Target

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    record: Record
    changed: bool = True
    interface_changes: list[str] = dataclasses.field(default_factory=list)
    plan: Plan | None = None
    """Of a dry run."""
    example: Any = None
    """The model's input example, if it was asked for."""

    def result(self) -> DeploymentResult:
        live = self.record.live
        result = DeploymentResult(
            name=self.record.name,
            flavor=live.flavor,
            release=live.id,
            resolved_uri=live.resolved_uri,
            changed=self.changed,
            interface_changes=self.interface_changes,
        )
        if self.record.running_rollout:
            result["rollout"] = running_rollout(self.record.running_rollout)
        if self.plan:
            result["plan"] = self.plan
        return result


def is_intact(target: Target, record: Record) -> bool:
    repository, name = target.repository, record.name
    config = repository.read(name, CONFIG)
    if record.running_rollout and routers.is_router_config(config):
        config = config_bytes(record.running_rollout.router.replaced_config)
    sizes = repository.files(name)
    if not record.live.is_found:  # a change may be under way
        sizes = {path: size for path, size in sizes.items() if weights.folder_at(path) in (None, *record.live.weights)}
    if config is None:
        sizes.pop(CONFIG, None)
    elif CONFIG in sizes:
        sizes[CONFIG] = len(config)
    return record.live.fingerprint == fingerprint(record.live.id, sizes, config)


def restore(target: Target, record: Record, release: Release) -> Outcome:
    """Make a kept release live again."""
    with kept_files(target, record, release) as (release, layout):
        return go_live(target, record, releases.restored(release, target.settings.user), layout)


@contextlib.contextmanager
def kept_files(target: Target, record: Record, release: Release) -> Iterator[tuple[Release, Layout]]:
    """A kept release as it will be served. Raises if its files have been changed."""
    name = record.name
    with kept.files_of(target, record, release) as stored:
        digest = files_digest(stored)
        if release.files_digest:
            is_unchanged = release.files_digest == digest
        else:  # without a digest, the files' names and sizes must do
            is_unchanged = release.is_found or release.fingerprint == fingerprint_of(release.id, stored)
        if not is_unchanged:
            raise InvalidState(
                f"The kept files of release {release.id} of {name!r} have been changed, so it was not made live. "
                f"Deploy {release.uri} again."
            )
        files = without_response_cache(name, stored)
        as_served = release.fingerprint if release.is_found else fingerprint_of(release.id, files)
        release = release.model_copy(update={"files_digest": digest, "fingerprint": as_served})
        yield release, Layout(files, release.generated)


def without_response_cache(name: str, files: Files) -> Files:
    """Triton's cache knows a model by its name and version number, and nothing clears it, not even an unload."""
    config = model_config.parse(content(files, CONFIG) or b"", CONFIG)
    if not config.response_cache.enable:
        return files
    log.warning("response_cache is turned off for %r: it would go on giving an earlier release's answers.", name)
    config.ClearField("response_cache")
    return {**files, CONFIG: model_config.dumps(config)}


def with_edits_kept(target: Target, record: Record) -> Record:
    if not record.releases or record.live.fingerprint is None or is_intact(target, record):
        return record
    log.warning("%r was changed by hand. What is there now is kept as a release of its own.", record.name)
    edited = releases.edited_by_hand(record)
    return record.model_copy(update={"releases": [edited, *record.releases], "serial": record.serial + 1})


def go_live(target: Target, record: Record, release: Release, layout: Layout, is_promotion: bool = False) -> Outcome:
    """Switch to the release and record it."""
    name = record.name
    if not is_promotion:  # else the start of its rollout has done so
        record = with_edits_kept(target, record)
    old = record.live if record.releases else None
    if old:
        reloads.before_replacing(target, name)
    others = [each for each in record.releases if each.id != release.id]
    old_spec = interfaces.served(target.answering(), name) if old else None
    loaded: list[ModelSpec] = []

    def check(replica: ControlTransport) -> dict[str, str]:
        loaded.append(checks.loaded_release(target.server.only(replica), name, release, layout))
        if release.details.get("engines"):
            _report_engines(Predictor(target.server.only(replica), name))
        return interfaces.of(loaded[-1])

    planned = record.model_copy(update={"releases": [release, *others][:KEPT_RELEASES]})
    after = switch(target, old, planned, layout.files, check, Options(**release.options).timeout, is_promotion)
    changes = interfaces.changes(old, old_spec, loaded[-1]) if old else []
    if changes:
        log.warning("The interface of %r has changed: %s.", name, "; ".join(changes))
    log.info("%r is live: release %s of %s.", name, release.id, release.uri)
    return Outcome(after, interface_changes=changes)


def _report_engines(model: Predictor) -> None:
    from ..layouts import auto  # it imports onnx

    for line in auto.findings(model.ask_worker({"engines": True})["predictions"]):
        log.info("%s: %s", model.name, line)
