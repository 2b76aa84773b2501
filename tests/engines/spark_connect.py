"""Spark Connect. It runs in a process of its own, since the kind of session is a setting of the process."""

import os
import sys

import pytest
from contract import TestEngine as TestEngine
from pyspark.sql import SparkSession
from pyspark.sql.connect.session import SparkSession as ConnectSession
from support.servers import free_port

from mlflow_triton.batch.spark import predict_udf


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    port = free_port()
    server = SparkSession.builder.master("local[2]").config(
        map={
            "spark.ui.enabled": "false",
            "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
            "spark.connect.grpc.binding.address": "127.0.0.1",
            "spark.connect.grpc.binding.port": port,
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        }
    )
    with server.getOrCreate(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
        with ConnectSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate() as session:
            yield session


@pytest.fixture(scope="module")
def engine(spark):
    assert SparkSession.getActiveSession() is spark
    return "spark"


def test_the_function(spark, replicas, people):
    greet = predict_udf(replicas.target, "greeter")
    scored = spark.createDataFrame(people, "name string, n long").select(greet("name", "n"))
    assert [tuple(row[0]) for row in scored.collect()] == [(f"hi {name}", n + 1) for name, n in people]
