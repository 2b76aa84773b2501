"""Create, update, roll back and delete: the one path of a deployment."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .. import layouts, options, sources
from ..errors import AlreadyExists, InvalidInput, InvalidState, NotFound
from ..layouts.base import LayoutRequest
from ..options import Options
from ..record import CONFIG, JOURNAL, RECORD, Journal, Record, Release, now
from ..runtime.redaction import HIDDEN
from ..sources import Source
from . import attempts, checks, control, takeover
from .commit import Outcome, check_kept, go_live, is_intact
from .switch import exclusive, locked, recover, repair
from .target import Target

log = logging.getLogger(__name__)
Config = Mapping[str, Any] | None


def create(
    target: Target, name: str, uri: str, flavor: str | None, config: Config, managed_by: str | None = None
) -> Outcome:
    chosen = options.parse(config)
    with _held(target, name, chosen):
        repository = target.repository
        if repository.read(name, RECORD) is not None and not (
            chosen.overwrite and takeover.is_unfinished(target, name)
        ):
            raise AlreadyExists(f"The deployment {name!r} already exists. Update it, or choose another name.")
        # Only a dry run still sees a journal here. The real run would first clear what that create left.
        interrupted = repository.read(name, JOURNAL) is not None
        occupied = bool(repository.files(name)) and not interrupted
        if occupied and not chosen.overwrite:
            raise AlreadyExists(
                f"{repository.location(name)} holds a model that has no record of ours: placed by hand, or left by a "
                "delete of NVIDIA's plugin. Choose another name, or set overwrite=true (-C overwrite=true) to take "
                "it over. What is there is then kept as a release, to which you can roll back."
            )
        if not chosen.dry_run:
            control.check_control(target)
        record = Record(name=name, triton_model_path=repository.location(name), releases=[], managed_by=managed_by)
        pinned = sources.pin(uri)
        if occupied:
            with takeover.of(target, record, chosen) as found:
                return _deploy(target, found, pinned, flavor, chosen, "create")
        for replica in () if chosen.dry_run else target.server.replicas:
            serving = control.serves(replica, name)
            if serving is not None and not (serving and managed_by):  # sync refills an emptied repository
                raise AlreadyExists(
                    f"Triton at {replica.address} already serves {name!r}, but not from "
                    f"{repository.location()}. Check TRITON_MODEL_REPO, or choose another name."
                )
        return _deploy(target, record, pinned, flavor, chosen, "create")


def update(
    target: Target,
    name: str,
    uri: str | None,
    flavor: str | None,
    config: Config,
    managed_by: str | None = None,
    admit: Callable[[Record], None] | None = None,
) -> Outcome:
    """`admit` sees the record under the lock, and raises to refuse the update."""
    with _held(target, name, options.parse(config)):
        record = target.existing(name)
        if admit:
            admit(record)
        live = record.live
        chosen = options.parse(config, live.options)
        if not chosen.dry_run:
            control.check_control(target)
        if uri is None:  # the same model, wherever its alias has gone since
            stored = live.resolved_uri or live.mlflow_model_uri
            if f"{HIDDEN}@" in stored:
                raise InvalidInput(f"The record of {name!r} has its model's URI as {stored}. Give the whole URI again.")
            pinned = dataclasses.replace(sources.pin(stored), typed=live.mlflow_model_uri)
        else:
            pinned, record.rolled_back_from = sources.pin(uri), None
        record.managed_by = managed_by or record.managed_by
        return _deploy(target, record, pinned, flavor, chosen, "update")


def rollback(target: Target, name: str, to: str | None = None) -> Outcome:
    with exclusive(target, name, Options().timeout):
        record = target.existing(name)
        earlier = {release.id: release for release in record.releases[1:]}
        if to == record.live.id:
            return Outcome(record, changed=False)
        if not earlier or (to is not None and to not in earlier):
            raise NotFound(
                f"{name!r} has no {f'release {to!r}' if to else 'earlier release'}. "
                f"It has {[each.id for each in record.releases]}."
            )
        control.check_control(target)
        release = earlier[to or record.releases[1].id].model_copy(update={"action": "rollback", "deployed_at": now()})
        newest = max(record.releases, key=lambda each: int(each.id[1:].partition("-")[0]))
        held = None if release.id == newest.id else record.rolled_back_from or record.live.resolved_uri
        with target.repository.archived(name, release.id) as files:
            check_kept(name, release, files)
            return go_live(target, record.model_copy(update={"rolled_back_from": held}), release, files, None)


def reload(target: Target, name: str) -> Record:
    """Have every replica serve the recorded release."""
    with exclusive(target, name, Options().timeout):
        record = target.existing(name)
        _reload(target, record)
        return record


def set_owner(target: Target, name: str, owner: str) -> Record:
    """Say which sync file manages a deployment."""
    with exclusive(target, name, Options().timeout):
        record = target.existing(name).model_copy(update={"managed_by": owner})
        target.repository.put(name, {RECORD: record.dumps()})
        return record


def delete(target: Target, name: str, config: Config = None) -> None:
    chosen = options.parse(config)
    # An interrupted change is not repaired first: that can need room, or a journal that is whole.
    with contextlib.nullcontext() if chosen.dry_run else locked(target, name, chosen.timeout):
        if target.repository.read(name, RECORD) is None:
            if not chosen.dry_run:
                repair(target, name, chosen.timeout)
            if target.repository.files(name):
                log.warning("%s has no record of ours, so it stays.", target.repository.location(name))
            elif (
                not chosen.dry_run
                and target.repository.shares_disk
                and not Path(target.repository.location(name)).is_symlink()
            ):
                target.repository.destroy(name)  # a kill can leave an empty folder
            return
        control.check_control(target)
        needing = sorted(set().union(*(control.ensembles_needing(each, name) for each in target.server.replicas)))
        if needing:
            raise InvalidState(f"{name!r} is a step of the loaded ensemble {', '.join(needing)}. Delete that first.")
        if chosen.dry_run:
            print(f"Would unload {name!r} and remove {target.repository.location(name)}. Nothing was changed.")
            return
        target.repository.begin_delete(name)
        recover(target, name, Journal(), target.server.replicas, chosen.timeout)


def _held(target: Target, name: str, chosen: Options) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if chosen.dry_run else exclusive(target, name, chosen.timeout)


def _deploy(
    target: Target, record: Record, pinned: sources.Pinned, flavor: str | None, chosen: Options, action: str
) -> Outcome:
    live = record.releases[0] if record.releases else None
    with sources.fetch(pinned) as source:
        if flavor is None and live and live.requested_flavor in source.flavors:
            flavor = live.requested_flavor
        digest = _digest(source, chosen)
        release = Release(
            id=f"r{record.serial + 1}-{digest[7:15]}",
            mlflow_model_uri=sources.public(pinned.typed),
            flavor=layouts.choose_flavor(source, flavor),
            requested_flavor=flavor and layouts.choose_flavor(source, flavor),
            resolved_uri=sources.public(pinned.uri),
            model_version=pinned.version,
            model_id=source.mlmodel.get("model_id"),
            digest=digest,
            options=chosen.stored(),
            deployed_at=now(),
            action=action,
        )
        if live and _is_same(live, release) and is_intact(target, record):
            return _keep(target, record, release, chosen.dry_run)
        record = record.model_copy(update={"serial": record.serial + 1})
        laid_out_with = options.over_model_defaults(chosen, source.mlmodel.get("metadata") or {})
        job = LayoutRequest(
            record.name, release.id, source, laid_out_with, target.server.replicas[0], checks.sample(source, chosen)
        )
        return attempts.until_live(target, record, release, job)


def _digest(source: Source, chosen: Options) -> str:
    files = {**sources.logged_beside(source), **source.files} if "onnx" in source.flavors else dict(source.files)
    if chosen.config and Path(chosen.config).is_file():
        files["/config"] = Path(chosen.config)
    return sources.digest(files)


def _is_same(live: Release, new: Release) -> bool:
    same_options = Options(**live.options).effective() == Options(**new.options).effective()
    return same_options and (live.digest, live.flavor, live.resolved_uri) == (
        new.digest,
        new.flavor,
        new.resolved_uri,
    )


def _keep(target: Target, record: Record, release: Release, dry_run: bool) -> Outcome:
    log.info("%r is already at this model with these options.", record.name)
    if not dry_run:
        live = record.live.model_copy(update={"mlflow_model_uri": release.mlflow_model_uri, "options": release.options})
        record = record.model_copy(update={"releases": [live, *record.releases[1:]]})
        if record != target.record(record.name):
            target.repository.put(record.name, {RECORD: record.dumps()})
        _reload(target, record)
    return Outcome(record, changed=False, dry_run=dry_run)


def _reload(target: Target, record: Record) -> None:
    name, live = record.name, record.live
    for replica in target.server.replicas:
        if control.serves(replica, name) not in ("", live.id):
            if not control.takes_loads(replica):
                raise InvalidState(f"Triton at {replica.address} polls, but has not loaded {name!r}. Its log says why.")
            text = target.repository.read(name, CONFIG)
            control.load(target, replica, control.marked(name, live.id, text), Options(**live.options).timeout)
