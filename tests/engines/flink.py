import json
import sys
import types
import urllib.request

import pytest
from contract import TestEngine as TestEngine
from pyflink.common import Configuration, Row, Types, WatermarkStrategy
from pyflink.common.time import Duration
from pyflink.datastream import StreamExecutionEnvironment
from pyflink.datastream.connectors.file_system import FileSource, StreamFormat
from support.servers import eventually, free_port

from mlflow_triton.batch import flink

ROW = Types.ROW_NAMED(["name", "n"], [Types.STRING(), Types.LONG()])


def environment(port=0):
    settings = Configuration()
    for key, value in {
        "rest.bind-address": "127.0.0.1",
        "rest.bind-port": port,
        "metrics.fetcher.update-interval": "200ms",
    }.items():
        settings.set_string(key, str(value))
    made = StreamExecutionEnvironment.get_execution_environment(settings).set_parallelism(1)
    made.set_python_executable(sys.executable)
    return made


@pytest.fixture(scope="module")
def engine():
    return "flink"


def count_requests(replicas):
    bodies = [body for front in replicas.fronts for path, _, body, _ in front.seen if "infer" in path]
    return sum(b'"example"' not in body for body in bodies)


@pytest.fixture(scope="module")
def bounded(replicas, people):
    """A stream of 50 records in batches of 16, whose time is never up."""
    before = count_requests(replicas)
    stream = environment().from_collection([Row(*each) for each in people], ROW)
    scored = flink.predict(stream, replicas.target, "greeter", batch_size=16, max_wait_ms=10**6)
    with scored.execute_and_collect() as results:
        rows = [(row["name"], *row["prediction"]) for row in results]
    return types.SimpleNamespace(rows=rows, requests=count_requests(replicas) - before)


def test_each_record_gains_its_prediction(bounded, people):
    assert bounded.rows == [(name, f"hi {name}", n + 1) for name, n in people]


def test_records_are_grouped_by_count_and_flushed_at_the_end(bounded):
    assert bounded.requests == 4


@pytest.mark.parametrize(("checkpoints", "max_wait_ms"), [(True, 10**7), (False, 50)], ids=["a checkpoint", "time"])
def test_an_endless_stream_is_flushed_and_counted(replicas, tmp_path, request, checkpoints, max_wait_ms):
    (tmp_path / "names").write_text("a\nb\nc\n")
    port = free_port()
    made = environment(port)
    if checkpoints:
        made.enable_checkpointing(500)
    files = FileSource.for_record_stream_format(StreamFormat.text_line_format(), str(tmp_path))
    source = files.monitor_continuously(Duration.of_seconds(1)).build()
    stream = made.from_source(source, WatermarkStrategy.no_watermarks(), "names").map(lambda line: Row(line, 1), ROW)
    before = count_requests(replicas)
    flink.predict(stream, replicas.target, "greeter", max_wait_ms=max_wait_ms).print()
    job = made.execute_async()
    request.addfinalizer(lambda: job.cancel().result())
    eventually(lambda: count_requests(replicas) > before, 120)
    eventually(lambda: metric(port, job.get_job_id(), "records") == "3")
    assert eventually(lambda: metric(port, job.get_job_id(), "records_per_second"))


def metric(port, job, name):
    """The value of one of our metrics as text, or None until Flink has it."""

    def get(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/jobs/{job}{path}") as reply:
            return json.load(reply)

    for vertex in get("")["vertices"]:
        path = f"/vertices/{vertex['id']}/metrics"
        for each in get(path):
            if each["id"].endswith(f".triton.{name}"):
                return get(f"{path}?get={urllib.request.quote(each['id'])}")[0]["value"]
    return None
