"""Scoring the rows of one piece: riding out a restart, and telling bad records from a model that is down."""

from __future__ import annotations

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
from ..inference.spec import ModelSpec
from ..runtime import DataError, rows
from ..schema import ModelKind
from . import tables
from .releases import Replicas

log = logging.getLogger(__name__)
T = TypeVar("T")

WAIT_FOR_SERVER_S = 600
MAX_UNPROVEN_FAILURES = 1000
_SINGLES_PER_CHECK = 64


class ScoreAgain(Exception):
    """Records were rejected before the model had answered anything. Now it has, so they get another try."""


def with_retries(call: Callable[[], T], wait_s: float = WAIT_FOR_SERVER_S) -> T:
    """For a model that has been seen, so its absence means a restart."""
    deadline = None
    while True:
        try:
            return call()
        except (Unavailable, NotFound) as error:
            if deadline is None:
                deadline = time.monotonic() + wait_s
                log.warning("Waiting up to %d s for the server: %s", wait_s, error.message)
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@dataclasses.dataclass
class Health:
    """What a run has seen of the model."""

    witness: Callable[[Predictor], object] | None = None
    """A call that has worked. If it fails now, the model is at fault and not a record."""
    unproven_failures: int = 0


class Scored(NamedTuple):
    table: pa.Table | None
    """One row for each record, with no values in the bad ones. None if there is nothing to write."""
    releases: list[str]


@dataclasses.dataclass
class Scorer:
    """For one file."""

    replicas: Replicas
    health: Health
    model: ModelSpec
    scaling: str
    options: dict[str, Any]
    single: bool
    skip: bool
    _unproven: Exception | None = None

    def __call__(self, found: Rows) -> Scored:
        """Adds the records that the model refuses to `found.bad`."""
        good = np.delete(np.arange(found.count), list(found.bad))
        # A record below one that stops the job need not be scored.
        count = len(good) if self.skip or not found.bad else int(np.searchsorted(good, min(found.bad)))
        parts, releases = [], []
        step = _SINGLES_PER_CHECK if self.single else max(count, 1)
        for start in range(0, count, step):
            work = functools.partial(self._score_span, found.data, len(good), start, min(start + step, count))
            (scored, refused), release = with_retries(functools.partial(self.replicas.on_one_release, work))
            parts += scored
            releases.append(release)
            found.bad.update({int(good[row]): reason for row, reason in refused.items()})
            if refused and not self.skip:
                break
        if not parts or (found.bad and not self.skip):
            return Scored(None, releases)
        if not found.bad:
            return Scored(tables.join(parts), releases)
        is_scored = np.ones(found.count, bool)
        is_scored[list(found.bad)] = False
        return Scored(tables.join(parts).take(pa.array(np.cumsum(is_scored) - 1, mask=~is_scored)), releases)

    def takes(self, data: Any) -> bool:
        """Whether the model answers the first record."""
        work = functools.partial(self._score_span, data, rows.count(data) or 1, 0, 1)
        (_, refused), _ = with_retries(lambda: self.replicas.on_one_release(work))
        return not refused

    @property
    def is_in_doubt(self) -> bool:
        """Whether records were rejected though the model has answered nothing yet."""
        return self._unproven is not None and self.health.witness is None

    def check_rejects(self, is_done: bool) -> None:
        """A failure counts against a record only if the model was seen to work."""
        if self._unproven and self.health.witness:
            raise ScoreAgain
        if self._unproven and is_done:
            raise ModelFailed(_outage("has not answered any record", self._unproven))

    def _score_span(
        self, data: Any, total: int, start: int, stop: int, predictor: Predictor
    ) -> tuple[list[pa.Table], dict[int, str]]:
        """The results in order, and the reason for each refused row, which is found by halving."""
        parts: list[pa.Table] = []
        refused: dict[int, str] = {}
        # Last first, since they are taken from the end.
        spans = [(row, row + 1) for row in reversed(range(start, stop))] if self.single else [(start, stop)]
        while spans and (self.skip or not refused):
            start, stop = spans.pop()
            part = data if stop - start == total else _cut(data, start, stop)
            try:
                answer = self._answer(part, predictor) if stop - start > 1 else self._answer_one(part, predictor)
            except _Outage as outage:
                raise ModelFailed(str(outage)) from outage.__cause__
            except (DataError, InvalidInput, ModelFailed) as error:
                if stop - start > 1:
                    spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                else:
                    refused[start] = results.unnumbered(_without_traceback(error))
            else:
                parts.append(tables.from_answer(answer, stop - start))
                if self.skip and (len(parts) == 1 or self.health.witness is None):
                    self.health.witness = functools.partial(self._answer, _cut(part, 0, 1) if total > 1 else part)
        return parts, refused

    def _answer_one(self, data: Any, predictor: Predictor) -> Any:
        """A record that fails gets a second try, since a model that was down fails good records too."""
        try:
            return self._answer(data, predictor)
        except (InvalidInput, ModelFailed) as error:
            if self.skip:
                self._check_model(error, predictor)
        return self._answer(data, predictor)

    def _check_model(self, failure: InvalidInput | ModelFailed, predictor: Predictor) -> None:
        if self.health.witness:
            try:
                self.health.witness(predictor)
            except (InvalidInput, ModelFailed) as error:
                raise _Outage(_outage("now fails on an input that it has answered", error)) from error
        elif self._answers_example(predictor):
            self.health.witness = self._example
        elif (
            isinstance(failure, ModelFailed) or self.model.model_kind is ModelKind.PYFUNC
        ):  # its own code can refuse any input
            self._unproven = failure
            self.health.unproven_failures += 1
            if self.health.unproven_failures >= MAX_UNPROVEN_FAILURES:
                raise _Outage(_outage(f"failed on the first {MAX_UNPROVEN_FAILURES:,} records", failure)) from failure

    def _answers_example(self, predictor: Predictor) -> bool:
        try:
            return self.model.model_kind is ModelKind.PYFUNC and self._example(predictor) is not None
        except (InvalidInput, ModelFailed):  # no proof of an outage: MLflow stores some examples with a loss
            return False

    def _example(self, predictor: Predictor) -> Any:
        answer = predictor.ask_worker({"example": True, "params": self.options["params"]})["predictions"]["answer"]
        if answer is None:
            raise ModelFailed("The model does not answer its input example.")
        return answer

    def _answer(self, data: Any, predictor: Predictor) -> Any:
        if not isinstance(data, Images):
            return tables.answer_of(predictor.predict(readers.model_input(data, self.model), **self.options))
        answer = images.predict_batch(predictor, images.format_of(self.model, self.scaling), data, **self.options)
        return tables.decoded(answer) if not self.model.model_kind.is_pyfunc else answer


class _Outage(Exception):
    """Passes the handlers that would hold a failure against a record."""


def _outage(sign: str, error: Exception) -> str:
    return (
        f"The job stops, since the model {sign}. Run it again once the model works. If it does work, and all of "
        f"these records are bad, add a good one. The last error: {error}"
    )


def _without_traceback(error: Exception) -> str:
    return str(error).partition("\n\n")[0]


def _cut(data: Any, start: int, stop: int) -> Any:
    return type(data)(data[start:stop]) if isinstance(data, list) else rows.cut(data, start, stop)
