"""Spark: a function over Arrow batches, and the transform on executors."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, SparkSession, functions, types
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type

from ..settings import Settings
from . import cluster, tables
from .results import FileResult
from .run import TransformRun
from .storage import File
from .udf import BatchScorer

MAX_TASKS = 1000


def predict_udf(
    target: str,
    name: str,
    params: Mapping[str, Any] | None = None,
    result_type: types.DataType | str | None = None,
    *,
    settings: Settings | None = None,
) -> Callable[..., Column]:
    """Make a Spark function that calls a deployed model, for batch jobs and for Structured Streaming.

    Args:
        target: The server, such as `triton://a:8000,b:8000`. The executors must be able to reach it.
        name: The model.
        params: A pyfunc model's params, or another model's request parameters.
        result_type: The result's Spark type, or its DDL. The default comes from the model's answer to its input
            example, or else from its signature or its config.
        settings: The credentials, which Spark sends to the executors. Without it, each process reads them from its
            own environment.

    Returns:
        A function of the model's columns in its order, or of one struct that names them. It gives the model's one
        output, or a struct of several.

    Raises:
        NotFound: The server does not serve the model.
        InvalidState: Nothing shows the result's type. Pass `result_type`.
        Unavailable: The server cannot be reached.
    """
    scorer = BatchScorer(target, name, params, settings, None if result_type is None else _schema(result_type))
    gives_struct = len(scorer.schema) > 1

    def predict(*arrays: Any) -> Any:
        if len(arrays) == 1 and pa.types.is_struct(arrays[0].type):
            table = scorer(arrays[0].flatten(), [field.name for field in arrays[0].type])
        else:
            table = scorer(arrays, None)
        return (table.to_struct_array() if gives_struct else table[0]).combine_chunks()

    predict.__annotations__ = {"arrays": pa.Array, "return": pa.Array}  # Spark reads the kind of function from these
    arrow_type = pa.struct(scorer.schema) if gives_struct else scorer.schema[0].type
    return functions.arrow_udf(predict, from_arrow_type(arrow_type))


def _schema(spark_type: types.DataType | str) -> pa.Schema:
    arrow_type = to_arrow_type(types.DataType.fromDDL(spark_type) if isinstance(spark_type, str) else spark_type)
    return pa.schema(list(arrow_type) if pa.types.is_struct(arrow_type) else [(tables.PREDICTION, arrow_type)])


def score_files(run: TransformRun, files: list[File]) -> list[FileResult]:
    open_run = run.opener()

    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with contextlib.closing(open_run()) as task_run:
            for batch in batches:
                outcomes = [pickle.dumps(cluster.score_in_task(task_run, File(**row))) for row in batch.to_pylist()]
                yield pa.record_batch([pa.array(outcomes, pa.binary())], ["outcome"])

    # As a DataFrame, since Spark Connect has no RDDs.
    spark = _spark_session(f"mlflow-triton transform {run.options.name}")
    listing = spark.createDataFrame(list(map(dataclasses.astuple, files)), "path string, size long, stamp string")
    tasks = listing.repartitionByRange(min(len(files), MAX_TASKS), "path").mapInArrow(score, "outcome binary")
    return cluster.collect_on_driver(pickle.loads(row.outcome) for row in tasks.collect())


def _spark_session(app_name: str) -> SparkSession:
    """The active session, or a new one. Spark takes these settings only from the environment."""
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    active = SparkSession.getActiveSession()
    if active is not None:
        return active
    builder = SparkSession.builder.appName(app_name)
    has_cluster = "PYSPARK_GATEWAY_PORT" in os.environ or "SPARK_REMOTE" in os.environ
    if not has_cluster and "--master" not in os.environ.get("PYSPARK_SUBMIT_ARGS", ""):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")  # local mode needs no open port
        builder = builder.config("spark.ui.enabled", "false")
    return builder.getOrCreate()
