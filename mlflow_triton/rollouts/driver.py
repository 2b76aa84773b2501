"""Asking how a rollout stands, and moving it on. Any number of processes may do so, and any may be killed."""

from __future__ import annotations

from ..errors import InvalidState, LoadFailed, without_traceback
from ..lifecycle import control, reloads, stages, tallies
from ..lifecycle.status import repair_if_abandoned
from ..lifecycle.switch import exclusive
from ..lifecycle.target import Target
from ..options import GATES, Options
from ..record import RECORD, Record, Rollout
from . import verdict
from .evidence import Evidence
from .results import RolloutStatus
from .verdict import Outcome


def status(target: Target, name: str) -> RolloutStatus:
    repair_if_abandoned(target, name)
    return status_of(tallies.collected(target, target.existing(name)))


def advance(target: Target, name: str, may_pass: bool = True) -> RolloutStatus:
    """Judge the stage, and take the one step that follows. Without a running rollout, nothing changes."""
    with exclusive(target, name, Options().timeout):
        stored = target.existing(name)
        record = tallies.collected(target, stored)
        if record.running_rollout:
            record = _step(target, record, record.running_rollout, record != stored, may_pass)
        return status_of(record)


def _step(target: Target, record: Record, running: Rollout, has_news: bool, may_pass: bool) -> Record:
    options = Options(**running.candidate.options)
    found = verdict.judge(Evidence(running.runs[-1].tallies.values()), options)
    if found.outcome is Outcome.FAIL:
        return stages.abort(target, record, found.reason)
    if found.outcome is Outcome.WAIT or not may_pass:
        if has_news and control.takes_loads(target.replicas[0]):  # a server that polls would load the router again
            target.repository.put(record.name, {RECORD: record.dumps()})
        reloads.where_needed(target, record)
        return record
    if len(running.runs) < len(options.stages):
        return stages.enter(target, record, options.stages[len(running.runs)])
    try:
        return stages.promote(target, record, f"It has passed every stage. {found.reason}")
    except LoadFailed as error:
        reason = " ".join(without_traceback(error.message).split())
        return stages.abort(target, record, f"It has passed every stage, but did not load again. {reason}")


def promote(target: Target, name: str) -> RolloutStatus:
    with exclusive(target, name, Options().timeout):
        record = _running(target, name, "promote")
        return status_of(stages.promote(target, record, f"{target.settings.user} has promoted it."))


def abort(target: Target, name: str) -> RolloutStatus:
    with exclusive(target, name, Options().timeout):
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
        run_id=None,
    )
    rollout = record.rollout
    if rollout is None:
        return result
    options = Options(**rollout.candidate.options)
    evidence = Evidence(rollout.runs[-1].tallies.values())
    return {
        **result,
        "state": rollout.state,
        "stage": rollout.stage,
        "stages": options.stages,
        "candidate": rollout.candidate.id,
        "candidate_uri": rollout.candidate.uri,
        "baseline": rollout.live,
        "baseline_uri": next((each.uri for each in record.releases if each.id == rollout.live), None),
        "reason": rollout.reason or verdict.judge(evidence, options).reason,
        "figures": evidence.figures(),
        "gates": options.model_dump(include={*GATES, "tolerance"}),
        "run_id": rollout.run_id,
    }
