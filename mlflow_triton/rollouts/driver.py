"""Asking how a rollout stands, and moving it on. Any number of processes may do so, and any may be killed."""

from __future__ import annotations

import contextlib
import logging

from ..errors import InvalidState, LoadFailed, NotFound, TimedOut, Unavailable, without_traceback
from ..lifecycle import control, reloads, stages, tallies
from ..lifecycle.status import repair_if_abandoned
from ..lifecycle.switch import exclusive, exclusive_for_abort
from ..lifecycle.target import Target
from ..options import GATES, Options
from ..record import RECORD, Record, Rollout
from . import verdict
from .evidence import Evidence
from .results import RolloutStatus
from .verdict import Outcome

log = logging.getLogger(__name__)


def status(target: Target, name: str) -> RolloutStatus:
    repair_if_abandoned(target, name)
    return status_of(tallies.collected(target, target.existing(name)))


def advance(target: Target, name: str, may_pass: bool = True) -> RolloutStatus:
    """Judge the stage, and take the one step that follows. Without a running rollout, nothing changes."""
    with exclusive_for_abort(target, name, Options().timeout):
        stored = target.existing(name)
        record = tallies.collected(target, stored)
        if record.running_rollout:
            record = _step(target, record, record.running_rollout, record != stored, may_pass)
        return status_of(record)


def _step(target: Target, record: Record, running: Rollout, has_news: bool, may_pass: bool) -> Record:
    options = Options(**running.candidate.options)
    found = _judged(running)
    if found.outcome is Outcome.FAIL:
        return stages.abort(target, record, found.reason)
    if found.outcome is Outcome.WAIT or not may_pass:
        if has_news and not _polls(target):  # a server that polls would load the router again
            target.repository.put(record.name, {RECORD: record.dumps()})
        reloads.where_needed(target, record)
        return record
    if len(running.runs) < len(options.stages):
        return stages.enter(target, record, options.stages[len(running.runs)])
    control.check_control(target)
    try:
        return stages.promote(target, record, f"It has passed every stage. {found.reason}")
    except (LoadFailed, TimedOut, InvalidState, NotFound) as error:  # trying again would load yet another copy
        reason = " ".join(without_traceback(error.message).split())
        return stages.abort(target, record, f"It has passed every stage, but did not load again. {reason}")


def _judged(rollout: Rollout) -> verdict.Verdict:
    return verdict.judge(Evidence(rollout.runs[-1].tallies.values()), Options(**rollout.candidate.options))


def _polls(target: Target) -> bool:
    for replica in target.replicas:
        with contextlib.suppress(Unavailable):
            return not control.takes_loads(replica)
    return False


def promote(target: Target, name: str) -> RolloutStatus:
    with exclusive(target, name, Options().timeout):
        record = _running(target, name, "promote")
        assert record.rollout
        reason = f"{target.settings.user} has promoted it."
        found = _judged(record.rollout)
        if found.outcome is Outcome.FAIL:
            log.warning(
                "%r is promoted although it has failed its stage. A rollback undoes that. %s", name, found.reason
            )
            reason += f" It had failed its stage. {found.reason}"
        control.check_control(target)
        return status_of(stages.promote(target, record, reason))


def withdraw(target: Target, name: str, candidate: str, reason: str) -> None:
    """Abort the rollout if it is still that of this release, which may be tried again."""
    with exclusive_for_abort(target, name, Options().timeout):
        record = target.existing(name)
        if record.running_rollout and record.running_rollout.candidate.id == candidate:
            stages.abort(target, tallies.collected(target, record), reason, is_held=False)


def abort(target: Target, name: str) -> RolloutStatus:
    with exclusive_for_abort(target, name, Options().timeout):
        record = _running(target, name, "abort")
        return status_of(stages.abort(target, record, stages.by_hand(target)))


def _running(target: Target, name: str, verb: str) -> Record:
    record = target.existing(name)
    if record.running_rollout is None:
        latest = f"The last one was {record.rollout.state}" if record.rollout else "An update with rollout= starts one"
        raise InvalidState(f"{name!r} has no running rollout to {verb}. {latest}.")
    return tallies.collected(target, record)


def status_of(record: Record) -> RolloutStatus:
    result = RolloutStatus(
        name=record.name,
        state="none",
        stage=None,
        stages=[],
        live=record.live.id,
        candidate=None,
        candidate_uri=None,
        baseline=None,
        baseline_uri=None,
        reason="",
        figures=Evidence([]).figures(),
        gates={},
        ended_at=None,
        run_id=None,
    )
    rollout = record.rollout
    if rollout is None:
        return result
    options = Options(**rollout.candidate.options)
    return {
        **result,
        "state": rollout.state,
        "stage": rollout.stage,
        "stages": options.stages,
        "candidate": rollout.candidate.id,
        "candidate_uri": rollout.candidate.uri,
        "baseline": rollout.live,
        "baseline_uri": next((each.uri for each in record.releases if each.id == rollout.live), None),
        "reason": rollout.reason or _judged(rollout).reason,
        "figures": Evidence(rollout.runs[-1].tallies.values()).figures(),
        "gates": options.model_dump(include={*GATES, "tolerance"}),
        "ended_at": rollout.ended_at,
        "run_id": rollout.run_id,
    }
