"""A real process is killed during each step of a rollout, and a server is then started on what it has left."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.killing import run
from support.models import factor_of, scaler
from support.rollouts import factors, figures_at, leftovers, loaded_models, staged
from support.servers import Triton
from support.stores import DISK_AND_S3, open_site

pytestmark = [pytest.mark.extended, pytest.mark.starts_early, pytest.mark.timeout(1500)]

COMMIT = "write NAME/mlflow-meta.json"
# A kill takes about 20 s, so each comes after the first step that matches one of these.
LANDMARKS = {
    "disk": {
        "update_deployment": [r"write \S+candidate$", r"write \S+live/config", "load NAME", COMMIT],
        "advance_rollout": [COMMIT],
        "rollback_deployment": [COMMIT, "write NAME/config", r"unload \S+live"],
        "promote_deployment": ["load NAME", COMMIT],
    },
    "s3": {
        "update_deployment": [r"write \S+candidate/1/model.py", r"write \S+candidate/1/w-"],
        "rollback_deployment": [r"remove \S+candidate/config"],
    },
}
# The state and the stage before and after the commit.
OUTCOMES = {
    "update_deployment": (("none", None), ("running", "shadow")),
    "advance_rollout": (("running", "shadow"), ("running", 100)),
    "rollback_deployment": (("running", "shadow"), ("aborted", "shadow")),
    "promote_deployment": (("running", "shadow"), ("promoted", "shadow")),
}


@dataclasses.dataclass
class Kill:
    name: str
    verb: str
    steps: list
    factor_before_repair: float | None = None
    factor_on_fresh_server: float | None = None
    status: dict | None = None
    factor: float | None = None
    files: dict | None = None
    loaded: list | None = None


@pytest.fixture(scope="module", params=DISK_AND_S3)
def kills(request, tmp_path_factory):
    """From the factor 1 to the factor 2."""
    old, new = (scaler(tmp_path_factory.mktemp("models"), "onnx", factor)[0] for factor in (1, 2))
    plans = [
        (f"{verb}-{number}", verb, pattern)
        for verb, patterns in LANDMARKS[request.param].items()
        for number, pattern in enumerate(patterns)
    ]

    def killed(name, verb, pattern, *arguments):
        result = run(site, verb, name, *arguments, kill_after=pattern)
        assert result.killed, result
        return Kill(name, verb, result.steps)

    def attempt(name, verb, pattern):
        client.create_deployment(name, old, config=staged("shadow,100", instances=1))
        if verb == "update_deployment":
            return killed(name, verb, pattern, new)
        client.update_deployment(name, new)
        factors(client, name, 10)
        figures_at(client, name, 10)
        return killed(name, verb, pattern)

    def look(kill):
        kill.status = client.rollout_status(kill.name)  # this repairs it
        kill.factor = factor_of(site.client(), kill.name)

    with open_site(request, request.param) as site, ThreadPoolExecutor(4) as pool:
        client = site.client()
        kills = list(pool.map(lambda plan: attempt(*plan), plans))
        with Triton(site.repository) as fresh:
            for kill in kills:
                kill.factor_before_repair = factor_of(client, kill.name)
                kill.factor_on_fresh_server = factor_of(fresh.client(), kill.name)
        list(pool.map(look, kills))
        for kill in kills:
            kill.files = site.store.traces(kill.name)
            kill.loaded = loaded_models(site, kill.name)
        assert site.ready()
    return kills


def test_a_killed_step_takes_effect_only_if_its_record_was_written(kills):
    for kill in kills:
        assert (kill.status["state"], kill.status["stage"]) == OUTCOMES[kill.verb][COMMIT in kill.steps], kill


def test_after_the_repair_callers_get_what_the_record_says(kills):
    for kill in kills:
        is_new = kill.status["state"] == "promoted" or kill.status["stage"] == 100
        assert kill.factor == (2 if is_new else 1), kill


def test_before_the_repair_a_candidate_that_has_not_passed_reaches_no_caller(kills):
    for kill in kills:
        allowed = {1, 2} if kill.verb in ("advance_rollout", "promote_deployment") else {1}
        assert {kill.factor_before_repair, kill.factor_on_fresh_server} <= allowed, kill


def test_the_repair_leaves_sides_only_while_the_rollout_runs(kills):
    for kill in kills:
        is_running = kill.status["state"] == "running"
        assert len(kill.loaded) == (3 if is_running else 1), kill
        assert bool(leftovers(kill.files)) == is_running, kill
        assert f"{kill.name}/mlflow-pending.json" not in kill.files
