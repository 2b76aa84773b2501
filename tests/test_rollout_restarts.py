"""One of two replicas restarts in the middle of a command, which then goes on or is undone."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.killing import run
from support.models import X, factor_of, python_backend, save_bundle, scale_config, scaler
from support.rollouts import figures_at, plain_client, quick, staged
from support.servers import Triton

from mlflow_triton.errors import LoadFailed, Unavailable

pytestmark = [pytest.mark.extended, pytest.mark.starts_early, pytest.mark.timeout(900)]

# The command, and the steps at the last of which the first replica restarts. By then it has done its part of them.
CASES = {
    "candidate": ("update_deployment", ["write .mlflow-triton.NAME.candidate/config.pbtxt"]),
    "live": ("update_deployment", ["write .mlflow-triton.NAME.live/config.pbtxt"]),
    "router": ("update_deployment", ["write NAME/config.pbtxt"]),
    "promotion": ("promote_deployment", ["write NAME/config.pbtxt"]),
    "abort": ("rollback_deployment", ["write NAME/config.pbtxt"]),
    "removal": ("rollback_deployment", ["unload .mlflow-triton.NAME.candidate"] * 2),
    "no-rollout": ("update_deployment", ["write NAME/config.pbtxt"]),
}
STARTS = ["candidate", "live", "router"]
ENDS = {"promotion": 2, "abort": 1, "removal": 1, "no-rollout": 2}


def reads_its_config(parent, factor):
    """A ready-made folder that does not load with any other config."""
    code = python_backend(f"outputs = {{'OUTPUT0': inputs['INPUT0'] * {factor}}}")
    code += "    def initialize(self, args):\n        json.loads(args['model_config'])['output'][0]['data_type']\n"
    return save_bundle(parent, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})


@contextlib.contextmanager
def two_replicas(repository):
    with Triton(repository) as first, Triton(repository) as second:
        url = f"{first.address},{second.address}"
        yield SimpleNamespace(
            first=first, second=second, env={**first.env, "TRITON_URL": url}, client=first.client(url)
        )


def error_of(pair, verb, *arguments, steps, then):
    """Run a command, and hold it at the last of those steps while `then` runs."""
    awaited = list(steps)

    def on_step(step):
        if awaited[:1] == [step]:
            del awaited[0]
            if not awaited:
                then()

    error = run(pair, verb, *arguments, kill_after=math.inf, on_step=on_step).error
    assert not awaited
    return error


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """Each case is a deployment that goes from the factor 1 to the factor 2. They all wait for the same restart."""
    folder = tmp_path_factory.mktemp("restarted")
    models = dict.fromkeys(CASES, (reads_its_config(folder, 1), reads_its_config(folder, 2)))
    models["no-rollout"] = [scaler(folder, "onnx", factor)[0] for factor in (1, 2)]

    def attempt(case):
        (verb, steps), name, (old, new) = CASES[case], f"m-{case}", models[case]
        pair.client.create_deployment(name, old, config={"instances": 1} if case == "no-rollout" else staged("100"))
        if verb == "update_deployment":
            return error_of(pair, verb, name, new, steps=steps, then=restart.wait)
        pair.client.update_deployment(name, new)
        return error_of(pair, verb, name, steps=steps, then=restart.wait)

    with two_replicas(folder / "repository") as pair:
        restart = threading.Barrier(len(CASES), pair.first.restart, timeout=300)
        with ThreadPoolExecutor(len(CASES)) as pool:
            assert list(pool.map(attempt, CASES)) == [None] * len(CASES)
        yield pair.first


@pytest.mark.parametrize("case", STARTS)
def test_a_rollout_starts_on_that_replica_too(restarted, case):
    client, name = restarted.client(), f"m-{case}"
    assert factor_of(client, name) == 2
    assert figures_at(client, name, 1)["errors"] == 0


@pytest.mark.parametrize("case", STARTS)
def test_its_live_release_answers_there(restarted, case):
    infer = plain_client(restarted, "http")
    assert infer(f"m-{case}", parameters={"mlflow_live_only": True}).as_numpy("OUTPUT0")[0, 0] == X[0, 0]


@pytest.mark.parametrize("case", ENDS)
def test_that_replica_serves_the_release_that_stays(restarted, case):
    assert factor_of(restarted.client(), f"m-{case}") == ENDS[case]


@pytest.mark.parametrize("case", ENDS)
@pytest.mark.parametrize("role", ["live", "candidate"])
def test_no_side_stays_loaded_there(restarted, case, role):
    """The index would not show one whose folder has gone."""
    assert not plain_client(restarted, "http").client.is_model_ready(f".mlflow-triton.m-{case}.{role}")


def test_that_replica_is_ready(restarted):
    assert restarted.ready()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with two_replicas(tmp_path_factory.mktemp("pair")) as both:
        yield both


def test_an_update_is_undone_if_a_replica_is_down_when_its_config_is_stored(pair, name, tmp_path):
    """That replica may be starting from either config."""
    old, new = (scaler(tmp_path, "onnx", factor)[0] for factor in (1, 2))
    pair.client.create_deployment(name, old)
    error = error_of(pair, "update_deployment", name, new, steps=["write NAME/config.pbtxt"], then=pair.first.stop)
    pair.first.start()
    assert isinstance(error, Unavailable)
    assert factor_of(pair.second.client(), name) == 1


def test_a_failed_update_is_undone_on_a_replica_that_loaded_its_files_by_restarting(pair, name, tmp_path):
    pair.client.create_deployment(name, quick(tmp_path, 1))
    flag = tmp_path / "spoilt"
    flag.touch()

    def restart():
        flag.unlink()
        pair.second.restart()

    new = quick(tmp_path, 2, spoilt_by=flag)
    assert isinstance(error_of(pair, "update_deployment", name, new, steps=["load NAME"], then=restart), LoadFailed)
    assert factor_of(pair.second.client(), name) == 1


def test_a_rollout_does_not_start_if_a_restarted_replica_cannot_load_a_side(pair, name, tmp_path):
    pair.client.create_deployment(name, quick(tmp_path, 1), config=staged("100"))
    flag = tmp_path / "spoilt"

    def restart():
        pair.first.restart()
        flag.touch()

    new = quick(tmp_path, 2, spoilt_by=flag)
    error = error_of(pair, "update_deployment", name, new, steps=CASES["candidate"][1], then=restart)
    assert isinstance(error, LoadFailed)
    assert pair.client.rollout_status(name)["state"] == "none"
