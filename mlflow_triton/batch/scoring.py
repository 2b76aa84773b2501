"""Scoring the rows of one chunk: riding out a restart, and telling bad records from a model that is down."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ..errors import InvalidInput, ModelFailed, NotFound, Unavailable
from ..files import readers
from ..files.chunks import Rows
from ..files.recordio import Images
from ..inference import images, results
from ..inference.predictor import Predictor
from ..runtime import DataError
from ..runtime import rows as row_data
from ..schema import ModelKind
from . import tables
from .options import TransformOptions
from .releases import Replicas

log = logging.getLogger(__name__)
T = TypeVar("T")

WAIT_FOR_SERVER_S = 600
MAX_UNPROVEN_FAILURES = 1000
_SINGLES_PER_CHECK = 64
"""With one record in a request, the release is checked around this many requests."""


class ScoreAgain(Exception):
    """Records were rejected before the model had answered anything. Now it has, so they get another try."""


def with_retries(call: Callable[[], T]) -> T:
    """Wait for a model that has been seen before, whose absence therefore means a restart."""
    deadline = None
    while True:
        try:
            return call()
        except (Unavailable, NotFound) as error:
            if deadline is None:
                deadline = time.monotonic() + WAIT_FOR_SERVER_S
                log.warning("Waiting up to %d s for the server: %s", WAIT_FOR_SERVER_S, error.message)
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@dataclasses.dataclass
class ModelHealth:
    """What a run has seen of the model."""

    good_call: Callable[[Predictor], object] | None = None
    """A call that has worked. If it fails now, the model is at fault and not a record."""
    unproven_failures: int = 0
    """The records that failed while there was no such call."""


class Scored(NamedTuple):
    table: pa.Table | None
    """One row for each record, with no values in the bad ones. None if there is nothing to write."""
    releases: list[str]


class FileScorer:
    """Scores the chunks of one file."""

    def __init__(self, replicas: Replicas, health: ModelHealth, options: TransformOptions) -> None:
        self.model = with_retries(replicas.describe)
        self._replicas = replicas
        self._health = health
        self._options = options
        self._skips = options.on_error == "skip"
        self._is_pyfunc = self.model.model_kind is ModelKind.PYFUNC
        self._unproven_failure: Exception | None = None
        takes_one_row = not self._is_pyfunc and any(each.shape[0] == 1 for each in self.model.inputs.values())
        strategy = options.strategy or ("single" if takes_one_row else "multi")
        self._sends_singles = strategy == "single" and options.split != "none"

    def score(self, rows: Rows) -> Scored:
        """This adds the records that the model refuses to `rows.bad`."""
        good = np.delete(np.arange(rows.count), list(rows.bad))
        count = len(good)
        if rows.bad and not self._skips:  # a record below one that stops the job need not be scored
            count = int(np.searchsorted(good, min(rows.bad)))
        parts = []
        releases = []
        step = _SINGLES_PER_CHECK if self._sends_singles else max(count, 1)
        for start in range(0, count, step):
            work = functools.partial(self._score_span, rows.data, len(good), start, min(start + step, count))
            (scored, refused), release = with_retries(functools.partial(self._replicas.on_one_release, work))
            parts += scored
            releases.append(release)
            rows.bad.update({int(good[row]): reason for row, reason in refused.items()})
            if refused and not self._skips:
                break
        if not parts or (rows.bad and not self._skips):
            return Scored(None, releases)
        table = tables.join(parts)
        if rows.bad:
            is_bad = np.isin(np.arange(rows.count), list(rows.bad))
            table = table.take(pa.array(np.cumsum(~is_bad) - 1, mask=is_bad))
        return Scored(table, releases)

    def takes(self, data: Any) -> bool:
        """Whether the model answers the first record."""
        work = functools.partial(self._score_span, data, row_data.count(data) or 1, 0, 1)
        (_, refused), _ = with_retries(lambda: self._replicas.on_one_release(work))
        return not refused

    @property
    def is_in_doubt(self) -> bool:
        """Whether records were rejected though the model has answered nothing yet."""
        return self._unproven_failure is not None and self._health.good_call is None

    def check_rejects(self, is_done: bool) -> None:
        """A failure counts against a record only if the model was seen to work."""
        if self._unproven_failure and self._health.good_call:
            raise ScoreAgain
        if self._unproven_failure and is_done:
            raise ModelFailed(_outage("has not answered any record", self._unproven_failure))

    def _score_span(
        self, data: Any, total: int, start: int, stop: int, predictor: Predictor
    ) -> tuple[list[pa.Table], dict[int, str]]:
        """The results in order, and the reason for each refused row, which is found by halving."""
        parts: list[pa.Table] = []
        refused: dict[int, str] = {}
        # It is a stack, so the first span comes last.
        spans = [(row, row + 1) for row in reversed(range(start, stop))] if self._sends_singles else [(start, stop)]
        while spans and (self._skips or not refused):
            start, stop = spans.pop()
            size = stop - start
            part = data if size == total else _cut(data, start, stop)
            try:
                answer = self._answer(part, predictor) if size > 1 else self._answer_one(part, predictor)
            except _Outage as outage:
                raise ModelFailed(str(outage)) from outage.__cause__
            except (DataError, InvalidInput, ModelFailed) as error:
                if size > 1:
                    middle = start + size // 2
                    spans += [(middle, stop), (start, middle)]
                else:
                    refused[start] = results.unnumbered(str(error).partition("\n\n")[0])  # a traceback follows
            else:
                parts.append(tables.from_answer(answer, size))
                if self._skips and (len(parts) == 1 or self._health.good_call is None):
                    self._health.good_call = functools.partial(self._answer, _cut(part, 0, 1) if total > 1 else part)
        return parts, refused

    def _answer_one(self, data: Any, predictor: Predictor) -> Any:
        """A record that fails gets a second try, since a model that was down fails good records too."""
        try:
            return self._answer(data, predictor)
        except (InvalidInput, ModelFailed) as error:
            if self._skips:
                self._check_model(error, predictor)
        return self._answer(data, predictor)

    def _check_model(self, failure: InvalidInput | ModelFailed, predictor: Predictor) -> None:
        if self._health.good_call:
            try:
                self._health.good_call(predictor)
            except (InvalidInput, ModelFailed) as error:
                raise _Outage(_outage("now fails on an input that it has answered", error)) from error
            return
        if self._is_pyfunc:
            # A failure is no proof of an outage: MLflow stores some examples with a loss.
            with contextlib.suppress(InvalidInput, ModelFailed):
                self._ask_example(predictor)
                self._health.good_call = self._ask_example
                return
        if self._is_pyfunc or isinstance(failure, ModelFailed):  # a pyfunc model's own code can refuse any input
            self._unproven_failure = failure
            self._health.unproven_failures += 1
            if self._health.unproven_failures >= MAX_UNPROVEN_FAILURES:
                raise _Outage(_outage(f"failed on the first {MAX_UNPROVEN_FAILURES:,} records", failure)) from failure

    def _ask_example(self, predictor: Predictor) -> None:
        if tables.example_answer(predictor, self._options.params) is None:
            raise ModelFailed("The model does not answer its input example.")

    def _answer(self, data: Any, predictor: Predictor) -> Any:
        options: dict[str, Any] = {"params": self._options.params, "top_k": self._options.top_k}
        if not isinstance(data, Images):
            return tables.answer_of(predictor.predict(readers.model_input(data, self.model), **options))
        answer = images.predict_batch(predictor, images.format_of(self.model, self._options.scaling), data, **options)
        return answer if self.model.model_kind.is_pyfunc else tables.decoded(answer)


class _Outage(Exception):
    """It passes the handlers that would hold a failure against a record."""


def _outage(sign: str, error: Exception) -> str:
    return (
        f"The job stops, since the model {sign}. Run it again once the model works. If it does work, and all of "
        f"these records are bad, add a good one. The last error: {error}"
    )


def _cut(data: Any, start: int, stop: int) -> Any:
    return type(data)(data[start:stop]) if isinstance(data, list) else row_data.cut(data, start, stop)
