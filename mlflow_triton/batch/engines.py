"""What Spark and Flink share: scoring Arrow batches in a task, and files on a cluster."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
from mlflow.exceptions import MlflowException

from ..deployments import TritonPlugin
from ..errors import InvalidState, translated
from ..files import columns, parquet
from . import tables
from .job import FileResult, Job, score_file
from .scoring import with_retries
from .storage import File


@functools.lru_cache(maxsize=16)
def _client(target: str, process: int) -> TritonPlugin:
    return TritonPlugin(target)


class BatchScorer:
    """Made on the driver, where it learns the result's type, and pickled to the tasks."""

    @translated
    def __init__(self, target: str, name: str, params: dict[str, Any] | None, schema: pa.Schema | None = None) -> None:
        client = TritonPlugin(target)
        self._target, self._name, self._params = client.portable_target(), name, params
        self._columns = columns.of(client.describe(name))
        self.schema = schema or tables.result_schema(client.predictor(name), params)

    @translated
    def __call__(self, arrays: Sequence[pa.Array], names: Sequence[str] | None) -> pa.Table:
        """Without `names`, the arrays are the model's columns in its order."""
        if not len(arrays[0]):
            return self.schema.empty_table()
        wanted = self._columns.for_lists() if len(arrays) == 1 and pa.types.is_nested(arrays[0].type) else self._columns
        own = (
            [each.name for each in wanted.each][: len(arrays)]
            if wanted.named and len(arrays) <= len(wanted.each)
            else range(len(arrays))
        )
        places, _ = columns.match(wanted, list(names or own), ())
        data = wanted.shaped(parquet.to_frame([arrays[place] for place in places], list(places.values())))
        client = _client(self._target, os.getpid())
        result = with_retries(lambda: client.predict(self._name, data, params=self._params))
        table = tables.from_answer(tables.answer_of(result), len(arrays[0]))
        try:
            table = (
                table.rename_columns(self.schema.names) if table.num_columns == 1 else table.select(self.schema.names)
            )
            return table.cast(self.schema).combine_chunks()
        except (pa.ArrowException, KeyError, ValueError) as error:
            raise InvalidState(f"The model gave {table.schema.types}, not {self.schema.types}: {error}") from error


def attempt(job: Job, run: str, file: File) -> FileResult | MlflowException:
    """A bad record is returned, since an engine would retry it and bury its message."""
    try:
        return score_file(job, run, file, job.concurrency)
    except MlflowException as error:
        return error


def collected(outcomes: Iterable[FileResult | MlflowException]) -> list[FileResult]:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, MlflowException):
            raise outcome
        results.append(outcome.reported())
    return results
