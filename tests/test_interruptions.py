"""A real process is killed after each step in turn, each time on a name of its own."""

import itertools

import pytest
from mlflow.exceptions import MlflowException
from support.killing import in_process
from support.models import factor_of, save_onnx, scale_config, scale_graph, scaler
from support.servers import Triton
from support.stores import Disk

from mlflow_triton.errors import NotFound

pytestmark = pytest.mark.timeout(1500)


def kill_at_each_step(site, name, prepare, verb, *arguments):
    names = []
    for step in itertools.count(1):
        names.append(f"{name}-{step:02}")
        prepare(names[-1])
        outcome = in_process(site, verb, names[-1], *arguments, kill_after=step)
        assert not isinstance(outcome, Exception), outcome
        if outcome is not None:
            break
    assert len(names) > 3
    return names


@pytest.mark.parametrize("kind", ["onnx", "bundle"])
def test_a_killed_update(new_site, name, tmp_path, kind):
    site = new_site
    client, (old, _), (new, _) = site.client(), scaler(tmp_path, kind, 1, 2), scaler(tmp_path, kind, 2, 1)
    names = kill_at_each_step(site, name, lambda each: client.create_deployment(each, old), "update_deployment", new)
    if kind == "onnx":  # with a generated config, a fresh server starts before any repair
        with Triton(site.repository) as fresh:
            assert {factor_of(fresh.client(), each) for each in names} == {1, 2}
    factors = []
    for each in names:
        row = client.get_deployment(each)
        factors.append(factor_of(client, each))
        assert (row["state"], row["reason"], row["mlflow_model_uri"]) == ("READY", "", old if factors[-1] == 1 else new)
        left = site.store.snapshot(each)
        assert not any("pending" in path or (factors[-1] == 1 and "r2-" in path) for path in left)
    assert (factors[0], factors[-1], factors) == (1, 2, sorted(factors))
    assert site.ready()
    if kind == "bundle":
        site.restart()
        assert [factor_of(client, each) for each in names] == factors


def test_a_killed_update_of_a_pyfunc_model(new_site, name, tmp_path):
    """All on one name, since each worker takes seconds to load."""
    client, (old, config), (new, _) = new_site.client(), scaler(tmp_path, "pyfunc", 1), scaler(tmp_path, "pyfunc", 2)
    client.create_deployment(name, old, config=config)
    before = new_site.store.snapshot(name)
    for step in itertools.count(1):
        assert in_process(new_site, "update_deployment", name, new, kill_after=step) is None
        row = client.get_deployment(name)
        assert (row["state"], row["reason"]) == ("READY", "")
        if row["mlflow_model_uri"] == new:
            break
        assert factor_of(client, name) == 1
        assert new_site.store.snapshot(name) == before
    assert step > 5
    assert factor_of(client, name) == 2
    new_site.restart()
    assert factor_of(client, name) == 2


def test_a_killed_create_of_a_pyfunc_model(site, name, tmp_path):
    client, (model, config) = site.client(), scaler(tmp_path, "pyfunc", 3)
    for step in itertools.count(1):
        assert in_process(site, "create_deployment", name, model, None, config, kill_after=step) is None
        if client.list_deployments():
            break
        assert site.store.snapshot(name) == {}
        assert site.ready()
    assert step > 5
    assert factor_of(client, name) == 3


def test_a_killed_takeover_keeps_the_model_that_was_there(new_site, name, tmp_path):
    client, (model, _) = new_site.client(), scaler(tmp_path, "configured", 2)
    left = {"config.pbtxt": scale_config(), "1/model.onnx": scale_graph(7).SerializeToString()}

    def place(each):
        new_site.store.write({f"{each}/{path}": content for path, content in left.items()})

    for each in kill_at_each_step(new_site, name, place, "create_deployment", model, None, {"overwrite": True}):
        if client.get_deployment(each)["release"] == "r0-found":
            client.create_deployment(each, model, config={"overwrite": True})
        client.rollback_deployment(each)
        assert factor_of(client, each) == 7


def test_a_killed_create_or_delete(new_site, name, tmp_path):
    site = new_site
    client, (model, _) = site.client(), scaler(tmp_path, "bundle", 3)
    created = kill_at_each_step(site, f"{name}c", lambda each: None, "create_deployment", model)
    deleted = kill_at_each_step(
        site, f"{name}d", lambda each: client.create_deployment(each, model), "delete_deployment"
    )
    listed = {row["name"] for row in client.list_deployments()}
    assert (created[0] in listed, created[-1] in listed, deleted[-1] in listed) == (False, True, False)
    for each in created + deleted:
        if each in listed:
            assert factor_of(client, each) == 3
        else:
            client.delete_deployment(each)
            assert site.store.snapshot(each) == {}
            with pytest.raises(NotFound):
                factor_of(client, each)
    assert site.ready()
    live = {row["name"]: factor_of(client, row["name"]) for row in client.list_deployments()}
    site.restart()
    assert {each: factor_of(client, each) for each in live} == live


@pytest.mark.parametrize("max_file_bytes", [1, 20_000])
def test_no_room_to_write(triton, client, name, tmp_path, max_file_bytes):
    client.create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    before, large = Disk(triton.repository).snapshot(name), save_onnx(tmp_path, scale_graph(2, width=10_000))
    for verb, each in (("update_deployment", name), ("create_deployment", f"{name}_new")):
        failure = in_process(triton, verb, each, large, max_file_bytes=max_file_bytes)
        assert isinstance(failure, MlflowException)
        assert "File too large" in failure.message
    assert (Disk(triton.repository).snapshot(name), factor_of(client, name)) == (before, 1)
