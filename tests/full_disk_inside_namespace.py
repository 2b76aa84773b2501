"""A repository on a small tmpfs. test_stored_state.py runs this file in a mount namespace of its own."""

import contextlib
import subprocess

import pytest
from mlflow.exceptions import MlflowException
from support.models import factor_of, save_bundle, scale_config, scale_graph
from support.servers import Triton, tree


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
@pytest.mark.parametrize("spare", [0, 1 << 20, 6 << 20])
def test_an_update_and_a_create_change_nothing(server, name, tmp_path, spare):
    client = server.client()
    client.create_deployment(name, model(tmp_path, 1))
    with filled(server, spare):
        before = tree(server.repository)
        for verb, each in ((client.update_deployment, name), (client.create_deployment, f"{name}_new")):
            with pytest.raises(MlflowException, match="No space left"):
                verb(each, model(tmp_path, 2))
        assert tree(server.repository) == before
    assert factor_of(client, name) == 1
    client.delete_deployment(name)


def test_a_delete_works(server, name, tmp_path):
    client = server.client()
    client.create_deployment(name, model(tmp_path, 1))
    with filled(server):
        client.delete_deployment(name)
    assert tree(server.repository) == {}
