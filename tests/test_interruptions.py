"""A real process is killed after each step of a change in turn.

Each fixture makes the kills on a server of its own and notes what it then finds. The tests judge those notes.

S3 gets the two changes whose repair is its own: an update that overwrites files, which come back from an archive,
and a delete, which cannot rename the record. The repairs of the other changes are made of parts of these.
"""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.killing import run
from support.models import factor_of, scale_config, scale_graph, scaler
from support.servers import Triton
from support.stores import DISK_AND_S3, open_site

from mlflow_triton.errors import NotFound

pytestmark = [pytest.mark.extended, pytest.mark.starts_early, pytest.mark.timeout(1500)]

BEGIN = "write NAME/mlflow-pending.json"
LOAD = "load NAME"
SELECT = "write NAME/config.pbtxt"
COMMIT = "write NAME/mlflow-meta.json"
END = "remove NAME/mlflow-pending.json"
ONE_INSTANCE = {"instances": 1}  # Triton would start two processes for an ONNX model


@dataclasses.dataclass
class Kill:
    """The steps that a process took before it died, and what the commands after it found."""

    name: str
    steps: list
    status: dict | None = None
    files: dict | None = None
    factor: float | None = None
    server_ready: bool | None = None
    factor_on_fresh_server: float | None = None

    @property
    def committed(self):
        return COMMIT in self.steps


@pytest.fixture(scope="module", params=DISK_AND_S3)
def storage(request):
    return request.param


def in_parallel(function, items):
    """Most of the time of a load is a pause inside Triton."""
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(function, items))


def kill_once(site, step, verb, name, *arguments):
    result = run(site, verb, name, *arguments, kill_after=step)
    assert result.killed, result
    assert len(result.steps) == step
    return Kill(name, result.steps)


def kill_at_each_step(site, verb, *arguments, prepare=lambda name: None):
    """A whole run counts the steps. Then each kill gets a name of its own."""
    prepare("whole")
    whole = run(site, verb, "whole", *arguments, kill_after=math.inf)
    assert whole.error is None, whole

    def kill(step):
        name = f"killed-{step:02}"
        prepare(name)
        return kill_once(site, step, verb, name, *arguments)

    return in_parallel(kill, range(1, len(whole.steps) + 1))


def factor_or_none(client, name):
    try:
        return factor_of(client, name)
    except NotFound:
        return None


def look(site, kill):
    """Asking for its status repairs a deployment."""
    client = site.client()
    try:
        kill.status = client.get_deployment(kill.name)
    except NotFound:
        kill.status = None
    kill.factor = factor_or_none(client, kill.name)


def look_after_repair(site, kills):
    in_parallel(lambda kill: look(site, kill), kills)
    for kill in kills:
        kill.files = site.store.traces(kill.name)  # it walks the whole repository, so no repair may be running
        kill.server_ready = site.ready()


def look_after_restart(site, kills):
    site.restart()
    client = site.client()
    for kill in kills:
        kill.factor_on_fresh_server = factor_or_none(client, kill.name)


def assert_killed_after(kills, landmarks, at_least):
    last_steps = {kill.steps[-1] for kill in kills}
    assert last_steps >= set(landmarks)
    assert len(last_steps) >= at_least


# Updates


@pytest.fixture(
    scope="module",
    params=[("onnx", "disk"), ("bundle", "disk"), pytest.param(("bundle", "s3"), marks=pytest.mark.xdist_group("s3"))],
    ids="-".join,
)
def killed_updates(request, tmp_path_factory):
    """From the factor 1 to the factor 2."""
    kind, storage = request.param
    old, _ = scaler(tmp_path_factory.mktemp("old"), kind, 1, version=2)
    new, _ = scaler(tmp_path_factory.mktemp("new"), kind, 2, version=1)
    with open_site(request, storage) as site:
        client = site.client()
        create = functools.partial(client.create_deployment, model_uri=old, config=ONE_INSTANCE)
        kills = kill_at_each_step(site, "update_deployment", new, prepare=create)
        if kind == "onnx":  # with a generated config, a fresh server starts even before any repair
            with Triton(site.repository) as fresh:
                for kill in kills:
                    kill.factor_on_fresh_server = factor_of(fresh.client(), kill.name)
        look_after_repair(site, kills)
        if kind == "bundle":
            look_after_restart(site, kills)
    return Updates(kind, old, new, kills)


@dataclasses.dataclass
class Updates:
    kind: str
    old: str
    new: str
    kills: list


def test_an_update_is_killed_after_each_step(killed_updates):
    assert_killed_after(killed_updates.kills, [BEGIN, LOAD, COMMIT, END], at_least=7)


def test_a_killed_update_takes_effect_only_if_its_record_was_written(killed_updates):
    for kill in killed_updates.kills:
        assert kill.factor == (2 if kill.committed else 1), kill


def test_the_status_after_a_killed_update_names_the_model_that_answers(killed_updates):
    for kill in killed_updates.kills:
        assert kill.status["mlflow_model_uri"] == (killed_updates.new if kill.committed else killed_updates.old), kill


def test_a_killed_update_leaves_the_deployment_and_the_server_ready(killed_updates):
    for kill in killed_updates.kills:
        assert kill.status["state"] == "READY", kill
        assert kill.status["reason"] == "", kill
        assert kill.server_ready, kill


def test_the_repair_of_an_update_removes_its_journal(killed_updates):
    for kill in killed_updates.kills:
        assert f"{kill.name}/mlflow-pending.json" not in kill.files, kill


def test_the_files_of_a_killed_update_stay_only_if_its_record_was_written(killed_updates):
    for kill in killed_updates.kills:
        assert any("r2-" in path for path in kill.files) == kill.committed, kill


def test_a_fresh_server_serves_a_whole_release_after_a_killed_update(killed_updates):
    deciding_step = SELECT if killed_updates.kind == "onnx" else COMMIT  # the ONNX models had no repair yet
    for kill in killed_updates.kills:
        assert kill.factor_on_fresh_server == (2 if deciding_step in kill.steps else 1), kill


# Creates and deletes


@pytest.fixture(scope="module")
def killed_creates(request, tmp_path_factory):
    model, _ = scaler(tmp_path_factory.mktemp("model"), "bundle", 3)
    with open_site(request, "disk") as site:
        kills = kill_at_each_step(site, "create_deployment", model)
        look_after_repair(site, kills)
        look_after_restart(site, kills)
    return kills


def test_a_create_is_killed_after_each_step(killed_creates):
    assert_killed_after(killed_creates, [BEGIN, LOAD, SELECT, COMMIT, END], at_least=7)


def test_a_killed_create_takes_effect_only_if_its_record_was_written(killed_creates):
    for kill in killed_creates:
        assert (kill.status is not None) == kill.committed, kill
        assert kill.factor == (3 if kill.committed else None), kill


def test_a_create_that_is_undone_leaves_no_file(killed_creates):
    for kill in killed_creates:
        assert bool(kill.files) == kill.committed, kill


def test_the_server_is_ready_after_a_killed_create(killed_creates):
    assert all(kill.server_ready for kill in killed_creates)


def test_a_restart_changes_nothing_after_a_killed_create(killed_creates):
    for kill in killed_creates:
        assert kill.factor_on_fresh_server == kill.factor, kill


@pytest.fixture(scope="module")
def killed_deletes(request, storage, tmp_path_factory):
    """Each was then run again. `status` is the row that the list had for it before that."""
    model, _ = scaler(tmp_path_factory.mktemp("model"), "bundle", 3)
    with open_site(request, storage) as site:
        client = site.client()
        kills = kill_at_each_step(site, "delete_deployment", prepare=lambda name: client.create_deployment(name, model))
        listed = {row["name"]: row for row in client.list_deployments()}
        for kill in kills:
            kill.status = listed.get(kill.name)
            kill.factor = factor_or_none(client, kill.name)
            client.delete_deployment(kill.name)
            kill.files = site.store.traces(kill.name)
            kill.server_ready = site.ready()
        look_after_restart(site, kills)
    return kills


def test_a_delete_is_killed_after_each_step(killed_deletes):
    assert_killed_after(killed_deletes, [BEGIN, "unload NAME", END], at_least=6)


def test_a_killed_delete_takes_effect_once_the_record_is_gone(killed_deletes, storage):
    # On a disk, the record is renamed to the journal.
    record_gone = BEGIN if storage == "disk" else "remove NAME/mlflow-meta.json"
    for kill in killed_deletes:
        assert (kill.status is None) == (record_gone in kill.steps), kill
        assert kill.factor == (None if record_gone in kill.steps else 3), kill


def test_a_killed_delete_that_is_run_again_leaves_no_file(killed_deletes):
    for kill in killed_deletes:
        assert kill.files == {}, kill


def test_the_server_is_ready_after_a_killed_delete(killed_deletes):
    assert all(kill.server_ready for kill in killed_deletes)


def test_a_restart_brings_nothing_back_after_a_killed_delete(killed_deletes):
    for kill in killed_deletes:
        assert kill.factor_on_fresh_server is None, kill


# A create with overwrite=true


@pytest.fixture(scope="module")
def killed_takeovers(request, tmp_path_factory):
    """Over a model with the factor 7. Each was run again if it had not finished, and then rolled back."""
    model, _ = scaler(tmp_path_factory.mktemp("model"), "configured", 2)
    found = {"config.pbtxt": scale_config(), "1/model.onnx": scale_graph(7).SerializeToString()}
    with open_site(request, "disk") as site:
        client = site.client()

        def place(name):
            site.store.write({f"{name}/{path}": content for path, content in found.items()})

        def finish_and_roll_back(kill):
            kill.status = client.get_deployment(kill.name)
            if not took_over(kill):
                client.create_deployment(kill.name, model, config={"overwrite": True})
            client.rollback_deployment(kill.name)
            kill.factor = factor_of(client, kill.name)

        kills = kill_at_each_step(site, "create_deployment", model, None, {"overwrite": True}, prepare=place)
        in_parallel(finish_and_roll_back, kills)
    return kills


def took_over(kill):
    """The first record is that of the model that was found."""
    return kill.steps.count(COMMIT) == 2


def test_a_takeover_is_killed_after_each_step(killed_takeovers):
    assert_killed_after(killed_takeovers, [BEGIN, LOAD, COMMIT, END], at_least=7)


def test_a_killed_takeover_takes_effect_only_if_its_record_was_written(killed_takeovers):
    for kill in killed_takeovers:
        assert kill.status["release"].startswith("r1-" if took_over(kill) else "r0-found"), kill


def test_a_killed_takeover_keeps_the_model_that_was_there(killed_takeovers):
    for kill in killed_takeovers:
        assert kill.factor == 7, kill


# Pyfunc models


def kill_until_committed(site, verb, *arguments):
    """All on the name "worker", since each worker takes seconds to load."""
    kills = []
    while not kills or not kills[-1].committed:
        kill = kill_once(site, len(kills) + 1, verb, "worker", *arguments)
        look_after_repair(site, [kill])
        kills.append(kill)
    return kills


@pytest.fixture(scope="module")
def pyfunc_kills(request, tmp_path_factory):
    """The kills of a create with the factor 1, and then those of an update to the factor 2."""
    old, config = scaler(tmp_path_factory.mktemp("old"), "pyfunc", 1)
    new, _ = scaler(tmp_path_factory.mktemp("new"), "pyfunc", 2)
    with open_site(request, "disk") as site:
        creates = kill_until_committed(site, "create_deployment", old, None, config)
        updates = kill_until_committed(site, "update_deployment", new)
        look_after_restart(site, updates[-1:])
    return {"create": creates, "update": updates}


@pytest.mark.parametrize("verb", ["create", "update"])
def test_a_pyfunc_change_is_killed_after_each_step_up_to_its_record(pyfunc_kills, verb):
    assert_killed_after(pyfunc_kills[verb], [BEGIN, LOAD, SELECT, COMMIT], at_least=6)


@pytest.mark.parametrize("verb", ["create", "update"])
def test_the_server_is_ready_after_a_killed_pyfunc_change(pyfunc_kills, verb):
    assert all(kill.server_ready for kill in pyfunc_kills[verb])


def test_a_pyfunc_create_that_is_undone_leaves_no_file(pyfunc_kills):
    for kill in pyfunc_kills["create"][:-1]:
        assert kill.files == {}, kill


def test_a_killed_pyfunc_create_takes_effect_only_if_its_record_was_written(pyfunc_kills):
    for kill in pyfunc_kills["create"]:
        assert kill.factor == (1 if kill.committed else None), kill


def test_a_pyfunc_update_that_is_undone_changes_no_file(pyfunc_kills):
    before = pyfunc_kills["create"][-1].files
    for kill in pyfunc_kills["update"][:-1]:
        assert kill.files == before, kill


def test_a_killed_pyfunc_update_takes_effect_only_if_its_record_was_written(pyfunc_kills):
    for kill in pyfunc_kills["update"]:
        assert kill.factor == (2 if kill.committed else 1), kill


def test_a_killed_pyfunc_update_leaves_the_deployment_ready(pyfunc_kills):
    for kill in pyfunc_kills["update"]:
        assert kill.status["state"] == "READY", kill
        assert kill.status["reason"] == "", kill


def test_a_pyfunc_update_that_was_killed_after_its_record_survives_a_restart(pyfunc_kills):
    assert pyfunc_kills["update"][-1].factor_on_fresh_server == 2
