import os
import sys

import pytest
from pyspark.sql import SparkSession, functions

from mlflow_triton.batch.spark import predict_udf


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    with builder.config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse"))).getOrCreate() as session:
        yield session


def test_the_function_in_a_batch_and_a_stream(spark, replicas, people, tmp_path):
    greet, frame = predict_udf(replicas[0], "greeter"), spark.createDataFrame(people, "name string, n long")
    expected = [(f"hi {name}", n + 1) for name, n in people]
    for arguments in (["name", "n"], [functions.struct("n", "name")]):
        assert [tuple(row[0]) for row in frame.select(greet(*arguments)).collect()] == expected

    frame.write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema(frame.schema).parquet(str(tmp_path / "in")).select(greet("name", "n").alias("p"))
    stream.writeStream.format("memory").queryName("scored").trigger(availableNow=True).start().awaitTermination()
    assert sorted(tuple(row.p) for row in spark.table("scored").collect()) == expected


def test_a_tensor_model_takes_columns_or_a_list(spark, replicas):
    echo, frame = (
        predict_udf(replicas[0], "rows"),
        spark.createDataFrame([(1.0, 2.0, 3.0)] * 20, "a double, b double, c double"),
    )
    scored = frame.select(echo("a", "b", "c"), echo(functions.array("c", "b", "a")))
    assert ([kind for _, kind in scored.dtypes], list(scored.tail(1)[0])) == (
        ["array<float>"] * 2,
        [[1, 2, 3], [3, 2, 1]],
    )


def test_the_transform(spark, compare_with_local):
    compare_with_local("spark")
