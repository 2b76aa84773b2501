"""What the released version stored still opens, and its clients and releases work with ours.

tests/data holds that version's package, as `git archive a81585e mlflow_triton` gives it.
"""

import json
import signal
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support.models import THIS_PYTHON, factor_of, gated, save_sklearn, scaler
from support.servers import Triton, environment, eventually
from support.stores import Bucket, Disk

from mlflow_triton import embedded, sync
from mlflow_triton.batch import transform
from mlflow_triton.deployments import TritonPlugin

START = """
import json, os, signal, sys, threading, time
import numpy as np, pandas as pd
import mlflow_triton
from mlflow_triton import batch, sync
from mlflow_triton.deployments import TritonPlugin
assert mlflow_triton.__file__.startswith(os.getcwd())
client, given = TritonPlugin("triton"), json.loads(sys.argv[1])
"""
FRAME = pd.DataFrame({"x": [1.0, 2.0]})


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs a program on the released package."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parent / "data/released-a81585e.tar.gz") as tar:
        tar.extractall(folder)

    def run(server, program, code=0, **given):
        words = [sys.executable, "-c", START + textwrap.dedent(program), json.dumps(given, default=str)]
        with environment(**server.env):
            done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout

    return run


def line(parent, slope):
    return save_sklearn(parent, LinearRegression().fit(FRAME, FRAME.x * slope), input_example=FRAME)


@pytest.fixture(scope="module", params=["disk", "s3"])
def stored(request, released, tmp_path_factory):
    """A server whose repository the released version wrote, until it was killed in the middle of an update."""
    folder = tmp_path_factory.mktemp("stored")
    store = Disk(folder / "repository") if request.param == "disk" else Bucket(request.getfixturevalue("s3_endpoint"))
    (folder / "sync.yaml").write_text(f"prune: true\ndeployments: {{synced: {scaler(folder, 'onnx', 6)[0]}}}")
    (folder / "rows.csv").write_text("1,2,3,4\n")
    program = """
    first, *later = given["history"]
    client.create_deployment("history", first, config={"instances": 1})
    for each in later:
        client.update_deployment("history", each)
    client.create_deployment("worker", given["worker"], config=given["python"])
    sync.run_once(given["folder"] + "/sync.yaml")
    batch.transform("synced", given["folder"] + "/rows.csv", given["folder"] + "/out")
    client.create_deployment("killed", first)
    threading.Thread(target=client.update_deployment, args=["killed", given["gated"]]).start()
    while not os.path.exists(given["folder"] + "/gate.reached"):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    given = {
        "history": [scaler(folder, kind, n)[0] for n, kind in enumerate(["onnx", "configured", "bundle", "onnx"], 1)],
        "worker": scaler(folder, "pyfunc", 5)[0],
        "gated": gated(folder, folder / "gate", 9),
    }
    with Triton(store.address) as server:
        released(server, program, -signal.SIGKILL, folder=folder, python=THIS_PYTHON, **given)
        (folder / "gate").touch()
        eventually(lambda: factor_of(server.client(), "killed") == 9)
        server.folder, server.store = folder, store
        yield server


def test_its_journal_is_undone(stored):
    assert "killed/mlflow-pending.json" in stored.store.snapshot("killed")
    assert stored.client().get_deployment("killed")["reason"] == ""
    assert factor_of(stored.client(), "killed") == 1
    assert "killed/mlflow-pending.json" not in stored.store.snapshot("killed")


def test_each_release_of_its_history_can_be_rolled_back_to(stored):
    client = stored.client()
    assert not client.update_deployment("history")["changed"]
    for factor, release in enumerate(sorted(row["release"] for row in client.deployment_history("history")), 1):
        client.rollback_deployment("history", release)
        assert factor_of(client, "history") == factor
    assert factor == 4


def test_its_worker_answers_our_client(stored):
    assert factor_of(stored.client(), "worker") == 5
    assert factor_of(stored.client(stored.grpc_address), "worker") == 5


def test_its_sync_file_is_in_step_and_still_the_owner(stored):
    with environment(**stored.env):
        (result,) = sync.run_once(stored.folder / "sync.yaml")
    assert (result.action, result.in_step) == ("none", True)


def test_its_transform_state_spares_a_finished_file(stored):
    with environment(**stored.env):
        (file,) = transform("synced", stored.folder / "rows.csv", stored.folder / "out").files
    assert (file.skipped, file.rows) == (True, 1)


def test_its_client_calls_and_rolls_back_our_releases(released, triton, client, name, tmp_path):
    client.create_deployment(f"{name}_worker", line(tmp_path, 10), config=THIS_PYTHON)
    client.create_deployment(f"{name}_compiled", line(tmp_path, 20), config={**THIS_PYTHON, "compile": "onnx"})
    client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0])
    client.update_deployment(name, scaler(tmp_path, "onnx", 3)[0])
    program = """
    name, frame = given["name"], pd.DataFrame({"x": [3.0]})
    answers = [client.predict(name + end, frame)["predictions"][0] for end in ("_worker", "_compiled")]
    answers.append(client.predict(name, np.ones((1, 4)))["outputs"]["OUTPUT0"][0, 0])
    client.rollback_deployment(name)
    print(json.dumps([round(each) for each in map(float, answers)]))
    """
    assert json.loads(released(triton, program, name=name)) == [30, 60, 3]
    assert factor_of(client, name) == 2
    client.rollback_deployment(name)
    assert factor_of(client, name) == 3


@pytest.mark.extended
def test_we_deploy_to_and_stop_the_embedded_server_that_it_started(released, triton, tmp_path):
    with environment(MLFLOW_TRITON_HOME=str(tmp_path / "home")):
        try:
            program = 'TritonPlugin("triton:/local").create_deployment("m", given["model"])'
            released(triton, program, model=scaler(tmp_path, "onnx", 1)[0])
            started = embedded.running(tmp_path / "home")
            client = TritonPlugin("triton:/local")
            client.update_deployment("m", scaler(tmp_path, "onnx", 2)[0])
            assert factor_of(client, "m") == 2
            assert embedded.running(tmp_path / "home") == started
        finally:
            assert embedded.stop(tmp_path / "home")
