"""One pass: compare the file with what is recorded and what is live, and close each gap."""

from __future__ import annotations

import functools
import logging
import threading
import time
from dataclasses import replace

from mlflow.exceptions import MlflowException

from .. import lifecycle, rollouts, sources
from ..errors import AlreadyExists, ConnectionLost, Denied, InvalidState, Unavailable, translated
from ..lifecycle import status
from ..lifecycle.health import UNREACHABLE
from ..lifecycle.replica_view import is_behind
from ..lifecycle.results import DeploymentStatus, ReplicaStatus
from ..lifecycle.target import Target
from ..options import FIELDS, Options
from ..record import Record, Release
from ..runtime.constants import READY, RESTARTING
from ..session import Session
from ..settings import Settings
from ..sources.listing import Listing
from ..sources.registry import Registry
from ..sources.tags import Tagger
from .backoff import AFTER_A_CRASH_S, Backoff
from .file import SyncFile, Wanted
from .result import Result

log = logging.getLogger(__name__)

MAX_LOG_CHARS = 1000
FRESH_S = 5.0
"""For this long, a pass goes by the records that it has read at its start."""
_BEYOND_A_RELOAD = (UNREACHABLE, RESTARTING)


class Reconciler:
    """What it remembers only spares work, so it may be killed at any time, and two may run at once."""

    def __init__(
        self,
        target_uri: str,
        settings: Settings,
        *,
        dry_run: bool = False,
        take_over: bool = False,
        stop: threading.Event | None = None,
    ) -> None:
        self.target_uri = target_uri
        self._session = Session(target_uri, settings.model_copy(update={"user": f"sync as {settings.user}"}))
        self._dry_run = dry_run
        self._take_over = take_over
        self._stop = stop or threading.Event()
        self._registry = Registry(self._stop)
        self._tagger = Tagger(self._session.label, self._registry)
        self._listing = Listing(self._registry, [])
        self._backoffs: dict[tuple[str, bool], Backoff] = {}
        self._last_lines: dict[str, str] = {}

    def close(self) -> None:
        self._session.close()

    @translated
    def run(self, file: SyncFile) -> list[Result]:
        target = self._session.target()
        self._registry.outage = None
        rows, records = status.with_records(target, repair=not self._dry_run)
        fresh_until = time.monotonic() + FRESH_S
        deployed = {each["name"]: each for each in rows}
        self._listing = self._tagger.listing = Listing(
            self._registry, (each.model for each in file.deployments.values())
        )
        # First, and without the registry: whatever else is wrong, the last good releases should serve.
        reloads = {}
        for name in file.deployments:
            if _needs_reload(deployed.get(name)) and not self._stop.is_set():
                reloads[name] = self._attempt(
                    target, Result(name, "reload", False, deployed[name]["resolved_uri"]), file
                )
            else:  # it may have recovered by itself, and its next fault must not wait out the old pause
                self._backoffs.pop((name, True), None)
        results = []
        for name in [*file.deployments, *_to_prune(file, deployed)]:
            if self._stop.is_set():
                break
            try:
                if name in file.deployments:
                    known = records.get(name) if time.monotonic() < fresh_until and name not in reloads else None
                    result = self._reconcile(target, name, file, deployed.get(name), known, reloads.get(name))
                else:
                    result = self._prune(target, name)
            except MlflowException as error:
                result = Result(name, "none", False, error=error.message)
            if not self._dry_run:
                self._log(result)
            results.append(result)
        return results

    def _log(self, result: Result) -> None:
        """One line for each change. A problem that lasts is logged once."""
        line = " ".join(str(result).split())[:MAX_LOG_CHARS]
        if result.changed:
            log.info("%s", line)
        elif not result.in_step and line != self._last_lines.get(result.name):
            log.log(logging.INFO if result.action == "rollout" and not result.error else logging.WARNING, "%s", line)
        self._last_lines[result.name] = line

    def _resolve(self, uri: str) -> str:
        pinned = self._registry.ask(lambda: sources.pin(uri)) if uri.startswith("models:") else sources.pin(uri)
        return sources.public(pinned.uri)

    def _check_owner(self, file: SyncFile, record: Record) -> None:
        if record.managed_by and not file.owns(record.managed_by) and not self._take_over:
            raise InvalidState(
                f"It belongs to the sync file of {record.managed_by}, and this file's owner is {file.owner}. Remove "
                "it from one of them. To move it to this file, run `mlflow-triton sync --once --take-over`."
            )

    @translated
    def _reconcile(
        self,
        target: Target,
        name: str,
        file: SyncFile,
        deployed: DeploymentStatus | None,
        record: Record | None,
        reload: Result | None,
    ) -> Result:
        wanted = file.deployments[name]
        if deployed and (record is None or record.running_rollout):
            record = target.record(name)
        if record is None:
            return self._attempt(target, Result(name, "create", False, self._resolve(wanted.model)), file)
        self._check_owner(file, record)
        is_claimed = self._take_over or file.owns(record.managed_by)
        if is_claimed and record.managed_by != file.owner and not self._dry_run:
            record = lifecycle.set_owner(target, name, file.owner)

        try:
            # The listing may have aged during the pass, so it can only confirm what is live.
            listed = None if record.running_rollout else self._listing.resolved(wanted.model)
            uri = listed if listed and listed == record.live.resolved_uri else self._resolve(wanted.model)
        except MlflowException:
            if record.running_rollout and not self._dry_run:  # a bad canary must not outlast the registry's outage
                rollouts.advance(target, name, may_pass=False)
            raise
        if record.rollout and (result := self._follow_rollout(target, record, wanted, uri)):
            return result
        record = target.existing(name) if record.running_rollout else record
        matches = _matches(record.live, wanted, uri)
        is_damaged = reload is not None and bool(reload.error) and not lifecycle.is_intact(target, record)
        is_held = record.rolled_back_from == uri
        hold_has_ended = record.rolled_back_from is not None and not is_held
        if is_damaged or hold_has_ended or record.running_rollout or not (matches or is_held):
            return self._attempt(target, Result(name, "update", False, uri), file)
        if not self._dry_run:
            self._tagger.live(record)
        if not matches:
            return Result(name, "hold", False, uri)
        outage = next((each["reason"] for each in _replicas(deployed) if each["state"] in _BEYOND_A_RELOAD), None)
        return reload or Result(name, "none", not outage, uri, outage)

    def _follow_rollout(self, target: Target, record: Record, wanted: Wanted, uri: str) -> Result | None:
        """None unless the file names the candidate of a rollout that is running, or that was aborted."""
        name, rollout = record.name, record.rollout
        assert rollout
        gates = Options(**rollout.candidate.options).of_rollout()
        is_wanted = _matches(rollout.candidate, wanted, uri) and gates == wanted.options.of_rollout()
        was_running = rollout.state == "running"
        if not self._dry_run and (was_running or rollout.is_held or not rollout.is_reported):
            if was_running and rollout.candidate.resolved_uri != uri:
                rollouts.withdraw(target, name, rollout.candidate.id, f"Sync now wants {uri}.")
            elif was_running:  # with other options it is still judged, since the update to those may be refused
                rollouts.advance(target, name, may_pass=is_wanted)
            rollouts.report(target, name, self._registry)
            record = lifecycle.lift_hold(target, name) if rollout.is_held and not is_wanted else target.existing(name)
            rollout = record.rollout or rollout
        if is_wanted and rollout.state == "running":
            return Result(name, "rollout", False, uri, stage=rollout.stage)
        if is_wanted and rollout.is_held and not _matches(record.live, wanted, uri):
            return Result(name, "abort", False, uri, rollout.reason)
        if is_wanted and was_running and rollout.state == "promoted":
            self._tagger.live(record)
            return Result(name, "update", True, uri)
        return None

    def _attempt(self, target: Target, plan: Result, file: SyncFile) -> Result:
        if self._dry_run:
            return plan
        wanted = file.deployments[plan.name]
        is_reload = plan.action == "reload"
        key = (plan.name, is_reload)
        change = (plan.model, wanted, lifecycle.config_digest(wanted.options))
        backoff = self._backoffs.get(key)
        if backoff is None or backoff.change != change:
            backoff = self._backoffs[key] = Backoff(change)
        if backoff.is_waiting():
            return replace(plan, error=backoff.error)
        try:
            record = _reload(target, plan.name) if is_reload else self._deploy(target, plan, file)
        except ConnectionLost as error:  # if the version brings replicas down, each must return before the next try
            backoff.note_failure(error.message, AFTER_A_CRASH_S)
            return replace(plan, error=error.message)
        except (Unavailable, Denied) as error:  # not the version's fault, and cheap to try again
            return replace(plan, error=error.message)
        except MlflowException as error:
            backoff.note_failure(error.message)
            if not is_reload and plan.model:
                current = target.record(plan.name)
                if current is None or current.live.resolved_uri != plan.model:  # else only its new options failed
                    self._tagger.failed(plan.name, plan.model, error.message)
            return replace(plan, error=error.message)
        del self._backoffs[key]
        if not is_reload:
            self._tagger.live(record)
        if not is_reload and (running := record.running_rollout):
            return Result(plan.name, "rollout", False, running.candidate.resolved_uri, stage=running.stage)
        return replace(plan, in_step=True, model=record.live.resolved_uri)

    @translated
    def _deploy(self, target: Target, plan: Result, file: SyncFile) -> Record:
        """The URI is pinned again under the deployment's lock, so a slower copy cannot put an older version back."""
        name = plan.name
        wanted = file.deployments[name]
        if wanted.model.startswith(("models:", "runs:")):
            # A fixed version was pinned without a call, and a download from a silent registry would hold the lock.
            self._registry.ask(lambda: sources.stored_locally(sources.pin(wanted.model)))
        # The file is the whole truth: an option that it does not name goes back to its default.
        config = {**dict.fromkeys(FIELDS.keys() - {"version"}), **wanted.options.stored()}
        if plan.action == "create":
            try:
                config["overwrite"] = wanted.options.overwrite
                return lifecycle.create(target, name, wanted.model, wanted.flavor, config, file.owner).record
            except AlreadyExists:
                if target.record(name) is None:  # else another copy was quicker
                    raise
        check_owner = functools.partial(self._check_owner, file)
        return lifecycle.update(target, name, wanted.model, wanted.flavor, config, file.owner, check_owner).record

    @translated
    def _prune(self, target: Target, name: str) -> Result:
        record = target.existing(name)
        if not self._dry_run:
            lifecycle.delete(target, name)
            self._tagger.gone(record)
        return Result(name, "delete", not self._dry_run, record.live.resolved_uri)


@translated
def _reload(target: Target, name: str) -> Record:
    record = target.existing(name)
    if record.live.fingerprint and not lifecycle.is_intact(target, record):
        raise InvalidState("Its files in the repository have changed.")
    return lifecycle.reload(target, name)


def _to_prune(file: SyncFile, deployed: dict[str, DeploymentStatus]) -> list[str]:
    if not file.prune:
        return []
    unnamed = sorted(deployed.keys() - file.deployments.keys())
    return [name for name in unnamed if file.owns(deployed[name].get("managed_by"))]


def _replicas(deployed: DeploymentStatus | None) -> list[ReplicaStatus]:
    return deployed.get("replicas", []) if deployed else []


def _needs_reload(deployed: DeploymentStatus | None) -> bool:
    """A replica that is only busy has a reason too."""
    return any(each["state"] not in (READY, *_BEYOND_A_RELOAD) or is_behind(each) for each in _replicas(deployed))


def _matches(release: Release, wanted: Wanted, uri: str) -> bool:
    flavor = "python_function" if wanted.flavor == "pyfunc" else wanted.flavor
    return (
        release.resolved_uri == uri
        and Options(**release.options).effective() == wanted.options.effective()
        and release.details.get("config_digest") == lifecycle.config_digest(wanted.options)
        and flavor in (None, release.flavor)
    )
