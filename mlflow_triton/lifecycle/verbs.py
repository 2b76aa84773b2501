"""Create, update, roll back and delete: the one path of a deployment."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from .. import options, sources
from ..errors import AlreadyExists, InvalidInput, InvalidState, TritonError
from ..layouts.base import read_example
from ..options import Options
from ..record import JOURNAL, RECORD, Record, Release, check_name
from ..runtime.redaction import HIDDEN
from ..sources import Pinned, Source
from ..transports.protocol import ControlTransport
from . import attempts, control, failures, plans, releases, reloads, stages, switch, takeover, tallies
from .commit import Outcome, is_intact, restore
from .releases import Proposal
from .results import Plan
from .switch import exclusive, locked, repair
from .target import Target

log = logging.getLogger(__name__)
GivenOptions = Mapping[str, Any] | None
Uri = str | os.PathLike[str]


def name_for(uri: Uri, name: str | None) -> str:
    """The deployment's name: the one given, or else that of the registered model or the folder."""
    if isinstance(name, str) and ":/" in name:
        raise InvalidInput(f"{sources.public(name)} is no name. The model's URI comes first, and then the name.")
    if name is not None:
        return check_name(name, ours=False)
    uri = sources.check_uri(uri)
    own = sources.own_name(uri)
    with contextlib.suppress(InvalidInput):
        return check_name(own)
    reason = f"{own!r} cannot name a deployment" if own else f"{sources.public(uri)} has no name of its own"
    raise InvalidInput(f"{reason}. Choose one with --name or name=, of letters, digits, '_', '.' and '-'.")


def deploy(
    target: Target, name: str, uri: Uri, flavor: str | None, config: GivenOptions, *, keep_example: bool = False
) -> Outcome:
    """Create the deployment, or update it if it exists."""
    if target.repository.read(name, RECORD) is None:
        try:
            return create(target, check_name(name), uri, flavor, config, keep_example=keep_example)
        except AlreadyExists:
            if target.repository.read(name, RECORD) is None:  # else another process has just created it
                raise
    return update(target, name, uri, flavor, config, keep_example=keep_example)


def create(
    target: Target,
    name: str,
    uri: Uri,
    flavor: str | None,
    config: GivenOptions,
    managed_by: str | None = None,
    *,
    keep_example: bool = False,
) -> Outcome:
    chosen = options.parse(config)
    with _held(target, name, chosen):
        is_takeover = _check_folder_is_free(target, name, chosen)
        if not chosen.dry_run:
            control.check_control(target)
            failures.clear(target, name)  # a delete by version 1.0 leaves them
        blank = Record(
            name=name, triton_model_path=target.repository.location(name), releases=[], managed_by=managed_by
        )
        pinned = sources.look_up(uri)
        if not is_takeover and not chosen.dry_run:
            _check_name_is_free(target, name, is_synced=bool(managed_by))
        with takeover.recorded(target, blank, chosen) if is_takeover else contextlib.nullcontext(blank) as record:
            return _release("create", target, record, pinned, flavor, chosen, keep_example)


def _check_folder_is_free(target: Target, name: str, chosen: Options) -> bool:
    """Raise unless a create may use the model's folder. Returns whether it has files to take over."""
    repository = target.repository
    if repository.read(name, RECORD) is not None and not (chosen.overwrite and takeover.is_unfinished(target, name)):
        raise AlreadyExists(f"The deployment {name!r} already exists. Update it, or choose another name.")
    # Only a dry run still sees a journal here. The real run would first clear what that create left.
    is_occupied = repository.read(name, JOURNAL) is None and bool(repository.files(name))
    if is_occupied and not chosen.overwrite:
        raise AlreadyExists(
            f"{repository.location(name)} holds a model that has no record of ours: placed by hand, or left by a "
            "delete of NVIDIA's plugin. Choose another name, or set overwrite=true (-C overwrite=true) to take "
            "it over. What is there is then kept as a release, to which you can roll back."
        )
    return is_occupied


def _check_name_is_free(target: Target, name: str, is_synced: bool) -> None:
    for replica in target.replicas:
        serving = control.serves(replica, name)
        if serving is not None and not (serving and is_synced):  # sync refills an emptied repository
            raise AlreadyExists(
                f"{_served_from_elsewhere(target, replica, name)} Check TRITON_MODEL_REPO, or choose another name."
            )


def _served_from_elsewhere(target: Target, replica: ControlTransport, name: str) -> str:
    return f"Triton at {replica.address} already serves {name!r}, but not from {target.repository.location()}."


def update(
    target: Target,
    name: str,
    uri: Uri | None,
    flavor: str | None,
    config: GivenOptions,
    managed_by: str | None = None,
    admit: Callable[[Record], None] | None = None,
    *,
    keep_example: bool = False,
) -> Outcome:
    """`admit` sees the record under the lock, and raises to refuse the update."""
    with _held(target, name, options.parse(config)):
        record = target.existing(name)
        if admit:
            admit(record)
        latest = record.running_rollout.candidate if record.running_rollout else record.live
        chosen = options.parse(config, latest.options)
        record.managed_by = managed_by or record.managed_by
        if uri is None:
            if record.running_rollout and not chosen.rollout:
                raise InvalidState(f"A rollout of {name!r} is running. Promote or abort it, and then reset the option.")
            uri = _stored_uri(name, latest)
            typed = latest.mlflow_model_uri
        else:
            uri = typed = sources.check_uri(uri)
            record.rolled_back_from = None
        if chosen.dry_run:
            return _release("update", target, record, sources.look_up(uri, typed), flavor, chosen, keep_example)
        control.check_control(target)
        with failures.recording(target, record, "update", sources.public(uri)) as attempt:
            pinned = sources.look_up(uri, typed)
            attempt.model_uri = sources.public(pinned.uri)
            return _release("update", target, record, pinned, flavor, chosen, keep_example)


def _stored_uri(name: str, live: Release) -> str:
    """The live release's model, wherever its alias has gone since."""
    stored = live.uri
    if f"{HIDDEN}@" in stored:
        raise InvalidInput(f"The record of {name!r} has its model's URI as {stored}. Give the whole URI again.")
    return stored


def rollback(target: Target, name: str, to: str | int | None = None) -> Outcome:
    target = dataclasses.replace(target, skips_replicas=True)
    with switch.exclusive_for_abort(target, name, Options().timeout):
        record = target.existing(name)
        if record.running_rollout and to is None:
            aborted = stages.abort(target, tallies.collected(target, record), stages.by_hand(target))
            return Outcome(aborted, changed=False)
        repair(target, name, Options().timeout)
        release = releases.find(record, to)
        record = stages.make_way(target, record, stages.by_hand(target), is_held=True)
        if release is record.live:
            for twin in record.releases[1:]:
                if twin.model_version and twin.resolved_uri == release.resolved_uri:
                    log.info("Release %s has the same model. To return to it, name it by that id.", twin.id)
            return Outcome(record, changed=False)
        control.check_control(target)
        newest = max(record.releases, key=lambda each: int(each.id[1:].partition("-")[0]))
        record.rolled_back_from = None if release is newest else record.rolled_back_from or record.live.resolved_uri
        with failures.recording(target, record, "rollback", release.uri):
            return restore(target, record, release)


def reload(target: Target, name: str) -> Record:
    """Have every replica that is up serve the recorded release, and load it again where it has died."""
    target = dataclasses.replace(target, skips_replicas=True)
    with exclusive(target, name, Options().timeout):
        record = target.existing(name)
        reloads.where_needed(target, record)
        return record


def set_owner(target: Target, name: str, owner: str) -> Record:
    """Say which sync file manages a deployment."""
    with exclusive(target, name, Options().timeout):
        record = target.existing(name).model_copy(update={"managed_by": owner})
        target.repository.put(name, {RECORD: record.dumps()})
        return record


def lift_hold(target: Target, name: str) -> Record:
    """Let sync try the candidate of an aborted rollout again."""
    with exclusive(target, name, Options().timeout):
        record = target.existing(name)
        if record.rollout:
            record.rollout.is_held = False
            target.repository.put(name, {RECORD: record.dumps()})
        return record


def delete(target: Target, name: str, config: GivenOptions = None) -> Plan | None:
    """A dry run returns its plan."""
    chosen = options.parse(config)
    if chosen.dry_run:
        return plans.make(target, name, "delete" if _can_delete(target, name) else "none")
    delete_if_present(target, name, chosen)
    return None


def delete_if_present(target: Target, name: str, chosen: Options) -> bool:
    """Returns whether there was a deployment, once any change that was running had ended."""
    # An interrupted change is not repaired first: that can need room, or a journal that is whole.
    with locked(target, name, chosen.timeout):
        repository = target.repository
        if repository.read(name, RECORD) is None:
            repair(target, name, chosen.timeout)
        if _can_delete(target, name):
            reloads.before_replacing(target, name)
            switch.delete(target, name, chosen.timeout)
            return True
        if repository.shares_disk and not repository.files(name) and not Path(repository.location(name)).is_symlink():
            repository.destroy(name)  # a kill can leave an empty folder
    return False


def _can_delete(target: Target, name: str) -> bool:
    """Whether there is a deployment of this name. Raises if there is one that must stay."""
    if target.repository.read(name, RECORD) is None:
        if target.repository.files(name):
            log.warning("%s has no record of ours, so it stays.", target.repository.location(name))
        else:
            with contextlib.suppress(TritonError):  # deleting nothing succeeds even if the server is down
                if control.serves(target.replicas[0], name) is not None:
                    log.warning("%s Check TRITON_MODEL_REPO.", _served_from_elsewhere(target, target.replicas[0], name))
        return False
    control.check_control(target)
    ensembles = sorted({each for replica in target.replicas for each in control.ensembles_needing(replica, name)})
    if ensembles:
        raise InvalidState(f"{name!r} is a step of the loaded ensemble {', '.join(ensembles)}. Delete that first.")
    return True


def _held(target: Target, name: str, chosen: Options) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if chosen.dry_run else exclusive(target, name, chosen.timeout)


def _release(
    action: Literal["create", "update"],
    target: Target,
    record: Record,
    pinned: Pinned,
    flavor: str | None,
    chosen: Options,
    keep_example: bool,
) -> Outcome:
    with sources.fetch(pinned) as source:
        proposal = Proposal(action, record, source, flavor, chosen)
        if record.running_rollout and proposal.continues(record.running_rollout):
            outcome = _go_on(target, record, proposal)
        elif record.releases and proposal.matches(record.live) and is_intact(target, record):
            outcome = _keep(target, record, proposal)
        else:
            outcome = attempts.until_live(target, record, proposal)
        return dataclasses.replace(outcome, example=_example(source)) if keep_example else outcome


def _example(source: Source) -> Any:
    try:
        return read_example(source)
    except Exception:  # with check_example=false it may be unreadable, and the model is live all the same
        return None


def _go_on(target: Target, record: Record, proposal: Proposal) -> Outcome:
    log.info("%r is already rolling this model out.", record.name)
    if proposal.options.dry_run:
        return Outcome(record, changed=False, plan=plans.make(target, record.name, "none", record.live))
    record = stages.set_options(target, record, proposal.as_given())
    reloads.where_needed(target, record)
    return Outcome(record, changed=False)


def _keep(target: Target, record: Record, proposal: Proposal) -> Outcome:
    log.info("%r is already at this model with these options.", record.name)
    if proposal.options.dry_run:
        return Outcome(record, changed=False, plan=plans.make(target, record.name, "none", record.live))
    record = stages.make_way(target, record, "An update has named the live release again.")
    record = record.with_release(record.live.model_copy(update=proposal.as_given()))
    if record != target.record(record.name):
        target.repository.put(record.name, {RECORD: record.dumps()})
    reloads.where_needed(target, record)
    return Outcome(record, changed=False)
