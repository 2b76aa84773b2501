"""Flink: a DataStream operator, and the transform on task managers."""

from __future__ import annotations

import functools
import sys
from typing import Any

import pyarrow as pa
from pyflink.common import Configuration
from pyflink.datastream import DataStream, StreamExecutionEnvironment
from pyflink.table import DataTypes, ScalarFunction, StreamTableEnvironment
from pyflink.table.expressions import col
from pyflink.table.types import from_arrow_type
from pyflink.table.udf import udf

from . import engines, tables
from .job import FileResult, Job
from .storage import File


class _Score(ScalarFunction):
    def __init__(self, scorer: engines.BatchScorer, names: list[str]) -> None:
        self._scorer, self._names = scorer, names

    def open(self, context: Any) -> None:
        metrics = context.get_metric_group().add_group("triton")
        self._records, self._batches = metrics.counter("records"), metrics.counter("batches")
        self._rate = metrics.meter("records_per_second")

    def eval(self, *series: Any) -> Any:
        table = self._scorer([pa.array(each) for each in series], self._names)
        self._records.inc(len(table))
        self._batches.inc()
        self._rate.mark_event(len(table))
        return table.to_pandas() if table.num_columns > 1 else table[0].to_pandas()


def predict(
    stream: DataStream,
    target: str,
    name: str,
    *,
    columns: list[str] | None = None,
    params: dict[str, Any] | None = None,
    batch_size: int = 1000,
    max_wait_ms: int = 100,
) -> DataStream:
    """Add the field `prediction` to a stream of `Types.ROW_NAMED`. `columns` picks the model's fields.

    It is built on PyFlink's vectorised operator, the only one in Python that flushes before a checkpoint.
    """
    environment = StreamTableEnvironment.create(stream.get_execution_environment())
    settings = {"arrow.batch.size": batch_size, "bundle.size": batch_size, "bundle.time": max_wait_ms}
    for key, value in settings.items():
        environment.get_config().set(f"python.fn-execution.{key}", str(value))
    table, scorer = environment.from_data_stream(stream), engines.BatchScorer(target, name, params)
    names = columns or table.get_schema().get_field_names()
    fields = [DataTypes.FIELD(field.name, from_arrow_type(field.type)) for field in scorer.schema]
    result_type = DataTypes.ROW(fields) if len(fields) > 1 else fields[0].data_type
    score = udf(_Score(scorer, names), result_type=result_type, func_type="pandas")
    return environment.to_data_stream(table.add_columns(score(*map(col, names)).alias(tables.PREDICTION)))


def score_files(job: Job, run: str, files: list[File]) -> list[FileResult]:
    settings = Configuration()
    settings.set_string("python.fn-execution.bundle.size", "1")
    for key in ("rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host"):
        settings.set_string(key, "localhost")  # read only by a local cluster
    environment = StreamExecutionEnvironment.get_execution_environment(settings)
    environment.set_python_executable(sys.executable)
    scored = environment.from_collection(files).rebalance().map(functools.partial(engines.attempt, job, run))
    with scored.execute_and_collect(f"mlflow-triton transform {job.name}") as outcomes:
        return engines.collected(outcomes)
