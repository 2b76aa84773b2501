"""An undo or a delete while a load is running.

Triton can crash if it unloads a model within moments of a load. Its verbose log shows how long it was given.
"""

import contextlib
import datetime
import os
import re
import signal

import pytest
from support.forks import spawn
from support.models import factor_of, save_bundle, scale_config, scaler
from support.servers import Triton, eventually
from support.stores import Disk, unused_name

from mlflow_triton.errors import LoadFailed, ModelFailed

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("repository"), "--log-verbose=2") as server:
        yield server


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def start(triton, tmp_path, *words):
    (tmp_path / "log").touch()
    return spawn(["mlflow-triton", *words], triton.env, tmp_path / "log", tmp_path / "log")


def start_gated_deploy(triton, name, gate, then="pass"):
    """It waits in `initialize`, by when Triton has read all its files."""
    code = f"""
import os, time
class TritonPythonModel:
    def initialize(self, args):
        open('{gate}.reached', 'w').close()
        while not os.path.exists('{gate}'): time.sleep(0.05)
        {then}
"""
    model = save_bundle(gate.parent, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})
    process = start(triton, gate.parent, "deploy", model, "--name", name)
    eventually(gate.with_suffix(".reached").exists)
    return process


@contextlib.contextmanager
def until_it_waits_for_the_load(triton, name):
    """Leaves the block once a client has asked for the index a few times, or has made a call that Triton holds back."""
    seen = len(triton.log.read_text())
    yield
    eventually(
        lambda: (
            (text := triton.log.read_text()[seen:]).count("/v2/repository/index") > 3 or f"conflict '{name}'" in text
        )
    )


def seconds_from_load_to_unload(triton, name):
    pattern = rf"^.\d+ (\S+) .*(successfully loaded|AsyncUnload\(\)) '{name}'"
    *_, loaded, unloaded = re.findall(pattern, triton.log.read_text(), re.MULTILINE)
    assert [loaded[1], unloaded[1]] == ["successfully loaded", "AsyncUnload()"]
    start, end = (datetime.datetime.strptime(time, "%H:%M:%S.%f") for time, _ in (loaded, unloaded))
    return (end - start).total_seconds() % 86400


def test_an_interrupted_create_pauses_after_its_load(triton, name, gate):
    process = start_gated_deploy(triton, name, gate)
    with until_it_waits_for_the_load(triton, name):
        os.kill(process.pid, signal.SIGINT)
    gate.touch()
    process.join()
    assert seconds_from_load_to_unload(triton, name) > 0.2


class TestADeleteDuringTheLoadOfAKilledUpdate:
    @pytest.fixture(scope="class")
    @classmethod
    def deleted(cls, triton, tmp_path_factory):
        name, folder = unused_name(), tmp_path_factory.mktemp("delete")
        triton.client().create_deployment(name, scaler(folder, "bundle", 2)[0])
        update = start_gated_deploy(triton, name, folder / "gate")
        update.kill()
        update.join()
        (triton.repository / name / "mlflow-meta.json").write_text("{")  # a delete needs no whole record
        delete = start(triton, folder, "delete", name)
        try:
            eventually(lambda: f"conflict '{name}'" in triton.log.read_text())
        finally:
            (folder / "gate").touch()
        delete.join()
        assert delete.exitcode == 0
        return name

    def test_it_pauses_after_that_load(self, triton, deleted):
        assert seconds_from_load_to_unload(triton, deleted) > 0.2

    def test_it_loads_nothing_itself(self, triton, deleted):
        """The files may be half written."""
        assert triton.log.read_text().count(f"loading: {deleted}:") == 2

    def test_the_server_is_ready(self, triton, deleted):
        assert triton.ready()

    def test_the_name_can_be_used_again(self, triton, deleted, tmp_path):
        triton.client().create_deployment(deleted, scaler(tmp_path, "bundle", 3)[0])
        assert factor_of(triton.client(), deleted) == 3


def test_a_model_is_unloaded_even_if_the_index_fails(triton, name, gate, request):
    """It takes a killed create. The delete of a finished one is refused before it unloads anything."""
    process = start_gated_deploy(triton, name, gate)
    process.kill()
    process.join()
    gate.touch()
    eventually(triton.ready)
    (triton.repository / "dangling").symlink_to("nowhere")
    request.addfinalizer((triton.repository / "dangling").unlink)
    with pytest.raises(ModelFailed, match="dangling"):  # only the index can show that the unload has ended
        triton.client().delete_deployment(name)
    eventually(lambda: f"successfully unloaded '{name}'" in triton.log.read_text())


def test_a_failed_create_pauses_after_the_load_of_its_stand_in(triton, name, tmp_path):
    with pytest.raises(LoadFailed):
        triton.client().create_deployment(name, scaler(tmp_path, "bundle", None)[0])
    assert seconds_from_load_to_unload(triton, name) > 0.2


@pytest.mark.parametrize("then", ["pass", "raise ValueError"], ids=["the load succeeds", "the load fails"])
def test_the_next_command_finishes_a_create_that_was_interrupted_twice(triton, name, gate, then):
    process = start_gated_deploy(triton, name, gate, then)
    with until_it_waits_for_the_load(triton, name):
        os.kill(process.pid, signal.SIGINT)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    gate.touch()
    assert process.exitcode == 130
    assert not list((triton.repository / name).glob("1/*"))
    triton.client().list_deployments()
    assert seconds_from_load_to_unload(triton, name) > 0.2
    assert triton.ready()
    assert Disk(triton.repository).traces(name) == {}


def test_a_delete_that_has_waited_for_a_create_says_that_it_deleted(triton, name, gate, tmp_path):
    create = start_gated_deploy(triton, name, gate)
    delete = start(triton, tmp_path, "delete", name)
    eventually(lambda: f"Waiting for the lock on '{name}'" in (tmp_path / "log").read_text())
    gate.touch()
    create.join()
    delete.join()
    assert f"Deleted '{name}'." in (tmp_path / "log").read_text()
