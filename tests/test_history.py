"""`deploy`, the plan of a dry run, and what the history says of each change."""

import json

import pytest
from support.models import factor_of, register, save_bundle, scale_config, scale_graph, scaler
from support.servers import tree

from mlflow_triton import Settings, TritonPlugin
from mlflow_triton.errors import InvalidInput, LoadFailed, NotFound

pytestmark = pytest.mark.core


def client_of(triton, user):
    return TritonPlugin("triton", Settings(url=triton.address, model_repo=str(triton.repository), user=user))


def files_of(triton, name):
    return {path: digest for path, digest in tree(triton.repository).items() if name in path}


@pytest.fixture(scope="module")
def story(triton, tmp_path_factory):
    """Version 1 is created, 2 replaces it, the broken 3 fails twice, and 1 is brought back."""
    folder = tmp_path_factory.mktemp("story")
    name = f"story{folder.name[-1]}"
    for factor in (1, 2, None):
        register(scaler(folder, "bundle", factor)[0], name)
    created = client_of(triton, "creator").deploy(f"models:/{name}/1")
    updated = client_of(triton, "updater").deploy(f"models:/{name}/2")
    for _ in range(2):
        with pytest.raises(LoadFailed):
            client_of(triton, "breaker").deploy(f"models:/{name}/3")
    client_of(triton, "rescuer").rollback_deployment(name, to=1)
    first, second = client_of(triton, "reader").deployment_history(name)
    return {"name": name, "created": created, "updated": updated, "first": first, "second": second}


def test_deploy_creates_under_the_registered_models_name(story):
    assert story["created"]["name"] == story["name"]


def test_deploy_updates_what_exists(story):
    assert story["second"]["action"] == "update"


def test_a_rollback_to_a_registry_version_serves_that_version(story, client):
    assert factor_of(client, story["name"]) == 1


def test_a_rollback_to_the_live_version_changes_nothing(story, client):
    assert client.rollback_deployment(story["name"], to="1")["changed"] is False


def test_a_rollback_takes_the_start_of_an_id(story, client):
    assert client.rollback_deployment(story["name"], to="r1")["release"] == story["created"]["release"]


def test_a_rollback_to_the_live_version_names_an_earlier_release_of_it(client, name, tmp_path, caplog):
    register(scaler(tmp_path, "onnx", 2)[0], name)
    first = client.deploy(f"models:/{name}/1")["release"]
    client.update_deployment(name, config={"threads": 1})
    client.rollback_deployment(name, to=1)
    assert f"Release {first} has the same model" in caplog.text


@pytest.mark.parametrize("tensors", ["", 'input {name: "INPUT0"} output {name: "OUTPUT0"}'], ids=["none", "names"])
def test_a_dry_run_says_when_it_cannot_compare_the_interface(story, client, tmp_path, caplog, tensors):
    graph = scale_graph(2, width=5).SerializeToString()
    bundle = save_bundle(tmp_path, {"config.pbtxt": f'backend: "onnxruntime" {tensors}', "1/model.onnx": graph})
    assert client.deploy(bundle, story["name"], config={"dry_run": True})["interface_changes"] == []
    assert "its interface could not be compared" in caplog.text


def test_each_release_names_who_made_it_live(story):
    assert [story[each]["deployed_by"] for each in ("first", "second")] == ["rescuer", "updater"]


def test_a_rollback_keeps_who_made_the_release_before(story):
    (earlier,) = story["first"]["earlier_changes"]
    assert earlier == {"action": "create", "deployed_at": earlier["deployed_at"], "deployed_by": "creator"}


def test_a_failed_attempt_is_listed_once_under_the_release_that_stayed(story):
    (attempt,) = story["second"]["failed_attempts"]
    expected = {"action": "update", "model_uri": f"models:/{story['name']}/3", "attempted_by": "breaker", "times": 2}
    assert {key: attempt[key] for key in expected} == expected
    assert story["first"]["failed_attempts"] == []


def test_a_failed_attempt_gives_the_models_exception_without_its_frames(story):
    assert story["second"]["failed_attempts"][0]["error"].endswith("ModuleNotFoundError: No module named 'nothing'")


def test_the_list_of_failed_attempts_has_a_format_version(story, triton):
    stored = json.loads((triton.repository / f".mlflow-triton.{story['name']}.failures.json").read_text())
    assert stored["format_version"] == 1


def test_a_dry_run_returns_its_plan_and_changes_nothing(story, triton, client, capsys):
    name = story["name"]
    before = files_of(triton, name)
    plan = client.deploy(f"models:/{name}/2", config={"dry_run": True})["plan"]
    assert plan["action"] == "update"
    assert plan["model_uri"] == f"models:/{name}/2"
    assert plan["files"]["config.pbtxt"] == len(plan["config"])
    assert plan["config"] in capsys.readouterr().out
    assert files_of(triton, name) == before


def test_a_dry_run_of_the_live_model_plans_nothing(story, client):
    assert client.deploy(f"models:/{story['name']}/1", config={"dry_run": True})["plan"]["action"] == "none"


def test_a_dry_run_that_fails_is_no_attempt(story, client):
    with pytest.raises(NotFound):
        client.deploy(f"models:/{story['name']}/9", config={"dry_run": True})
    assert client.deployment_history(story["name"])[0]["failed_attempts"] == []


def test_a_dry_delete_returns_its_plan(story, client):
    assert client.delete_deployment(story["name"], {"dry_run": True})["action"] == "delete"
    assert factor_of(client, story["name"]) == 1


def test_a_dry_delete_of_nothing_plans_nothing(client, name):
    assert client.delete_deployment(name, {"dry_run": True})["action"] == "none"


def test_a_real_run_has_no_plan(story):
    assert "plan" not in story["updated"]


@pytest.fixture
def failed_once(client, name, tmp_path):
    """A deployment whose update has failed on a URI with a password. Returns the list of failed attempts."""
    client.deploy(scaler(tmp_path, "bundle", 1)[0], name)
    with pytest.raises(InvalidInput, match="unknown://"):
        client.deploy("://".join(["unknown", "me:hunter2@127.0.0.1/model"]), name)
    return client.target().repository.location(f".mlflow-triton.{name}.failures.json")


def test_a_failed_attempt_keeps_no_password(failed_once):
    with open(failed_once) as file:
        assert json.load(file)["attempts"][0]["model_uri"] == "unknown://***@127.0.0.1/model"
        file.seek(0)
        assert "hunter2" not in file.read()


def test_a_damaged_list_of_attempts_hides_no_release_and_goes_with_the_delete(failed_once, triton, client, name):
    with open(failed_once, "w") as file:
        file.write("{")
    assert len(client.deployment_history(name)) == 1
    client.delete_deployment(name)
    assert files_of(triton, name) == {}


def test_the_next_failure_replaces_a_damaged_list(failed_once, client, name, tmp_path):
    with open(failed_once, "w") as file:
        file.write("{")
    with pytest.raises(NotFound):
        client.deploy(str(tmp_path / "missing"), name)
    assert len(client.deployment_history(name)[0]["failed_attempts"]) == 1


def test_a_list_that_a_newer_version_wrote_is_left_as_it_is(failed_once, client, name, tmp_path, caplog):
    newer = {"format_version": 2, "attempts": "in another form"}
    with open(failed_once, "w") as file:
        json.dump(newer, file)
    with pytest.raises(NotFound):
        client.deploy(str(tmp_path / "missing"), name)
    with open(failed_once) as file:
        assert json.load(file) == newer
    assert client.deployment_history(name)[0]["failed_attempts"] == []
    assert "written by a newer mlflow-triton" in caplog.text


def test_a_long_error_keeps_its_end(failed_once, client, name, tmp_path):
    code = "raise ValueError('detail ' * 500 + 'the cause')"
    with pytest.raises(LoadFailed):
        client.deploy(save_bundle(tmp_path, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code}), name)
    assert "the cause" in client.deployment_history(name)[0]["failed_attempts"][0]["error"]
