"""Starting a rollout. The record is written last, so a start that fails or is killed leaves no trace."""

from __future__ import annotations

import contextlib
import functools
import logging

from ..errors import InvalidState, LoadFailed, NotFound
from ..inference import spec
from ..inference.spec import ModelSpec
from ..layouts import model_config, ports, rollout
from ..layouts.base import Layout
from ..options import Options
from ..record import (
    CANDIDATE,
    CONFIG,
    JOURNAL,
    LIVE,
    RECORD,
    Files,
    Journal,
    Record,
    Release,
    Rollout,
    Router,
    StageRun,
    config_text,
    content,
    now,
    side_name,
)
from ..schema import ModelKind
from ..transports.protocol import ControlTransport
from . import checks, commit, interfaces, kept, locking, reloads, routers, sides, splitting, switch
from .digests import is_own_file
from .target import Target

log = logging.getLogger(__name__)

_LIVE = "the live release"
_CANDIDATE = "the candidate"


def can_start(target: Target, record: Record, layout: Layout, is_dry_run: bool) -> bool:
    """False if the live release does not load, so that it has no callers. Raises if the requests cannot be split."""
    name = record.name
    live = interfaces.served(target.server, name) if is_dry_run else _live_release(target, name)
    if live is None and is_dry_run:
        log.warning("%r is not serving, so it is not known whether its requests can be split.", name)
    if live is None:
        return is_dry_run
    splitting.check_alone(name, live, _LIVE)
    splitting.check_versions(name, target.server.call(lambda replica: replica.metadata(name))["versions"], _LIVE)
    config = model_config.parse(content(layout.files, CONFIG) or b"", CONFIG)
    if model_config.is_complete(config):
        _check_candidate(target, live, spec.from_stored_config(name, config), layout)
    else:  # the tensors are known only after the load
        del config.input[:]
        del config.output[:]
        splitting.check_alone(name, spec.from_stored_config(name, config), _CANDIDATE)
    return True


def _live_release(target: Target, name: str) -> ModelSpec | None:
    """A server that does not answer is no reason to skip a rollout, so that raises."""
    with contextlib.suppress(NotFound):
        return checks.described(target.server, name)
    try:
        reloads.where_needed(target, target.existing(name))
    except (LoadFailed, InvalidState) as error:
        log.warning("The update skips its rollout, since the live release does not load. %s", error.message)
        return None
    return checks.described(target.server, name)


def _check_candidate(target: Target, live: ModelSpec, candidate: ModelSpec, layout: Layout) -> None:
    splitting.check_alone(live.name, candidate, _CANDIDATE)
    of_live = functools.partial(target.repository.read, live.name)
    splitting.check_pair(live.name, live, candidate, of_live, functools.partial(content, layout.files))


def start(target: Target, record: Record, candidate: Release, layout: Layout) -> Record:
    """Return once the first stage is on. The caller holds the lock, and no other rollout is running."""
    repository, name = target.repository, record.name
    options = Options(**candidate.options)
    record = commit.with_edits_kept(target, record)
    reloads.before_replacing(target, name)
    own_config = repository.read(name, CONFIG)
    journal = Journal(is_of_rollout=True, old_config=config_text(own_config))
    with switch.recovering(target, name, journal, target.replicas, options.timeout):
        repository.put(name, {JOURNAL: journal.dumps()})
        _clear_leftovers(target, record, options.timeout)
        if record.live.action == "found" and record.live.fingerprint is None:
            record = record.with_release(switch.archive_found(target, name, record.live, own_config))
        live = checks.described(target.server, name)
        files = kept.add_candidate(target, record, candidate, layout.files)
        candidate, loaded = _add_candidate(target, live, candidate, files, layout)
        _add_live(target, record)
        running = Rollout(
            live=record.live.id,
            candidate=candidate.model_copy(update={"interface": interfaces.of(loaded)}),
            runs=[StageRun(stage=options.stages[0], started_at=now())],
            router=_router(target, record, live, loaded, journal.old_config),
        )
        repository.put(name, rollout.router_files(running.router.version))
        routers.load_missing(target, name, running, is_start=True)
        record = record.model_copy(update={"rollout": running})
        repository.check_lock(name)
        repository.put(name, {RECORD: record.dumps()})
    return record


def _clear_leftovers(target: Target, record: Record, timeout_s: float) -> None:
    """The last rollout's router stays if the live release did not load again, and version 1.0 deletes no side."""
    if sides.present(target, record.name):
        reloads.where_needed(target, record)
        routers.take_down(target, record, timeout_s)


def _add_candidate(
    target: Target, live: ModelSpec, candidate: Release, files: Files, layout: Layout
) -> tuple[Release, ModelSpec]:
    side = side_name(live.name, CANDIDATE)
    loaded: list[ModelSpec] = []

    def check(replica: ControlTransport) -> None:
        nonlocal candidate
        candidate = locking.after_load(target, replica, side, candidate, layout.files)
        splitting.check_versions(live.name, sides.served_versions(replica, side), _CANDIDATE)
        _check_candidate(target, live, checks.described(target.server.only(replica), side), layout)
        loaded.append(checks.loaded_release(target.server.only(replica), side, candidate, layout))

    files = rollout.never_idle(candidate, rollout.side_files(live.name, files))
    sides.add(target, side, candidate, files, Options(**candidate.options).timeout, check)
    return candidate, loaded[-1]


def _add_live(target: Target, record: Record) -> None:
    name, live = record.name, record.live
    with target.repository.present(name) as present:
        files = {path: source for path, source in present.items() if is_own_file(live.id, path, present)}
        try:
            sides.add(
                target, side_name(name, LIVE), live, rollout.side_files(name, files), Options(**live.options).timeout
            )
        except LoadFailed as error:
            raise InvalidState(f"{error.message}\nA rollout loads it a second time. {splitting.REMEDY}") from error


def _router(target: Target, record: Record, live: ModelSpec, candidate: ModelSpec, own_config: str | None) -> Router:
    (version,) = sides.served_versions(target.replicas[0], side_name(record.name, LIVE))
    policy = live.config.get("dynamic_batching", {}).get("default_queue_policy", {})
    needs_ports = live.model_kind is ModelKind.PYFUNC and candidate.model_kind is not ModelKind.PYFUNC
    by_side = {side: ports.from_signature(live.signature.get(side, []), side[:-1]) for side in ("inputs", "outputs")}
    return Router(
        config=model_config.dumps(rollout.router_config(live.config, version, record.live)).decode(),
        replaced_config=own_config,
        version=version,
        max_waiting=Options(**record.live.options).max_queue_size or policy.get("max_queue_size", 0),
        max_rows=candidate.max_batch_size,
        ports=by_side if needs_ports else None,
    )
