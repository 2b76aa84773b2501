"""The steps of a running rollout. Each writes the record first, and `switch.recover` then makes the rest match it.

The caller holds the lock.
"""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Literal

from mlflow.exceptions import MlflowException

from ..options import Options
from ..record import JOURNAL, RECORD, Journal, Record, Rollout, StageRun, now
from ..runtime import routing
from . import commit, control, failures, routers, switch, tallies
from .target import Target

log = logging.getLogger(__name__)


def by_hand(target: Target) -> str:
    """The reason for an abort that a user has asked for."""
    return f"{target.settings.user} has aborted it."


def enter(target: Target, record: Record, stage: routing.Stage) -> Record:
    assert record.rollout
    runs = [*record.rollout.runs, StageRun(stage=stage, started_at=now())]
    record = _change(target, record, record.rollout.model_copy(update={"runs": runs}))
    log.info("The rollout of %r is at %s.", record.name, routing.describe(stage))
    return record


def set_options(target: Target, record: Record, as_given: dict[str, Any]) -> Record:
    """Give the candidate other gates. The evidence so far stays."""
    running = tallies.collected(target, record).rollout
    assert running
    return _change(
        target, record, running.model_copy(update={"candidate": running.candidate.model_copy(update=as_given)})
    )


def _change(target: Target, record: Record, running: Rollout) -> Record:
    control.check_control(target)
    record = record.model_copy(update={"rollout": running})
    journal = Journal(is_of_rollout=True)
    _commit(target, record, journal)
    switch.recover(target, record.name, journal, target.replicas, Options(**running.candidate.options).timeout)
    return record


def _commit(target: Target, record: Record, journal: Journal) -> None:
    target.repository.put(record.name, {JOURNAL: journal.dumps()})
    target.repository.check_lock(record.name)
    target.repository.put(record.name, {RECORD: record.dumps()})


def _ended(running: Rollout, state: Literal["promoted", "aborted"], reason: str, is_held: bool = False) -> Rollout:
    return running.model_copy(update={"state": state, "reason": reason, "ended_at": now(), "is_held": is_held})


def promote(target: Target, record: Record, reason: str) -> Record:
    """The caller has checked the replicas. If the candidate does not load, this raises and the rollout goes on."""
    assert record.rollout
    candidate = record.rollout.candidate.model_copy(update={"deployed_at": now()})
    planned = record.model_copy(update={"rollout": _ended(record.rollout, "promoted", reason)})
    with commit.kept_files(target, record, candidate) as (candidate, layout):
        return commit.go_live(target, planned, candidate, layout, is_promotion=True).record


def abort(target: Target, record: Record, reason: str, is_held: bool = True) -> Record:
    """It takes effect on the replicas that can be reached, and the next command sees to the others."""
    name, running = record.name, record.rollout
    assert running
    record = record.model_copy(update={"rollout": _ended(running, "aborted", reason, is_held)})
    journal = Journal(is_of_rollout=True, old_config=running.router.replaced_config)
    with switch.recovering(target, name, journal, target.replicas, Options(**record.live.options).timeout):
        _commit(target, record, journal)
        for replica in target.replicas if running.stage != routing.SHADOW else ():
            # This is quick, while the live release may take minutes to load under its own name.
            with contextlib.suppress(MlflowException):
                if routers.served_plan(replica, name):
                    routers.load(target, replica, name, running, stage=0)
        uri = running.candidate.uri
        failures.note(target, record, "rollout", uri, f"Aborted at {routing.describe(running.stage)}. {reason}")
        log.warning("The rollout of %s as %r is aborted at %s. %s", uri, name, routing.describe(running.stage), reason)
    return record


def make_way(target: Target, record: Record, reason: str, is_held: bool = False) -> Record:
    """Abort any rollout that is running, before another change. `record` may have changes that are not stored yet."""
    stored = target.record(record.name)
    if stored is None:
        return record
    if stored.running_rollout:
        stored = abort(target, tallies.collected(target, stored), reason, is_held)
        switch.repair(target, record.name, Options().timeout)  # raises what the abort has only warned of
    return record.model_copy(update={"rollout": stored.rollout})
