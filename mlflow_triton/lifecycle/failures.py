"""Keeping the updates, rollbacks and rollouts that failed, for the history."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from mlflow.exceptions import MlflowException

from ..errors import InvalidState, without_traceback
from ..record import Failure, Failures, NewerFormat, Record, now
from ..runtime.redaction import redact, without_middle
from ..text import one_line
from .target import Target

log = logging.getLogger(__name__)

KEPT_FAILURES = 20
MAX_ERROR_CHARS = 1000


def read(target: Target, name: str) -> list[Failure]:
    """A list that cannot be read counts as empty: it must not stand in the way of a rollback."""
    try:
        return _stored(target, name)
    except NewerFormat as error:
        log.warning("%s", error)
        return []


def _stored(target: Target, name: str) -> list[Failure]:
    data = target.repository.read_failures(name)
    try:
        return [] if data is None else Failures.loads(data, f"The list of failed attempts on {name!r}").attempts
    except NewerFormat:
        raise
    except InvalidState:
        log.warning("The list of failed attempts on %r is damaged. The next failure starts a new one.", name)
        return []


def clear(target: Target, name: str) -> None:
    if target.repository.read_failures(name) is not None:
        target.repository.put_failures(name, None)


@contextlib.contextmanager
def recording(target: Target, record: Record, action: str, model_uri: str) -> Iterator[Failure]:
    """Keep the attempt if the block fails before its commit. The caller holds the lock."""
    failure = _attempt(target, record, action, model_uri)
    try:
        yield failure
    except BaseException as error:
        failure.error = _reason(error)
        # What made the change fail, such as a full disk, can also refuse the note.
        with contextlib.suppress(MlflowException, OSError):
            target.repository.check_lock(record.name)
            if target.existing(record.name).live.id == record.live.id:
                _add(target, record.name, failure)
        raise


def note(target: Target, record: Record, action: str, model_uri: str, reason: str) -> None:
    """Keep an attempt that has failed without an exception. The caller holds the lock."""
    failure = _attempt(target, record, action, model_uri)
    failure.error = without_middle(reason, MAX_ERROR_CHARS)
    with contextlib.suppress(MlflowException, OSError):
        _add(target, record.name, failure)


def _attempt(target: Target, record: Record, action: str, model_uri: str) -> Failure:
    user = target.settings.user
    return Failure(
        action=action, model_uri=model_uri, attempted_at=now(), attempted_by=user, live_release=record.live.id
    )


def _add(target: Target, name: str, failure: Failure) -> None:
    attempts = _stored(target, name)
    what_failed = {"action", "model_uri", "error", "live_release"}
    if attempts and attempts[0].model_dump(include=what_failed) == failure.model_dump(include=what_failed):
        failure.times += attempts.pop(0).times  # sync's retries must not push the others out
    target.repository.put_failures(name, Failures(attempts=[failure, *attempts][:KEPT_FAILURES]).dumps())


def _reason(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return _reason(error.__cause__) if error.__cause__ else "It was interrupted."
    text = error.message if isinstance(error, MlflowException) else f"{type(error).__name__}: {error}"
    return without_middle(one_line(" ".join(without_traceback(redact(text)).split())), MAX_ERROR_CHARS)
