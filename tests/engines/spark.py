import os
import sys

import pytest
from contract import TestEngine as TestEngine
from pyspark.sql import SparkSession, functions
from support.rollouts import quick, staged

from mlflow_triton import Settings
from mlflow_triton.batch.spark import predict_udf


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    with builder.config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse"))).getOrCreate() as session:
        yield session


@pytest.fixture(scope="module")
def engine(spark):
    return "spark"


@pytest.fixture
def frame(spark, people):
    return spark.createDataFrame(people, "name string, n long")


@pytest.fixture
def greetings(people):
    return [(f"hi {name}", n + 1) for name, n in people]


@pytest.fixture(scope="module")
def greet(spark, replicas):
    return predict_udf(replicas.target, "greeter")


def test_the_function_takes_columns_in_the_models_order(greet, frame, greetings):
    assert [tuple(row[0]) for row in frame.select(greet("name", "n")).collect()] == greetings


def test_the_function_takes_a_struct_in_any_order(greet, frame, greetings):
    assert [tuple(row[0]) for row in frame.select(greet(functions.struct("n", "name"))).collect()] == greetings


def test_the_function_works_in_a_stream(spark, greet, frame, greetings, tmp_path):
    frame.write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema(frame.schema).parquet(str(tmp_path / "in")).select(greet("name", "n").alias("p"))
    stream.writeStream.format("memory").queryName("scored").trigger(availableNow=True).start().awaitTermination()
    assert sorted(tuple(row.p) for row in spark.table("scored").collect()) == greetings


def test_the_function_uses_the_given_settings(replicas, frame):
    greet = predict_udf(replicas.target, "greeter", settings=Settings(token="ours"))
    for front in replicas.fronts:
        front.seen.clear()
    frame.select(greet("name", "n")).collect()
    sent = {headers["Authorization"] for front in replicas.fronts for _, headers, *_ in front.seen}
    assert sent == {"Bearer ours"}


@pytest.fixture
def numbers(spark):
    return spark.createDataFrame([(1.0, 2.0, 3.0)] * 20, "a double, b double, c double")


def test_a_tensor_model_takes_columns(replicas, numbers):
    assert numbers.select(predict_udf(replicas.target, "rows")("a", "b", "c")).tail(1)[0][0] == [1, 2, 3]


def test_a_tensor_model_takes_a_list(replicas, numbers):
    echo = predict_udf(replicas.target, "rows")
    assert numbers.select(echo(functions.array("c", "b", "a"))).tail(1)[0][0] == [3, 2, 1]


@pytest.mark.parametrize(("result_type", "expected"), [(None, "array<float>"), ("array<double>", "array<double>")])
def test_the_results_type_comes_from_the_config_unless_it_is_given(replicas, numbers, result_type, expected):
    echo = predict_udf(replicas.target, "rows", result_type=result_type)
    assert numbers.select(echo("a", "b", "c")).schema[0].dataType.simpleString() == expected


def test_the_function_uses_only_the_live_release_of_a_rollout(zoo, replicas, numbers, tmp_path):
    zoo.client().create_deployment("canary", quick(tmp_path, 1))
    zoo.client().update_deployment("canary", quick(tmp_path, 2), config=staged("100"))
    scale = predict_udf(replicas.target, "canary")
    assert numbers.select(scale("a", "b", "c", "a")).tail(1)[0][0] == [1, 2, 3, 1]
