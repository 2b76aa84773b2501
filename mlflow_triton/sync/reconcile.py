"""One pass: compare the file with what is recorded and what is live, and close each gap."""

from __future__ import annotations

import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from mlflow.exceptions import MlflowException

from .. import lifecycle, sources
from ..deployments import TritonPlugin
from ..errors import AlreadyExists, Denied, InvalidState, Unavailable, translated
from ..lifecycle import status
from ..lifecycle.results import DeploymentStatus
from ..lifecycle.target import Target
from ..options import Options
from ..record import Record
from ..transports.addresses import LOCAL_TARGET, parse_target
from .file import SyncFile, Wanted
from .registry import Registry
from .tags import Tagger

log = logging.getLogger(__name__)

FIRST_RETRY_S = 300.0
LAST_RETRY_S = 3600.0


@dataclasses.dataclass
class Result:
    name: str
    action: str
    """What was done, or in a dry run would be: none, create, update, reload, delete or hold."""
    in_step: bool
    model: str | None = None
    error: str | None = None

    def __str__(self) -> str:
        if self.error:
            return f"{self.name}: {'not in step' if self.action == 'none' else f'{self.action} failed'}: {self.error}"
        if self.action == "hold":
            return f"{self.name}: rolled back by hand, and held there until its model is no longer {self.model}"
        return f"{self.name}: {'in step at' if self.action == 'none' else self.action} {self.model}"


@dataclasses.dataclass
class _Failure:
    attempt: tuple[Any, ...]
    error: str
    pause_s: float
    retry_at: float


class Reconciler:
    """What it remembers only spares work, so it may be killed at any time, and two may run at once."""

    def __init__(
        self, target: str, dry_run: bool = False, stop: threading.Event | None = None, take_over: bool = False
    ) -> None:
        self.target_uri, self._client = target, TritonPlugin(target)
        self._dry_run, self._stop, self._take_over = dry_run, stop or threading.Event(), take_over
        self._registry = Registry(self._stop)
        where = ",".join(map(str, parse_target(target, self._client.settings.url) or ())) or LOCAL_TARGET
        self._tagger = Tagger(where, self._registry)
        self._failures: dict[str, _Failure] = {}
        self._said: dict[str, str] = {}

    @translated
    def run(self, file: SyncFile) -> list[Result]:
        target, self._registry.outage = self._client.target(), None
        rows = {row["name"]: row for row in status.list_all(target, repair=not self._dry_run)}
        # First, and without the registry: whatever else is wrong, the last good releases should serve.
        reloads = {
            name: self._attempt(target, Result(name, "reload", False, rows[name]["resolved_uri"]), file)
            for name in file.deployments
            if _needs_reload(rows.get(name)) and not self._stop.is_set()
        }
        results = []
        for name in [*file.deployments, *(sorted(rows.keys() - file.deployments.keys()) if file.prune else ())]:
            if self._stop.is_set():
                break
            try:
                if name in file.deployments:
                    result = self._deployment(target, name, file, rows.get(name), reloads.get(name))
                elif rows[name].get("managed_by") in (file.owner, file.path):
                    result = self._prune(target, name)
                else:
                    continue
            except MlflowException as error:
                result = Result(name, "none", False, error=error.message)
            self._report(result)
            results.append(result)
        return results

    def _report(self, result: Result) -> None:
        """One line for each change. What goes on being so is said once."""
        line = " ".join(str(result).split())[:1000]
        changed = result.in_step and result.action != "none"
        if not self._dry_run and (changed or (not result.in_step and self._said.get(result.name) != line)):
            log.log(logging.INFO if changed else logging.WARNING, "%s", line)
        self._said[result.name] = line

    def _pin(self, uri: str) -> sources.Pinned:
        return self._registry.ask(lambda: sources.pin(uri)) if uri.startswith("models:") else sources.pin(uri)

    def _check_owner(self, file: SyncFile, record: Record) -> None:
        """A file that has just been given an `owner` still owns what it made under its path."""
        if record.managed_by not in (None, file.owner, file.path) and not self._take_over:
            raise InvalidState(
                f"It belongs to the sync file of {record.managed_by}, and this file's owner is {file.owner}. Remove "
                "it from one of them. To move it to this file, run `mlflow-triton sync --once --take-over`."
            )

    @translated
    def _deployment(
        self, target: Target, name: str, file: SyncFile, row: DeploymentStatus | None, reloaded: Result | None
    ) -> Result:
        record, wanted = target.record(name) if row else None, file.deployments[name]
        if record:
            self._check_owner(file, record)
            is_claimed = self._take_over or record.managed_by == file.path
            if is_claimed and record.managed_by != file.owner and not self._dry_run:
                record = lifecycle.set_owner(target, name, file.owner)
        uri = sources.public(self._pin(wanted.model).uri)
        if record is None:
            return self._attempt(target, Result(name, "create", False, uri), file)
        if reloaded and reloaded.error and not lifecycle.is_intact(target, record):
            return self._attempt(target, Result(name, "update", False, uri), file)
        matches = _matches(record, wanted, uri)
        if record.rolled_back_from == uri and not matches:
            result = Result(name, "hold", False, uri)
        elif not matches or record.rolled_back_from not in (None, uri):
            return self._attempt(target, Result(name, "update", False, uri), file)
        else:
            replicas = row.get("replicas", ()) if row else ()
            down = next((each["reason"] for each in replicas if each["state"] == "UNREACHABLE"), None)
            result = reloaded or Result(name, "none", not down, uri, down)
        if not self._dry_run:
            self._tagger.live(record)
        return result

    def _attempt(self, target: Target, plan: Result, file: SyncFile) -> Result:
        if self._dry_run:
            return plan
        wanted, reloading = file.deployments[plan.name], plan.action == "reload"
        key, attempt = f"{plan.name}/{reloading}", (plan.model, wanted, lifecycle.config_digest(wanted.options))
        last = self._failures.get(key)
        last = last if last and last.attempt == attempt else None
        if last and time.monotonic() < last.retry_at:
            return dataclasses.replace(plan, error=last.error)
        try:
            if not reloading and wanted.model.startswith(("models:", "runs:")):
                # A fixed version was pinned without a call, and a download from a silent registry would hold the lock.
                self._registry.ask(lambda: sources.stored_locally(sources.pin(wanted.model)))
            record = _change(target, plan, wanted, file.owner, functools.partial(self._check_owner, file))
        except (Unavailable, Denied) as error:  # not the version's fault, and cheap to try again
            return dataclasses.replace(plan, error=error.message)
        except MlflowException as error:
            pause_s = min(last.pause_s * 2, LAST_RETRY_S) if last else FIRST_RETRY_S
            self._failures[key] = _Failure(attempt, error.message, pause_s, time.monotonic() + pause_s)
            current = None if reloading else target.record(plan.name)
            if not reloading and plan.model and (current is None or current.live.resolved_uri != plan.model):
                self._tagger.failed(plan.name, plan.model, error.message)
            return dataclasses.replace(plan, error=error.message)
        self._failures.pop(key, None)
        if not reloading:
            self._tagger.live(record)
        return dataclasses.replace(plan, in_step=True, model=record.live.resolved_uri)

    @translated
    def _prune(self, target: Target, name: str) -> Result:
        record = target.existing(name)
        if not self._dry_run:
            lifecycle.delete(target, name)
            self._tagger.gone(record)
        return Result(name, "delete", not self._dry_run, record.live.resolved_uri)


def _needs_reload(row: DeploymentStatus | None) -> bool:
    return any(each["state"] != "UNREACHABLE" and each["reason"] for each in (row.get("replicas", ()) if row else ()))


def _matches(record: Record, wanted: Wanted, uri: str) -> bool:
    live = record.live
    return (
        live.resolved_uri == uri
        and Options(**live.options).effective() == wanted.options.effective()
        and live.details.get("config_digest") == lifecycle.config_digest(wanted.options)
        and {"pyfunc": "python_function"}.get(wanted.flavor or "", wanted.flavor) in (None, live.flavor)
    )


@translated
def _change(target: Target, plan: Result, wanted: Wanted, owner: str, admit: Callable[[Record], None]) -> Record:
    """The URI is pinned again under the deployment's lock, so a slower copy cannot put an older version back."""
    if plan.action == "reload":
        record = target.existing(plan.name)
        if record.live.fingerprint and not lifecycle.is_intact(target, record):
            raise InvalidState("Its files in the repository have changed.")
        return lifecycle.reload(target, plan.name)
    # The file is the whole truth: an option that it does not name goes back to its default.
    config = {**dict.fromkeys(Options.model_fields.keys() - {"version"}), **wanted.options.stored()}
    if plan.action == "create":
        try:
            config["overwrite"] = wanted.options.overwrite
            return lifecycle.create(target, plan.name, wanted.model, wanted.flavor, config, owner).record
        except AlreadyExists:
            if target.record(plan.name) is None:  # else another copy was quicker
                raise
    return lifecycle.update(target, plan.name, wanted.model, wanted.flavor, config, owner, admit).record
