"""The sidecar: what it loads, and how it tells a broken replica from a broken model."""

import contextlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from support.forks import cli
from support.models import (
    THIS_PYTHON,
    factor_of,
    gated,
    gated_worker,
    python_backend,
    save_bundle,
    save_pyfunc,
    scale_config,
    scaler,
)
from support.packages import lib_reporter, serving_index, wheel
from support.rollouts import loaded_models, quick, staged
from support.servers import Service, Triton, eventually, free_port, own_cache, tree

pytestmark = [pytest.mark.extended, pytest.mark.starts_early]
NOBODY = f"127.0.0.1:{free_port()}"
STREAMS = (
    "predict = lambda self, context, model_input: 0\n    def predict_stream(self, context, model_input, params=None):"
)


@pytest.fixture
def peer(tmp_path):
    """A replica that is in service."""
    with Triton(tmp_path / "models") as server:
        yield server


@contextlib.contextmanager
def new_replica(repository, peers, *flags, env=None):
    """A Triton that loads nothing by itself, with its sidecar."""
    with Triton(repository, "--model-control-mode=explicit", env=env) as server:
        url = f"http://127.0.0.1:{free_port()}"
        words = [
            "mlflow-triton",
            "sidecar",
            "--peers",
            peers,
            "--listen",
            url.removeprefix("http://"),
            "--interval=0.3",
        ]
        with Service([*words, *flags], f"{url}/healthz", server.env) as server.sidecar:
            server.probe_text = lambda: requests.get(f"{url}/ready", timeout=60).text
            server.takes_traffic = lambda: requests.get(f"{url}/ready", timeout=60).ok
            yield server


def fragile(parent):
    """It fails to load on a server that has the variable BREAKS, and hangs while the file that HANGS names exists."""
    code = "import os, time\nassert 'BREAKS' not in os.environ, 'it broke'\n"
    code += "while os.path.exists(os.environ.get('HANGS', '')): time.sleep(0.05)\n"
    code += python_backend("outputs = {'OUTPUT0': inputs['INPUT0']}")
    return save_bundle(parent, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})


@pytest.fixture
def two_models(peer, tmp_path):
    peer.client().create_deployment("fragile", fragile(tmp_path))
    peer.client().create_deployment("sound", quick(tmp_path, 2))


def test_it_is_ready_only_once_each_model_has_loaded_and_it_writes_nothing(peer, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    peer.client().create_deployment("slow", gated(tmp_path, gate, 3))
    gate.unlink()
    before = tree(peer.repository)
    with new_replica(peer.repository, peer.address) as new:
        eventually(lambda: "slow: Other replicas serve it. Release r1" in new.probe_text())
        assert not new.takes_traffic()
        gate.touch()
        eventually(new.takes_traffic)
        assert factor_of(new.client(), "slow") == 3
    assert tree(peer.repository) == before


def test_a_model_that_a_peer_serves_keeps_it_out_until_no_peer_does(peer, two_models):
    with new_replica(peer.repository, peer.address, "--patience=0", env={"BREAKS": "1"}) as new:
        eventually(lambda: "it broke" in new.probe_text())
        peer.process_of_triton().suspend()
        time.sleep(8)  # one question to it goes unanswered
        peer.process_of_triton().resume()
        assert not new.takes_traffic()
        peer.client().server().replicas[0].unload("fragile", 60)
        eventually(new.takes_traffic)
        assert factor_of(new.client(), "sound") == 2


def test_the_first_replica_is_not_kept_out_by_a_broken_model_and_loads_one_whose_record_is_damaged(peer, two_models):
    (peer.repository / "sound/mlflow-meta.json").write_text("{")
    with new_replica(peer.repository, NOBODY, env={"BREAKS": "1"}) as new:
        eventually(new.takes_traffic)
        assert factor_of(new.client(), "sound") == 2


def test_it_waits_for_a_load_that_hangs_everywhere_only_as_long_as_its_patience(peer, two_models, tmp_path):
    peer.client().server().replicas[0].unload("fragile", 60)
    (tmp_path / "hangs").touch()
    with new_replica(peer.repository, peer.address, "--patience=3", env={"HANGS": str(tmp_path / "hangs")}) as new:
        eventually(new.takes_traffic)
        assert loaded_models(new, "fragile") == []
        (tmp_path / "hangs").unlink()
        assert "fragile: Release r1" in new.sidecar.log.read_text()


def test_the_first_replica_waits_for_its_index_but_not_for_a_package_that_has_gone(tmp_path):
    with serving_index() as index:
        with Triton(tmp_path / "models", env=index.variables | own_cache(tmp_path / "one")) as first:
            first.client().create_deployment("built", lib_reporter(tmp_path))
            first.client().create_deployment("sound", quick(tmp_path, 2))
        index.is_down = True
        with new_replica(first.repository, NOBODY, env=index.variables | own_cache(tmp_path / "other")) as new:
            eventually(lambda: new.probe_text().startswith("built:") and "package index can" in new.probe_text())
            assert not new.takes_traffic()
            del index.files[wheel("lib", "1.0")[0]]
            index.is_down = False
            eventually(new.takes_traffic)


def test_a_ready_replica_stays_so_when_a_model_or_the_repository_fails(peer, tmp_path):
    peer.client().create_deployment("sound", quick(tmp_path, 2))
    with new_replica(peer.repository, peer.address, env={"BREAKS": "1"}) as new:
        eventually(new.takes_traffic)
        peer.client().create_deployment("fragile", fragile(tmp_path))
        eventually(lambda: "it broke" in new.sidecar.log.read_text())
        assert new.takes_traffic()
        shutil.rmtree(peer.repository)
        eventually(lambda: "No such file" in new.sidecar.log.read_text() or "no such" in new.sidecar.log.read_text())
        assert new.takes_traffic()
        assert factor_of(new.client(), "sound") == 2


def test_it_follows_each_change_that_has_missed_its_replica(peer, name, tmp_path):
    client = peer.client()
    client.create_deployment(name, scaler(tmp_path, "configured", 1)[0])
    with new_replica(peer.repository, peer.address) as new:
        eventually(new.takes_traffic)
        client.update_deployment(name, quick(tmp_path, 2))
        eventually(lambda: factor_of(new.client(), name) == 2)
        client.update_deployment(name, quick(tmp_path, 3), config=staged("50"))
        eventually(lambda: factor_of(new.client(), name) == 3)
        client.rollback_deployment(name)
        eventually(lambda: loaded_models(new, name) == [name])
        assert {factor_of(new.client(), name) for _ in range(20)} == {2}
        client.delete_deployment(name)
        eventually(lambda: loaded_models(new, name) == [])


def test_a_replica_that_starts_during_a_change_ends_on_the_committed_release(peer, name, tmp_path):
    peer.client().create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    gate = tmp_path / "gate"
    model = gated_worker(tmp_path, gate, 2)
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        update = pool.submit(peer.client().update_deployment, name, model, config=THIS_PYTHON)
        try:
            eventually((tmp_path / "gate.reached").exists)
            new = stack.enter_context(new_replica(peer.repository, peer.address))
            eventually(new.takes_traffic)
            assert factor_of(new.client(), name) == 1
        finally:
            gate.touch()
        update.result()
        eventually(lambda: factor_of(new.client(), name) == 2)


def test_it_loads_again_what_was_replaced_in_place_during_its_load(peer, name, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    peer.client().create_deployment(name, gated(tmp_path, gate, 3))
    code = peer.repository / name / "1/model.py"
    committed = code.read_text()
    code.write_text(committed.replace("* 3", "* 77"))
    for file in (gate, tmp_path / "gate.reached"):
        file.unlink()
    with new_replica(peer.repository, peer.address) as new:
        eventually((tmp_path / "gate.reached").exists)
        code.write_text(committed)  # as the undo of an update would
        gate.touch()
        eventually(new.takes_traffic)
        assert factor_of(new.client(), name) == 3


def test_a_new_replica_streams_and_leaves_an_idle_model_at_rest(peer, tmp_path):
    model = save_pyfunc(tmp_path, "yield from (1, 2)", head=STREAMS)
    peer.client().create_deployment("agent", model, config={**THIS_PYTHON, "idle_timeout": 1000})
    with new_replica(peer.repository, peer.address) as new:
        eventually(new.takes_traffic)
        eventually(lambda: not [each for each in new.process_of_triton().children() if each.children()])
        assert list(new.client().predict_stream("agent", "?")) == [1, 2]


def test_it_refuses_several_replicas(peer):
    words = ["sidecar", "--peers", NOBODY, "-t", f"triton://{peer.address},{NOBODY}"]
    assert "belongs to one replica" in cli("mlflow-triton", *words, env=peer.env, check=False).stderr
