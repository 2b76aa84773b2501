"""What the engines with a driver and tasks share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from mlflow.exceptions import MlflowException

from .job import score_file
from .results import FileResult, log_warnings
from .run import TransformRun
from .storage import File

TaskResult: TypeAlias = FileResult | MlflowException


def score_in_task(run: TransformRun, file: File) -> TaskResult:
    """An error is returned, since the engine would retry it and bury its message."""
    try:
        return score_file(run, file, run.options.concurrency, lambda size: None)
    except MlflowException as error:
        return error


def collect_on_driver(outcomes: Iterable[TaskResult]) -> list[FileResult]:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, MlflowException):
            raise outcome
        log_warnings(outcome)
        results.append(outcome)
    return results
