"""The request log on a real server. unit/test_request_log_tables.py has the kinds of data."""

import contextlib
import datetime
import json
import socket
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import pyarrow.fs
import pytest
import tritonclient.http
from sklearn.linear_model import LogisticRegression
from support.compilable import IRIS, SPECIES
from support.forks import cli, spawn
from support.layouts import lay_out
from support.models import THIS_PYTHON, register, save_pyfunc, save_sklearn, scaler
from support.monitoring import BAD, DIES, RAISES, ROW, fragile, helpers, is_alive, kill, metric, status, stubs, usage
from support.servers import environment, eventually
from support.stores import Bucket, unused_name

from mlflow_triton import TritonPlugin, embedded
from mlflow_triton.errors import InvalidInput, ModelFailed

pytestmark = pytest.mark.starts_early


class TestALogInAFolder:
    @pytest.fixture(scope="class")
    @classmethod
    def logged(cls, triton, client, tmp_path_factory):
        name, folder = unused_name(), tmp_path_factory.mktemp("log")
        register(fragile(tmp_path_factory.mktemp("model")), name)
        result = client.create_deployment(name, f"models:/{name}/1", config={**THIS_PYTHON, "log_requests": folder})
        processes = stubs(triton, name)[0].children()
        start = pd.Timestamp.now("UTC")
        client.get_deployment(name)
        client.predict(name, pd.DataFrame({"x": [1.5, 2.5]}), request_id="two rows")
        client.predict(name, [{"x": 7}])
        x = tritonclient.http.InferInput("x", [1, 1], "FP64").set_data_from_numpy(np.array([[4.0]]))
        with tritonclient.http.InferenceServerClient(triton.address) as plain:
            plain.infer(name, [x], request_id="plain")
        for request_id, data in {"raises": RAISES, "bad": BAD, "dies": DIES}.items():
            with contextlib.suppress(ModelFailed, InvalidInput):
                client.predict(name, data, request_id=request_id)
        client.delete_deployment(name)
        frame = pd.read_parquet(folder)
        return SimpleNamespace(**locals(), by_id=frame.set_index("request_id"), release=result["release"])

    def test_the_unload_has_written_a_row_for_each_row(self, logged):
        assert logged.frame["outcome"].tolist() == ["ok"] * 4 + ["error", "bad_input", "error"]
        assert logged.frame["row"].tolist() == [0, 1, 0, 0, 0, 0, 0]

    def test_inputs_and_outputs_are_typed(self, logged):
        np.testing.assert_array_equal(logged.frame["x"], [1.5, 2.5, 7, 4, -1, np.nan, -3])
        np.testing.assert_array_equal(logged.frame["output"], [3, 5, 14, 8, np.nan, np.nan, np.nan])

    def test_it_is_partitioned_by_deployment_and_day(self, logged):
        assert set(logged.frame["deployment"]) == {logged.name}
        assert logged.frame["day"].tolist() == [f"{time:%Y-%m-%d}" for time in logged.frame["time"]]

    def test_each_row_says_when_and_by_whom(self, logged):
        assert logged.frame["time"].between(logged.start, pd.Timestamp.now("UTC")).all()
        assert (logged.frame["latency_seconds"] > 0).all()
        assert set(logged.frame["release"]) == {logged.release}
        assert set(logged.frame["registry_version"]) == {"1"}

    def test_each_request_has_an_id(self, logged):
        assert logged.frame["request_id"].nunique() == 6
        assert logged.by_id.loc["plain", "x"] == 4

    def test_failures_have_their_reason(self, logged):
        assert logged.by_id.loc["raises", "error"] == "The model raised KeyError: 'no such customer'"
        assert "died (exit code 3)" in logged.by_id.loc["dies", "error"]
        assert logged.by_id.loc["bad", "inputs_json"] == '[{"y": "a"}]'

    def test_duckdb_reads_it(self, logged):
        query = f"select deployment, min(day), sum(output) from '{logged.folder}/**/*.parquet' group by 1"
        assert duckdb.sql(query).fetchall() == [(logged.name, datetime.date.fromisoformat(logged.frame["day"][0]), 30)]

    def test_no_process_is_left(self, logged):
        assert len(logged.processes) == 2
        assert not any(map(is_alive, logged.processes))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "s3"])
def test_compile_data_can_name_it(client, name, tmp_path, request, place):
    address = str(tmp_path / "log")
    if place == "s3":
        bucket = Bucket(request.getfixturevalue("s3_endpoint"))
        address = bucket.address
    rows = IRIS.rename(columns={IRIS.columns[0]: "Time"})
    model = save_sklearn(tmp_path, LogisticRegression(max_iter=500).fit(rows, SPECIES), input_example=rows[:2])
    client.create_deployment(name, model, config={**THIS_PYTHON, "log_requests": address})
    client.predict(name, rows[:40])
    client.predict(name, rows[100:])
    with pytest.raises(InvalidInput):
        client.predict(name, BAD)
    client.delete_deployment(name)
    if place == "s3":
        files = pyarrow.fs.S3FileSystem(endpoint_override=request.getfixturevalue("s3_endpoint"))
        assert len(pd.read_parquet(f"{bucket.bucket}/models", filesystem=files)) == 91
    client.create_deployment(name, model, config={**THIS_PYTHON, "compile": "onnx", "compile_data": address})
    assert client.get_deployment(name)["details"]["rows_compared"] == 90


@pytest.mark.slow
def test_a_missing_bucket_gives_a_warning(triton, client, name, tmp_path, s3_endpoint):
    config = {**THIS_PYTHON, "log_requests": f"s3://{s3_endpoint}/missing/log"}
    client.create_deployment(name, fragile(tmp_path), config=config)
    assert "There is no bucket missing" in eventually(lambda: usage(triton, name)["log_problem"])


@pytest.mark.slow
def test_a_sample(client, name, tmp_path):
    config = {**THIS_PYTHON, "log_requests": tmp_path / "log", "log_sample": 0.25}
    client.create_deployment(name, save_pyfunc(tmp_path, "return model_input", input_example=ROW), config=config)
    for _ in range(400):
        client.predict(name, ROW)
    client.delete_deployment(name)
    assert 50 < len(pd.read_parquet(tmp_path / "log")) < 150


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_drops_and_counts(triton, client, name, tmp_path, caplog):
    (tmp_path / "file").touch()
    config = {**THIS_PYTHON, "log_requests": tmp_path / "file/log", "idle_timeout": 2}
    client.create_deployment(name, fragile(tmp_path), config=config)
    assert "the request log will drop its requests" in caplog.text
    assert [client.predict(name, ROW)["predictions"] for _ in range(3)] == [2] * 3
    eventually(lambda: metric(triton, "request_log_dropped_total", deployment=name) == 3)
    assert "The request log fails: Not a directory" in status(triton, name).stdout
    eventually(lambda: not helpers(triton, name, "request_log"))

    (tmp_path / "file").unlink()
    client.predict(name, ROW)
    eventually(lambda: metric(triton, "request_log_written_total", deployment=name) == 1)
    assert usage(triton, name)["log_problem"] is None


@pytest.mark.slow
def test_a_store_that_hangs_holds_up_neither_requests_nor_the_unload(triton, client, name, tmp_path):
    data = np.zeros(1 << 20)
    model = save_pyfunc(tmp_path, "return model_input[:1]", input_example=data[:2])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"s3://127.0.0.1:{silent.getsockname()[1]}/bucket/log"
        client.create_deployment(name, model, config={**THIS_PYTHON, "log_requests": address})
        (writer,) = helpers(triton, name, "request_log")
        for _ in range(40):
            assert client.predict(name, data)["predictions"] == [0]
        eventually(lambda: metric(triton, "request_log_dropped_total", deployment=name) > 0)
        client.delete_deployment(name)
    assert not is_alive(writer)
    assert "The request log dropped 40 requests in all." in triton.log.read_text(errors="replace")


@pytest.mark.slow
def test_a_killed_writer_is_replaced_and_a_killed_stubs_writer_writes_what_it_has(triton, client, name, tmp_path):
    client.create_deployment(name, fragile(tmp_path), config={**THIS_PYTHON, "log_requests": tmp_path / "log"})
    kill(helpers(triton, name, "request_log")[0])
    eventually(lambda: usage(triton, name)["log_problem"])
    client.predict(name, ROW, request_id="kept")
    (writer,) = eventually(lambda: helpers(triton, name, "request_log"))
    eventually(lambda: "pyarrow" in str(writer.memory_maps()))
    kill(stubs(triton, name)[0])
    eventually(lambda: not is_alive(writer))
    assert pd.read_parquet(tmp_path / "log")["request_id"].tolist() == ["kept"]
    client.delete_deployment(name)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"log_requests": "gs://bucket/log"}, "must be a path or s3://"),
        ({"log_requests": "s3://key:hunter2@bucket/log"}, "credentials go in the server's variables"),
        ({"log_requests": "False"}, "An empty value turns the log off"),
        ({"log_requests": "s3:/bucket/log"}, "must be a path or s3://"),
        ({"log_sample": 10}, "less than or equal to 1"),
        ({"log_requests": "REPOSITORY/log"}, "outside the model repository"),
    ],
)
def test_a_bad_option_is_refused(triton, client, name, tmp_path, config, said):
    config = {key: str(value).replace("REPOSITORY", str(triton.repository)) for key, value in config.items()}
    with pytest.raises(InvalidInput, match=said) as caught:
        client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0], config=config)
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize(("requirement", "added"), [("mlflow-skinny", ["pyarrow"]), ("mlflow", [])])
def test_an_environment_without_pyarrow_gets_it(tmp_path, requirement, added):
    model = save_pyfunc(tmp_path, "return model_input", pip_requirements=[requirement])

    def packages(**options):
        files = lay_out(model, **options).files
        (manifest,) = [data for path, data in files.items() if path.endswith("/manifest.json")]
        return json.loads(manifest)["needs"]["packages"]

    assert packages(log_requests=tmp_path) == packages() + added


def test_a_model_without_a_worker_gets_a_warning(client, name, tmp_path, caplog):
    client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0], config={"log_requests": tmp_path, "dry_run": True})
    assert "The option log_requests is ignored" in caplog.text


@pytest.mark.slow
class TestOnTheEmbeddedServer:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("embedded")
        followed = folder / "followed"
        followed.touch()
        with environment(MLFLOW_TRITON_HOME=str(folder / "home")), TritonPlugin("triton:/local") as client:
            try:
                client.create_deployment("m", fragile(folder), config={**THIS_PYTHON, "log_requests": folder / "log"})
                client.create_deployment("m.2", fragile(folder), config=THIS_PYTHON)
                follower = spawn(["mlflow-triton", "logs", "m", "-f", "-n", "1"], {}, followed, followed)
                eventually(followed.read_text)
                for name in ("m.2", "m"):
                    with pytest.raises(ModelFailed):
                        client.predict(name, RAISES, request_id=f"to {name}")
                eventually(lambda: "'to m'" in followed.read_text())
                follower.terminate()
                client.predict("m", ROW, request_id="last")
            finally:
                embedded.stop(folder / "home")
            return SimpleNamespace(
                ids=pd.read_parquet(folder / "log")["request_id"].tolist(),
                followed=followed.read_text(),
                lines=cli("mlflow-triton", "logs", "m").stdout,
                check=cli("mlflow-triton", "status", "--check", "-t", "triton:/local", check=False),
                unknown=cli("mlflow-triton", "logs", "nobody", check=False),
            )

    def test_stopping_the_server_writes_the_log(self, seen):
        assert seen.ids == ["to m", "last"]

    def test_a_check_does_not_start_the_server(self, seen):
        assert seen.check.returncode == 1
        assert "is not running" in seen.check.stderr

    def test_logs_picks_one_deployments_lines(self, seen):
        assert "ERROR request 'to m': The model raised KeyError" in seen.lines
        assert "successfully loaded 'm'" in seen.lines
        assert "m.2" not in seen.lines + seen.followed

    def test_logs_refuses_an_unknown_name(self, seen):
        assert seen.unknown.returncode == 1
        assert "has no deployment 'nobody'" in seen.unknown.stderr
