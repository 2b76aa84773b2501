import json
import sys
import urllib.request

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


def requests(replicas):
    return sum(
        "infer" in path and b'"example"' not in body for front in replicas[1:] for path, _, body, _ in front.seen
    )


def test_records_are_grouped_by_count_and_flushed_at_the_end(replicas, people):
    stream, before = environment().from_collection([Row(*each) for each in people], ROW), requests(replicas)
    with flink.predict(stream, replicas[0], "greeter", batch_size=16, max_wait_ms=10**6).execute_and_collect() as rows:
        assert [(row["name"], *row["prediction"]) for row in rows] == [
            (name, f"hi {name}", n + 1) for name, n in people
        ]
    assert requests(replicas) - before == 4


def test_an_endless_stream_is_flushed_by_a_checkpoint_or_by_time_and_counted(replicas, tmp_path):
    (tmp_path / "names").write_text("a\nb\nc\n")
    for max_wait_ms in (10**7, 50):
        port = free_port()
        made, before = environment(port), requests(replicas)
        if max_wait_ms > 1000:
            made.enable_checkpointing(500)
        files = FileSource.for_record_stream_format(StreamFormat.text_line_format(), str(tmp_path))
        lines = made.from_source(
            files.monitor_continuously(Duration.of_seconds(1)).build(), WatermarkStrategy.no_watermarks(), "names"
        )
        flink.predict(
            lines.map(lambda line: Row(line, 1), ROW), replicas[0], "greeter", max_wait_ms=max_wait_ms
        ).print()
        job = made.execute_async()
        try:
            eventually(lambda: requests(replicas) > before, 120)  # noqa: B023
            assert eventually(lambda: counted(port, job.get_job_id())) == {"records": 3, "records_per_second": True}  # noqa: B023
        finally:
            job.cancel().result()


def counted(port, job):
    def get(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/jobs/{job}{path}") as reply:
            return json.load(reply)

    for vertex in get("")["vertices"]:
        path = f"/vertices/{vertex['id']}/metrics"
        ours = {each["id"].rpartition(".")[2]: each["id"] for each in get(path) if ".triton." in each["id"]}
        if "records" in ours and get(f"{path}?get={urllib.request.quote(ours['records'])}")[0]["value"] == "3":
            return {"records": 3, "records_per_second": "records_per_second" in ours}
    return None


def test_the_transform(compare_with_local):
    compare_with_local("flink")
