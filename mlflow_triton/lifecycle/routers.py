"""Making the repository and the replicas match what the record says of a rollout. All of it is safe to repeat."""

from __future__ import annotations

import json
import logging

from ..errors import InvalidState, LoadFailed
from ..layouts import model_config, rollout
from ..options import Options
from ..record import CANDIDATE, CONFIG, LIVE, Journal, Record, Rollout, config_bytes, is_router_file, side_name
from ..runtime import routing
from ..transports.protocol import ControlTransport, Json
from . import control, health, sides
from .stubs import Stubs
from .target import Target

log = logging.getLogger(__name__)


def plan(name: str, running: Rollout, stage: routing.Stage | None = None) -> routing.Plan:
    """For its current stage, unless another is given."""
    stage = running.stage if stage is None else stage
    gates = Options(**running.candidate.options)
    is_most = isinstance(stage, int) and stage > 50  # the live release would have too few requests to be timed
    return routing.Plan(
        format=routing.FORMAT,
        stage=stage,
        live=running.live,
        candidate=running.candidate.id,
        live_model=side_name(name, LIVE),
        candidate_model=side_name(name, CANDIDATE),
        tolerance=gates.tolerance,
        compares_canary=gates.max_disagreement is not None or is_most,
        max_waiting=running.router.max_waiting,
        max_rows=running.router.max_rows,
        ports=running.router.ports,
    )


def is_off_stage(served: Json, record: Record) -> bool:
    """Whether a config, as a replica reports it, routes otherwise than the record says."""
    found, running = model_config.plan_of(served), record.running_rollout
    if found is None or running is None:
        return bool(found or running)
    return (found["candidate"], found["stage"]) != (running.candidate.id, running.stage)


def served_plan(replica: ControlTransport, name: str) -> routing.Plan | None:
    """None unless the replica serves a router under that name."""
    return model_config.plan_of(control.live_config(replica, name))


def config(name: str, running: Rollout, stage: routing.Stage | None = None) -> bytes:
    made = model_config.parse(running.router.config.encode(), CONFIG)
    made.name = name
    model_config.set_parameters(made, {routing.PLAN: json.dumps(plan(name, running, stage))})
    return model_config.dumps(made)


def load(
    target: Target, replica: ControlTransport, name: str, running: Rollout, stage: routing.Stage | None = None
) -> None:
    marked = control.marked(name, running.live, config(name, running, stage))
    control.load(target, replica, marked, Options(**running.candidate.options).timeout, f"Routing {name!r}")


def is_router_config(text: bytes | None) -> bool:
    return routing.PLAN.encode() in (text or b"")


def restore_files(target: Target, record: Record, journal: Journal) -> None:
    """First of all, so that a server that starts now does the right thing."""
    repository, name, running = target.repository, record.name, record.running_rollout
    present = repository.read(name, CONFIG)
    if running:
        files = rollout.router_files(running.router.version)
        if not files.keys() <= repository.files(name).keys():
            repository.put(name, files)
        wanted: bytes | None = config(name, running)
    else:
        wanted = config_bytes(journal.old_config) if is_router_config(present) else present
    if wanted == present:
        return
    if wanted is None:
        repository.remove(name, [CONFIG])
    else:
        repository.put(name, {CONFIG: wanted})


def load_missing(target: Target, name: str, running: Rollout, is_start: bool = False) -> None:
    """Have each replica serve the current stage. One without the live side keeps what it has, which may answer."""
    for replica in target.in_turn():
        _load_sides(target, replica, name, running, is_start)
        has_live_side = control.serves(replica, side_name(name, LIVE)) == running.live
        if has_live_side and served_plan(replica, name) != plan(name, running):
            load(target, replica, name, running)


def _load_sides(target: Target, replica: ControlTransport, name: str, running: Rollout, is_start: bool) -> None:
    """A candidate that has died stays so, since its failures are evidence."""
    for role, release in ((LIVE, running.live), (CANDIDATE, running.candidate.id)):
        side = side_name(name, role)
        served = control.live_config(replica, side)
        # A replica that restarted while the side was being added has loaded the stand-in.
        if model_config.parameter(served, model_config.RELEASE) == release and (
            role == CANDIDATE or not health.check(replica, served, Stubs(replica.address)).needs_reload
        ):
            continue
        marked = control.marked(side, release, target.repository.read(side, CONFIG))
        try:
            control.load(target, replica, marked, Options(**running.candidate.options).timeout)
        except (LoadFailed, InvalidState) as error:
            if is_start:
                raise
            log.warning("%s", error.message)  # raising would stand in the way of an abort


def take_down(target: Target, record: Record, timeout_s: float) -> None:
    """Remove what a rollout that has ended, or has failed to start, has left."""
    repository, name = target.repository, record.name
    present = sides.present(target, name)
    if side_name(name, CANDIDATE) in present:  # first, since the next load may need its memory
        sides.remove(target, side_name(name, CANDIDATE), timeout_s)
    if any(map(is_router_file, repository.files(name))):  # then a replica may serve the router, or be loading it
        _load_live(target, record, timeout_s)
        repository.remove(name, list(filter(is_router_file, repository.files(name))))
    is_needed = any(served_plan(replica, name) for replica in target.replicas)
    if side_name(name, LIVE) in present and not is_needed:
        sides.remove(target, side_name(name, LIVE), timeout_s)


def _load_live(target: Target, record: Record, timeout_s: float) -> None:
    marked = control.marked(record.name, record.live.id, target.repository.read(record.name, CONFIG))
    for replica in target.in_turn():
        try:
            control.load(target, replica, marked, timeout_s)
        except LoadFailed as error:
            log.warning("%s\nThe live release goes on answering through the rollout's router.", error.message)
