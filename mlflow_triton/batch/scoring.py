"""Scoring the rows of one piece: riding out a restart, and finding the records at fault."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ..deployments import TritonPlugin
from ..errors import InvalidInput, ModelFailed, NotFound, Unavailable
from ..files import readers
from ..files.pieces import Reading, Rows
from ..files.recordio import Images
from ..inference import images
from ..runtime import BadInput, rows
from . import tables

log = logging.getLogger(__name__)
T = TypeVar("T")

WAIT_FOR_SERVER_S = 600


def patiently(call: Callable[[], T], wait_s: float = WAIT_FOR_SERVER_S) -> T:
    """For a model that has been seen, so its absence means a restart."""
    deadline, told = time.monotonic() + wait_s, False
    while True:
        try:
            return call()
        except (Unavailable, NotFound) as error:
            if time.monotonic() > deadline:
                raise
            if not told:
                log.warning("Waiting up to %d s for the server: %s", wait_s, error.message.partition(". ")[0])
            told = True
            time.sleep(0.5)


@dataclasses.dataclass(frozen=True)
class Scorer:
    client: TritonPlugin
    name: str
    reading: Reading
    options: dict[str, Any]
    single: bool
    skip: bool

    def __call__(self, found: Rows) -> pa.Table | None:
        """One row for each record, with no values in those that `found.bad` then lists."""
        good = np.delete(np.arange(found.count), list(found.bad))
        parts: list[pa.Table] = []
        step = 1 if self.single else max(len(good), 1)
        # Last first, since they are taken from the end.
        spans = [(start, start + step) for start in reversed(range(0, len(good), step))]
        while spans and (self.skip or not found.bad or good[spans[-1][0]] < min(found.bad)):
            start, stop = spans.pop()
            data = found.data if stop - start == len(good) else _cut(found.data, start, stop)
            try:
                parts.append(self._score(data, stop - start))
            except (BadInput, InvalidInput, ModelFailed) as error:
                if stop - start > 1:
                    spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                else:
                    found.bad[int(good[start])] = str(error).partition("\n\n")[0].replace("row 0 holds", "it holds")
        if not parts or (found.bad and not self.skip):
            return None
        if not found.bad:
            return tables.join(parts)
        scored = np.ones(found.count, bool)
        scored[list(found.bad)] = False
        return tables.join(parts).take(pa.array(np.cumsum(scored) - 1, mask=~scored))

    def _score(self, data: Any, count: int) -> pa.Table:
        try:
            answer = patiently(lambda: self._answer(data))
        except ModelFailed:
            if count > 1:
                raise
            answer = patiently(lambda: self._answer(data))  # a server that is going down fails good records too
        return tables.from_answer(answer, count)

    def _answer(self, data: Any) -> Any:
        model = self.reading.model
        if not isinstance(data, Images):
            return tables.answer_of(self.client.predict(self.name, readers.model_input(data, model), **self.options))
        form = images.format_of(model, self.reading.scaling)
        answer = images.predict_batch(self.client.predictor(self.name), form, data, **self.options)
        return tables.decoded(answer) if model.kind in (None, "onnx") else answer


def _cut(data: Any, start: int, stop: int) -> Any:
    return type(data)(data[start:stop]) if isinstance(data, list) else rows.cut(data, start, stop)
