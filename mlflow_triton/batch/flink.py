"""Flink: a DataStream operator, and the transform on task managers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
from pyflink.common import Configuration
from pyflink.datastream import DataStream, MapFunction, StreamExecutionEnvironment
from pyflink.table import DataTypes, ScalarFunction, StreamTableEnvironment
from pyflink.table.expressions import col
from pyflink.table.types import from_arrow_type
from pyflink.table.udf import udf

from ..settings import Settings
from . import cluster, tables
from .results import FileResult
from .run import TransformRun
from .storage import File
from .udf import BatchScorer


class _Score(ScalarFunction):
    def __init__(self, scorer: BatchScorer, names: list[str]) -> None:
        self._scorer = scorer
        self._names = names

    def open(self, context: Any) -> None:
        metrics = context.get_metric_group().add_group("triton")
        self._records = metrics.counter("records")
        self._batches = metrics.counter("batches")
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
    params: Mapping[str, Any] | None = None,
    batch_size: int = 1000,
    max_wait_ms: int = 100,
    settings: Settings | None = None,
) -> DataStream:
    """Add a deployed model's prediction to each record of a stream.

    A batch is sent when it is full, when its time is up, before a checkpoint, and at the end of the input.

    Args:
        stream: A stream of the type `Types.ROW_NAMED`.
        target: The server, such as `triton://a:8000,b:8000`. The task managers must be able to reach it.
        name: The model.
        columns: The fields to give to the model. The default is all of them.
        params: A pyfunc model's params, or another model's request parameters.
        batch_size: The most records in one batch. It applies to the whole Flink job.
        max_wait_ms: The longest that a batch waits for more records. It applies to the whole Flink job.
        settings: The credentials, which Flink sends to the task managers. Without it, each process reads them from
            its own environment.

    Returns:
        The stream with one more field, `prediction`. Event time must be assigned to it again.

    Raises:
        NotFound: The server does not serve the model.
        InvalidState: The model has neither an input example nor a flat output signature.
        Unavailable: The server cannot be reached.
    """
    # The vectorised operator of the Table API is the only one in Python that flushes before a checkpoint.
    environment = StreamTableEnvironment.create(stream.get_execution_environment())
    batching = {"arrow.batch.size": batch_size, "bundle.size": batch_size, "bundle.time": max_wait_ms}
    for key, value in batching.items():
        environment.get_config().set(f"python.fn-execution.{key}", str(value))
    table = environment.from_data_stream(stream)
    scorer = BatchScorer(target, name, params, settings)
    names = columns or table.get_schema().get_field_names()
    fields = [DataTypes.FIELD(field.name, from_arrow_type(field.type)) for field in scorer.schema]
    result_type = DataTypes.ROW(fields) if len(fields) > 1 else fields[0].data_type
    score = udf(_Score(scorer, names), result_type=result_type, func_type="pandas")
    return environment.to_data_stream(table.add_columns(score(*map(col, names)).alias(tables.PREDICTION)))


class _ScoreFile(MapFunction):
    def __init__(self, open_run: Callable[[], TransformRun]) -> None:
        self._open_run = open_run

    def open(self, context: Any) -> None:
        self._run = self._open_run()

    def map(self, file: File) -> cluster.TaskResult:
        return cluster.score_in_task(self._run, file)


def score_files(run: TransformRun, files: list[File]) -> list[FileResult]:
    configuration = Configuration()
    configuration.set_string("python.fn-execution.bundle.size", "1")
    for key in ("rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host"):
        configuration.set_string(key, "localhost")  # read only by a local cluster
    environment = StreamExecutionEnvironment.get_execution_environment(configuration)
    environment.set_python_executable(sys.executable)
    scored = environment.from_collection(files).rebalance().map(_ScoreFile(run.opener()))
    with scored.execute_and_collect(f"mlflow-triton transform {run.options.name}") as outcomes:
        return cluster.collect_on_driver(outcomes)
