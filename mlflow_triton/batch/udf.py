"""Scoring Arrow batches in a function that Spark or Flink runs."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..errors import InvalidState, translated
from ..files import columns, parquet
from ..session import Session
from ..settings import Settings
from . import tables
from .scoring import with_retries


@functools.lru_cache(maxsize=16)
def _shared_session(target: str, pickled_settings: bytes) -> Session:
    """An engine unpickles a function for each task, and the tasks of one process should share their connections."""
    return Session(target, pickle.loads(pickled_settings), avoids_canaries=True)


class BatchScorer:
    """It is made on the driver, where it learns the result's type, and pickled to the tasks."""

    @translated
    def __init__(
        self,
        target: str,
        name: str,
        params: Mapping[str, Any] | None,
        settings: Settings | None,
        schema: pa.Schema | None = None,
    ) -> None:
        self._name = name
        self._params = params
        self._pickled_settings = pickle.dumps(settings)  # Settings cannot be the key of a cache
        with contextlib.closing(Session(target, settings)) as session:
            self._target = session.portable_target()
            self._columns = columns.of(session.predictor(name).describe())
            self.schema = schema or tables.result_schema(session.predictor(name), params)

    @translated
    def __call__(self, arrays: Sequence[pa.Array], names: Sequence[str] | None) -> pa.Table:
        """Without `names`, the arrays are the model's columns in its order."""
        count = len(arrays[0])
        if not count:
            return self.schema.empty_table()
        data = self._model_input(arrays, names)
        predictor = _shared_session(self._target, self._pickled_settings).predictor(self._name)
        result = with_retries(lambda: predictor.predict(data, self._params))
        table = tables.from_answer(tables.answer_of(result), count)
        try:
            if table.num_columns == 1:
                table = table.rename_columns(self.schema.names)
            return table.select(self.schema.names).cast(self.schema).combine_chunks()
        except (pa.ArrowException, KeyError, ValueError) as error:
            raise InvalidState(f"The model gave {table.schema.types}, not {self.schema.types}: {error}") from error

    def _model_input(self, arrays: Sequence[pa.Array], names: Sequence[str] | None) -> Any:
        wanted = self._columns
        if len(arrays) == 1 and pa.types.is_nested(arrays[0].type):
            wanted = wanted.for_lists()
        if not names and len(arrays) <= len(wanted.declared):
            names = columns.labels(wanted.declared[: len(arrays)])
        used, _ = columns.match(wanted, names or range(len(arrays)), keep=())
        return wanted.model_input(parquet.to_frame([arrays[position] for position in used], list(used.values())))
