"""Spark: a function over Arrow batches, and the transform on executors."""

from __future__ import annotations

import dataclasses
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession, functions, types
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type

from . import engines, tables
from .job import FileResult, Job
from .storage import File

MAX_TASKS = 1000


def predict_udf(target: str, name: str, params: dict[str, Any] | None = None, result_type: Any = None) -> Any:
    """A function of the model's columns in its order, or of one struct that names them.

    It returns the model's one output, or a struct of several. `result_type`, a Spark type, overrides that.
    """
    schema = None
    if result_type is not None:
        kind = to_arrow_type(types.DataType.fromDDL(result_type) if isinstance(result_type, str) else result_type)
        schema = pa.schema(list(kind) if pa.types.is_struct(kind) else [(tables.PREDICTION, kind)])
    scorer = engines.BatchScorer(target, name, params, schema)
    several = len(scorer.schema) > 1

    def predict(*arrays: Any) -> Any:
        named = len(arrays) == 1 and pa.types.is_struct(arrays[0].type)
        table = scorer(arrays[0].flatten(), [field.name for field in arrays[0].type]) if named else scorer(arrays, None)
        return (table.to_struct_array() if several else table[0]).combine_chunks()

    predict.__annotations__ = {"arrays": pa.Array, "return": pa.Array}  # Spark reads the kind of function from these
    return functions.arrow_udf(predict, from_arrow_type(pa.struct(scorer.schema) if several else scorer.schema[0].type))


def score_files(job: Job, run: str, files: list[File]) -> list[FileResult]:
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    session = SparkSession.getActiveSession()
    if session is None:
        builder = SparkSession.builder.appName(f"mlflow-triton transform {job.name}")
        has_cluster = "PYSPARK_GATEWAY_PORT" in os.environ or "SPARK_REMOTE" in os.environ
        if not has_cluster and "--master" not in os.environ.get("PYSPARK_SUBMIT_ARGS", ""):
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")  # local mode needs no open port
            builder = builder.config("spark.ui.enabled", "false")
        session = builder.getOrCreate()

    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            outcomes = [pickle.dumps(engines.attempt(job, run, File(**row))) for row in batch.to_pylist()]
            yield pa.record_batch([pa.array(outcomes, pa.binary())], ["outcome"])

    # As a DataFrame, since Spark Connect has no RDDs.
    listing = session.createDataFrame([*map(dataclasses.astuple, files)], "path string, size long, stamp string")
    tasks = listing.repartitionByRange(min(len(files), MAX_TASKS), "path").mapInArrow(score, "outcome binary")
    return engines.collected(pickle.loads(row.outcome) for row in tasks.collect())
