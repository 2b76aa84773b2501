"""A repository or a request log on a small tmpfs. test_stored_state.py runs this file in a mount namespace."""

import contextlib
import subprocess

import pytest
from mlflow.exceptions import MlflowException
from support.models import THIS_PYTHON, factor_of, save_bundle, scale_config, scale_graph
from support.monitoring import ROW, fragile, metric, usage
from support.servers import Triton, eventually, tree
from support.stores import Disk


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], check=True)
    with Triton(folder) as triton:
        yield triton
    subprocess.run(["umount", folder], check=True)


def model(parent, factor):
    files = {"1/model.onnx": scale_graph(factor).SerializeToString(), "1/weights": bytes([factor]) * (4 << 20)}
    return save_bundle(parent, {"config.pbtxt": scale_config(), **files})


@pytest.fixture
def deployed(server, name, tmp_path):
    server.client().create_deployment(name, model(tmp_path, 1))
    yield name
    server.client().delete_deployment(name)


@contextlib.contextmanager
def filled(server, spare=0):
    filler = server.repository / "filler"
    with filler.open("wb", buffering=0) as file:
        with contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 16))
        file.truncate(file.tell() - spare)
    try:
        yield
    finally:
        filler.unlink()


# No room for the journal; for the kept copy; for the live copy, when the old files are being replaced.
SPARE_BYTES = [0, 1 << 20, 6 << 20]


@pytest.mark.parametrize("spare", SPARE_BYTES)
def test_a_create_leaves_nothing(server, name, tmp_path, spare):
    with filled(server, spare), pytest.raises(MlflowException, match="No space left"):
        server.client().create_deployment(name, model(tmp_path, 2))
    assert tree(server.repository) == {}


@pytest.mark.parametrize("spare", SPARE_BYTES)
def test_an_update_changes_nothing(server, deployed, tmp_path, spare):
    before = Disk(server.repository).snapshot(deployed)
    with filled(server, spare), pytest.raises(MlflowException, match="No space left"):
        server.client().update_deployment(deployed, model(tmp_path, 2))
    assert Disk(server.repository).snapshot(deployed) == before
    assert factor_of(server.client(), deployed) == 1


def test_a_delete_works(server, deployed):
    with filled(server):
        server.client().delete_deployment(deployed)
    assert tree(server.repository) == {}


def test_a_request_log_drops_and_counts(server, name, tmp_path):
    log = tmp_path / "log"
    log.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", log], check=True)
    (log / "filler").write_bytes(bytes(4096))
    client = server.client()
    client.create_deployment(name, fragile(tmp_path), config={**THIS_PYTHON, "log_requests": log, "idle_timeout": 2})
    assert [client.predict(name, ROW)["predictions"] for _ in range(3)] == [2] * 3
    eventually(lambda: metric(server, "request_log_dropped_total", deployment=name) == 3)
    assert "No space left" in usage(server, name)["log_problem"]
    assert [path.name for path in log.rglob("*") if path.is_file()] == ["filler"]
    client.delete_deployment(name)
    subprocess.run(["umount", log], check=True)
