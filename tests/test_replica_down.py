"""A rollback goes ahead without a replica, and sync brings that one into line."""

import contextlib
from types import SimpleNamespace

import pytest
from support.forks import cli
from support.models import factor_of, scaler
from support.rollouts import loaded_models, quick, staged
from support.servers import Triton, environment, free_port

from mlflow_triton import sync
from mlflow_triton.errors import Unavailable

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with Triton(folder) as first, Triton(folder) as second:
        url = f"{first.address},{second.address}"
        with environment(**{**first.env, "TRITON_URL": url}):
            yield SimpleNamespace(first=first, second=second, client=first.client(url))


@contextlib.contextmanager
def silent(server):
    """As behind a broken network: it keeps what it has loaded."""
    server.process_of_triton().suspend()
    try:
        yield
    finally:
        server.process_of_triton().resume()


def sync_file(folder, name, model):
    (folder / "sync.yaml").write_text(f"deployments: {{{name}: {model}}}")
    return folder / "sync.yaml"


def test_an_update_is_refused_and_a_rollback_goes_ahead(pair, name, tmp_path, caplog):
    for factor in (1, 2):
        pair.client.deploy(scaler(tmp_path, "onnx", factor)[0], name)
    pair.first.stop()
    try:
        with pytest.raises(Unavailable, match="Nothing was changed"):
            pair.client.update_deployment(name, scaler(tmp_path, "onnx", 3)[0])
        assert pair.client.rollback_deployment(name)["changed"]
        assert factor_of(pair.second.client(), name) == 1
        assert f"{pair.first.address} is down, and is left out" in caplog.text
    finally:
        pair.first.start()
    assert factor_of(pair.first.client(), name) == 1


def test_a_rollback_is_refused_if_no_replica_is_up(pair, name, tmp_path):
    for factor in (1, 2):
        pair.client.deploy(scaler(tmp_path, "onnx", factor)[0], name)
    with pytest.raises(Unavailable):
        pair.first.client(f"127.0.0.1:{free_port()},127.0.0.1:{free_port()}").rollback_deployment(name)
    assert pair.client.get_deployment(name)["release"].startswith("r2")


@pytest.mark.parametrize("kind", ["onnx", "configured"])
def test_sync_brings_a_replica_that_was_silent_into_line(pair, name, tmp_path, kind):
    """After a restart, a user's own config does not say which release it is of."""
    models = [scaler(tmp_path, kind, factor)[0] for factor in (1, 2)]
    for model in models:
        pair.client.deploy(model, name)
    if kind == "configured":
        pair.first.restart()
    with silent(pair.first):
        pair.client.rollback_deployment(name)
    assert factor_of(pair.first.client(), name) == 2
    assert pair.client.get_deployment(name)["reason"].startswith("It serves")
    assert cli("mlflow-triton", "status", name, "--check", check=False).returncode == 1
    (result,) = sync.run_once(sync_file(tmp_path, name, models[1]))
    assert result.action == "hold"
    assert factor_of(pair.first.client(), name) == 1
    assert pair.client.get_deployment(name)["reason"] == ""


def test_sync_ends_a_rollout_on_a_replica_that_has_missed_its_abort(pair, name, tmp_path):
    live = quick(tmp_path, 1)
    pair.client.create_deployment(name, live)
    pair.client.update_deployment(name, quick(tmp_path, 2), config=staged("90"))
    with silent(pair.first):
        pair.client.rollback_deployment(name)
    assert len(loaded_models(pair.first, name)) == 3
    sync.run_once(sync_file(tmp_path, name, live))
    assert loaded_models(pair.first, name) == [name]
    assert {factor_of(pair.first.client(), name) for _ in range(10)} == {1}
