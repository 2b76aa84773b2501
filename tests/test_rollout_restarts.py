"""One of two replicas restarts in the middle of a command, which then goes on."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.killing import run
from support.models import X, factor_of, python_backend, save_bundle, scale_config, scaler
from support.rollouts import figures_at, loaded_models, plain_client, staged
from support.servers import Triton

from mlflow_triton.errors import Unavailable

pytestmark = [pytest.mark.extended, pytest.mark.starts_early, pytest.mark.timeout(900)]

# The command, and the config before whose write the replica restarts. It has then loaded what that config describes.
CASES = {
    "candidate": ("update_deployment", ".mlflow-triton.NAME.candidate"),
    "live": ("update_deployment", ".mlflow-triton.NAME.live"),
    "router": ("update_deployment", "NAME"),
    "promotion": ("promote_deployment", "NAME"),
    "abort": ("rollback_deployment", "NAME"),
    "no-rollout": ("update_deployment", "NAME"),
}
STARTS = ["candidate", "live", "router"]


def reads_its_config(parent, factor):
    """A ready-made folder that does not load with any other config."""
    code = python_backend(f"outputs = {{'OUTPUT0': inputs['INPUT0'] * {factor}}}")
    code += "    def initialize(self, args):\n        json.loads(args['model_config'])['output'][0]['data_type']\n"
    return save_bundle(parent, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Each case is a deployment that goes from the factor 1 to the factor 2. They all wait for the same restart."""
    folder = tmp_path_factory.mktemp("fleet")
    models = dict.fromkeys(CASES, (reads_its_config(folder, 1), reads_its_config(folder, 2)))
    models["no-rollout"] = [scaler(folder, "onnx", factor)[0] for factor in (1, 2)]

    def attempt(case):
        (verb, model), name, (old, new) = CASES[case], f"m-{case}", models[case]
        client.create_deployment(name, old, config={"instances": 1} if case == "no-rollout" else staged("100"))
        if verb != "update_deployment":
            client.update_deployment(name, new)

        def on_step(step):
            if step == f"write {model}/config.pbtxt":
                restart.wait()

        arguments = [new] if verb == "update_deployment" else []
        return run(both, verb, name, *arguments, kill_after=math.inf, on_step=on_step).error

    with Triton(folder / "repository") as restarted, Triton(restarted.repository) as other:
        both = SimpleNamespace(env={**other.env, "TRITON_URL": f"{restarted.address},{other.address}"})
        client = other.client(both.env["TRITON_URL"])
        restart = threading.Barrier(len(CASES), restarted.restart, timeout=300)
        with ThreadPoolExecutor(len(CASES)) as pool:
            assert list(pool.map(attempt, CASES)) == [None] * len(CASES)
        yield restarted


@pytest.mark.parametrize("case", STARTS)
def test_a_rollout_starts_on_that_replica_too(fleet, case):
    client, name = fleet.client(), f"m-{case}"
    assert factor_of(client, name) == 2
    assert figures_at(client, name, 1)["errors"] == 0


@pytest.mark.parametrize("case", STARTS)
def test_its_live_release_answers_there(fleet, case):
    infer = plain_client(fleet, "http")
    assert infer(f"m-{case}", parameters={"mlflow_live_only": True}).as_numpy("OUTPUT0")[0, 0] == X[0, 0]


@pytest.mark.parametrize(("case", "factor"), [("promotion", 2), ("abort", 1), ("no-rollout", 2)])
def test_that_replica_serves_the_release_that_stays_and_no_other(fleet, case, factor):
    assert factor_of(fleet.client(), f"m-{case}") == factor
    assert loaded_models(fleet, f"m-{case}") == [f"m-{case}"]


def test_that_replica_is_ready(fleet):
    assert fleet.ready()


def test_an_update_is_undone_if_a_replica_is_down_when_its_config_is_stored(tmp_path):
    """That replica may be starting from either config."""
    old, new = (scaler(tmp_path, "onnx", factor)[0] for factor in (1, 2))
    with Triton(tmp_path / "repository") as stopped, Triton(stopped.repository) as other:
        both = SimpleNamespace(env={**other.env, "TRITON_URL": f"{stopped.address},{other.address}"})
        other.client(both.env["TRITON_URL"]).create_deployment("down", old)

        def on_step(step):
            if step == "write NAME/config.pbtxt":
                stopped.stop()

        assert isinstance(
            run(both, "update_deployment", "down", new, kill_after=math.inf, on_step=on_step).error, Unavailable
        )
        assert factor_of(other.client(), "down") == 1
