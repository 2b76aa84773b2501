"""What the released version stored still opens, and its clients and releases work with ours."""

import json
import signal
import textwrap
from types import SimpleNamespace

import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support.models import THIS_PYTHON, factor_of, gated, save_sklearn, scaler
from support.monitoring import kill, stubs
from support.released import Released
from support.rollouts import staged
from support.servers import environment, eventually
from support.stores import DISK_AND_S3, open_site, unused_name

from mlflow_triton import embedded, sync
from mlflow_triton.batch import transform
from mlflow_triton.deployments import TritonPlugin
from mlflow_triton.errors import NotFound

pytestmark = [pytest.mark.slow, pytest.mark.starts_early]

START = """
import json, os, signal, sys, threading, time
import numpy as np, pandas as pd
from mlflow_triton import batch, sync
from mlflow_triton.deployments import TritonPlugin
client = TritonPlugin("triton")
given = json.loads(sys.argv[1])
"""
FRAME = pd.DataFrame({"x": [1.0, 2.0]})


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs a program on the released package."""
    package = Released(tmp_path_factory.mktemp("released"))

    def run(server, program, exit_code=0, **given):
        with environment(**server.env):
            return package.run(START + textwrap.dedent(program), json.dumps(given, default=str), exit_code=exit_code)

    return run


def line(parent, slope):
    return save_sklearn(parent, LinearRegression().fit(FRAME, FRAME.x * slope), input_example=FRAME)


@pytest.fixture(scope="module", params=DISK_AND_S3)
def stored(request, released, tmp_path_factory):
    """A server whose repository the released version wrote, until it was killed in the middle of an update."""
    folder = tmp_path_factory.mktemp("stored")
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
    with open_site(request, request.param) as server:
        released(server, program, -signal.SIGKILL, folder=folder, python=THIS_PYTHON, **given)
        (folder / "gate").touch()
        eventually(lambda: factor_of(server.client(), "killed") == 9)
        server.folder = folder
        yield server


def test_its_journal_is_undone(stored):
    assert "killed/mlflow-pending.json" in stored.store.snapshot("killed")
    assert stored.client().get_deployment("killed")["reason"] == ""
    assert factor_of(stored.client(), "killed") == 1
    assert "killed/mlflow-pending.json" not in stored.store.snapshot("killed")


def test_its_live_release_is_seen_as_up_to_date(stored):
    assert not stored.client().update_deployment("history")["changed"]


def test_each_release_of_its_history_can_be_rolled_back_to(stored):
    client = stored.client()
    factors = []
    for release in sorted(row["release"] for row in client.deployment_history("history")):
        client.rollback_deployment("history", release)
        factors.append(factor_of(client, "history"))
    assert factors == [1, 2, 3, 4]


def test_its_worker_answers_our_client_over_http(stored):
    assert factor_of(stored.client(), "worker") == 5


def test_its_worker_answers_our_client_over_grpc(stored):
    assert factor_of(stored.client(stored.grpc_address), "worker") == 5


def test_its_worker_is_ready_until_its_stub_dies_and_is_then_repaired(stored):
    client = stored.client(f"127.1:{stored.port}")  # by that address, only the probe can tell
    assert client.get_deployment("worker")["state"] == "READY"
    kill(stubs(stored, "worker")[0])
    assert client.get_deployment("worker")["state"] == "UNAVAILABLE"
    assert not client.update_deployment("worker")["changed"]
    assert factor_of(client, "worker") == 5


def test_its_sync_file_is_in_step_and_still_the_owner(stored):
    with environment(**stored.env):
        (result,) = sync.run_once(stored.folder / "sync.yaml")
    assert result.action == "none"
    assert result.in_step


def test_its_transform_state_spares_a_finished_file(stored):
    with environment(**stored.env):
        (file,) = transform("synced", stored.folder / "rows.csv", stored.folder / "out").files
    assert file.skipped
    assert file.rows == 1


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"compile": "onnx"}], ids=["worker", "compiled"])
def test_its_client_calls_our_pyfunc_model(released, triton, client, name, tmp_path, options):
    client.create_deployment(name, line(tmp_path, 10), config={**THIS_PYTHON, **options})
    program = 'print(client.predict(given["name"], pd.DataFrame({"x": [3.0]}))["predictions"][0])'
    assert float(released(triton, program, name=name)) == pytest.approx(30)


class TestItsClientOnOurOnnxReleases:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, released, triton, client, tmp_path_factory):
        """We deploy the factors 2 and 3, and fail on a third. It calls the model and rolls it back."""
        folder = tmp_path_factory.mktemp("models")
        name = unused_name()
        client.create_deployment(name, scaler(folder, "onnx", 2)[0])
        client.update_deployment(name, scaler(folder, "onnx", 3)[0])
        with pytest.raises(NotFound):
            client.update_deployment(name, "models:/nothing/1")
        program = """
        answer = client.predict(given["name"], np.ones((1, 4)))["outputs"]["OUTPUT0"][0, 0]
        client.rollback_deployment(given["name"])
        listed = [row["name"] for row in client.list_deployments() if given["name"] in row["name"]]
        print(json.dumps({"answer": float(answer), "listed": listed}))
        """
        seen = SimpleNamespace(name=name, **json.loads(released(triton, program, name=name)))
        seen.factor = factor_of(client, name)
        return seen

    def test_it_gets_the_answer(self, seen):
        assert seen.answer == 3

    def test_it_takes_no_list_of_failed_attempts_for_a_deployment(self, seen):
        assert seen.listed == [seen.name]

    def test_it_rolls_back(self, seen):
        assert seen.factor == 2

    def test_we_can_undo_its_rollback(self, client, seen):
        client.rollback_deployment(seen.name)
        assert factor_of(client, seen.name) == 3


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


def test_its_worker_is_the_live_release_of_a_rollout_and_its_client_calls_both(
    released, triton, client, name, tmp_path
):
    program = "client.create_deployment(given['name'], given['model'], config=given['python'])"
    released(triton, program, name=name, model=line(tmp_path, 1), python=THIS_PYTHON)
    client.update_deployment(name, line(tmp_path, 2), config=staged("50", max_disagreement=1))
    program = """
    answers = [client.predict(given["name"], pd.DataFrame({"x": [1.0]}))["predictions"] for _ in range(40)]
    print(sorted({round(float(answer[0])) for answer in answers}))
    try:
        client.update_deployment(given["name"])
    except Exception as error:
        print(error)
    """
    answers, refusal = released(triton, program, name=name).splitlines()
    assert answers == "[1, 2]"
    assert "written by a newer mlflow-triton" in refusal
    assert client.rollout_status(name)["figures"]["disagreement"] == 1
    client.rollback_deployment(name)
    assert "READY" in released(triton, "print(client.get_deployment(given['name']))", name=name)
