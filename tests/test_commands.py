"""deploy, delete, history and rollback on the command line, and how errors look there."""

import json
import os
import signal
import subprocess

import pytest
from support.forks import cli, spawn
from support.models import factor_of, gated, register, save_bundle, scale_config, scaler
from support.servers import BIN, eventually, free_port
from support.stores import Disk, unused_name

from mlflow_triton import embedded

NO_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "AWS_MAX_ATTEMPTS": "1"}


@pytest.fixture(scope="module")
def run(triton):
    def run(*words, check=True, **variables):
        return cli("mlflow-triton", *words, env={**triton.env, **variables}, check=check)

    return run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scaler(tmp_path_factory.mktemp("model"), "onnx", 2)[0]


@pytest.fixture(scope="module")
def story(run, client, tmp_path_factory):
    """Ada creates version 1, Bob updates it to 2, Cy fails twice with 3, and Di rolls back to 1."""
    folder = tmp_path_factory.mktemp("story")
    name = unused_name()
    for factor in (1, 2, None):
        register(scaler(folder, "bundle", factor)[0], name)
    seen = {"name": name}
    seen["create"] = run("deploy", f"models:/{name}/1", MLFLOW_TRITON_USER="ada")
    seen["update"] = run("deploy", f"models:/{name}/2", "-C", "timeout=99", "--json", MLFLOW_TRITON_USER="bob")
    seen["failure"] = run("deploy", f"models:/{name}/3", check=False, MLFLOW_TRITON_USER="cy")
    seen["debug"] = run("deploy", f"models:/{name}/3", "--debug", check=False, MLFLOW_TRITON_USER="cy")
    seen["factor after the failure"] = factor_of(client, name)
    run("rollback", name, "--to", 1, MLFLOW_TRITON_USER="di")
    seen["history"] = run("history", name).stdout.splitlines()
    return seen


def test_deploy_creates_under_the_registered_name(story):
    assert story["create"].stdout.startswith(f"{story['name']} is at release r1-")


def test_deploy_updates_what_exists(story):
    result = json.loads(story["update"].stdout)
    assert result["release"].startswith("r2-")
    assert result["resolved_uri"] == f"models:/{story['name']}/2"


def test_the_json_of_deploy_has_the_curl_line(story):
    assert json.loads(story["update"].stdout)["curl"] == story["create"].stdout.splitlines()[-1]


def test_a_failed_deploy_leaves_the_old_release_serving(story):
    assert story["failure"].returncode == 1
    assert story["factor after the failure"] == 2


def test_a_failed_deploy_says_which_release_stays(story):
    assert f"'{story['name']}' is still at release r2-" in story["failure"].stderr


def test_a_failed_load_gives_the_models_exception_without_its_frames(story):
    assert "No module named 'nothing'" in story["failure"].stderr
    assert "model.py" not in story["failure"].stderr
    assert "--debug" in story["failure"].stderr


def test_debug_gives_our_frames_and_the_models(story):
    assert "Traceback (most recent call last)" in story["debug"].stderr
    assert "model.py" in story["debug"].stderr


def test_rollback_takes_a_registry_version(story, client):
    assert factor_of(client, story["name"]) == 1


def test_history_says_who_did_what_newest_first(story):
    rows = [line.split() for line in story["history"][1:] if not line.startswith(" ")]
    # After the release, which may be followed by "live", come the date and the time.
    events = [" ".join(row[4:] if "live" in row else row[3:]) for row in rows]
    uri = f"models:/{story['name']}"
    assert events == [f"rollback di {uri}/1", f"update failed cy {uri}/3", f"update bob {uri}/2", f"create ada {uri}/1"]


def test_history_says_why_and_how_often_an_attempt_failed(story):
    notes = " ".join(line.strip() for line in story["history"] if line.startswith(" "))
    assert notes.startswith("2 times: ")
    assert "No module named 'nothing'" in notes


def test_history_shows_a_releases_options(story):
    assert "    timeout=99.0" in story["history"]


def test_a_dry_deploy_prints_its_plan_and_writes_nothing(run, triton, model, name):
    assert run("deploy", model, "--name", name, "--dry-run").stdout.startswith(f"Would create {name!r}")
    assert Disk(triton.repository).snapshot(name) == {}


def test_a_dry_deploy_prints_only_json_if_asked(run, model, name):
    assert json.loads(run("deploy", model, "--name", name, "--dry-run", "--json").stdout)["plan"]["action"] == "create"


def test_a_dry_delete_leaves_the_deployment(run, story, client):
    assert run("delete", story["name"], "--dry-run").stdout.startswith(f"Would unload {story['name']!r}")
    assert factor_of(client, story["name"]) == 1


def test_a_dry_delete_prints_only_json_if_asked(run, story):
    assert json.loads(run("delete", story["name"], "--dry-run", "--json").stdout)["plan"]["action"] == "delete"


def test_delete_deletes(run, triton, client, model, name):
    client.deploy(model, name)
    assert run("delete", name).stdout == f"Deleted {name!r}.\n"
    assert Disk(triton.repository).snapshot(name) == {}


def test_deleting_nothing_is_no_error(run, name):
    assert json.loads(run("delete", name, "--json").stdout) == {"name": name, "changed": False}


def assert_short_error(done, remedy):
    assert done.returncode == 1
    error = done.stderr[done.stderr.index("Error: ") :]
    assert remedy in error
    assert len(error.splitlines()) <= 6, error
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "variables", "remedy"),
    [
        pytest.param(["deploy", "models:/absent/1"], {}, "Check the URI", id="no model"),
        pytest.param(["deploy", "models:/iris"], {}, "models:/NAME@ALIAS", id="no version"),
        pytest.param(["deploy", "models:/iris", "--name", "x"], {}, "models:/NAME@ALIAS", id="no version, but a name"),
        pytest.param(["deploy", "models://iris/1"], {}, "models:/NAME@ALIAS", id="two slashes"),
        pytest.param(["deploy", "iris@champion"], {}, "models:/NAME@ALIAS", id="no scheme"),
        pytest.param(["deploy", "runs:/abc/model"], {}, "--name", id="no name"),
        pytest.param(["deploy", "m", "-C", "instance=2"], {}, "The nearest is 'instances'", id="misspelt option"),
        pytest.param(["history", "absent"], {}, "Create it first", id="no deployment"),
        pytest.param(["status"], {"TRITON_TIMEOUT": "soon"}, "TRITON_TIMEOUT is not valid", id="bad variable"),
        pytest.param(["status"], {"TRITON_MODEL_REPO": ""}, "Set TRITON_MODEL_REPO", id="no repository"),
        pytest.param(["server", "run", "--repository", "/dev/null/r"], {}, "Check the path", id="no folder"),
    ],
)
def test_a_mistake_is_a_few_lines_with_its_remedy(run, words, variables, remedy):
    assert_short_error(run(*words, check=False, **variables), remedy)


def test_an_error_of_mlflow_is_a_few_lines_with_its_remedy(run, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/model.py").touch()
    (tmp_path / "config.pbtxt").write_text(scale_config(backend="python"))
    registry = f"http://127.0.0.1:{free_port()}"
    done = run("publish", tmp_path, check=False, MLFLOW_TRACKING_URI=registry, **NO_RETRIES)
    assert_short_error(done, "Check MLFLOW_TRACKING_URI")


def test_a_registry_that_is_down_is_named_while_it_is_awaited(run):
    registry = f"http://127.0.0.1:{free_port()}"
    done = run("deploy", "models:/m@a", check=False, MLFLOW_TRACKING_URI=registry, MLFLOW_HTTP_REQUEST_MAX_RETRIES="2")
    assert "mlflow-triton: Looking up models:/m@a." in done.stderr
    assert_short_error(
        done, f"Connection refused. Check the URI, and that MLFLOW_TRACKING_URI is right: it is {registry}"
    )


@pytest.mark.slow
def status_with_closed(streams, triton, *words):
    reader, writer = os.pipe()
    os.close(reader)
    variables = {**os.environ, **triton.env, "PYTHONUNBUFFERED": ""}  # Python's last flush needs a buffer to fail
    done = subprocess.run([BIN / "mlflow-triton", *words], env=variables, **dict.fromkeys(streams, writer))
    os.close(writer)
    return done.returncode


@pytest.mark.slow
@pytest.mark.parametrize(("streams", "status"), [(["stdout", "stderr"], 141), (["stderr"], 0)])
def test_a_closed_pipe_does_not_stop_a_deploy(triton, client, model, name, streams, status):
    assert status_with_closed(streams, triton, "deploy", model, "--name", name) == status
    assert factor_of(client, name) == 2


@pytest.mark.slow
def test_a_closed_pipe_does_not_hide_a_failed_deploy(triton, tmp_path):
    assert status_with_closed(["stdout", "stderr"], triton, "deploy", tmp_path / "missing") == 1


@pytest.mark.slow
def test_a_closed_pipe_does_not_hide_a_failed_sync(triton, name, tmp_path):
    file = tmp_path / "sync.yaml"
    file.write_text(json.dumps({"deployments": {name: str(tmp_path / "missing")}}))
    assert status_with_closed(["stdout"], triton, "sync", file, "--once") == 1


def test_an_error_of_boto_is_a_few_lines(run):
    bucket = f"s3://http://127.0.0.1:{free_port()}/bucket"
    done = run("status", check=False, TRITON_MODEL_REPO=bucket, AWS_PROFILE="absent", **NO_RETRIES)
    assert_short_error(done, "profile (absent) could not be found")


@pytest.mark.slow
def test_a_long_error_is_cut_in_the_middle(run, name, tmp_path):
    code = "raise ValueError('\\n'.join(f'line {number}' for number in range(100)))"
    broken = save_bundle(tmp_path, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})
    said = run("deploy", broken, "--name", name, check=False).stderr
    assert "line 50" not in said
    assert "line 99" in said
    assert "--debug" in said


@pytest.mark.parametrize("flags", [[], ["--debug"]], ids=["short", "debug"])
def test_an_error_has_no_password(run, name, flags):
    uri = f"http://me:hunter2@127.0.0.1:{free_port()}/model"
    done = run(*flags, "deploy", uri, "--name", name, check=False, **NO_RETRIES)
    assert done.returncode == 1
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize("flags", [["-C", "instances"], ["-C", "threads=1", "-C", "threads=2"]], ids=" ".join)
def test_a_bad_pair_is_a_usage_error(run, model, flags):
    assert run("deploy", model, *flags, check=False).returncode == 2


@pytest.mark.extended
def test_ctrl_c_ends_a_deploy_without_a_traceback(triton, name, tmp_path):
    gate = tmp_path / "gate"
    log = tmp_path / "log"
    log.touch()
    process = spawn(["mlflow-triton", "deploy", gated(tmp_path, gate, 2), "--name", name], triton.env, log, log)
    try:
        eventually(gate.with_suffix(".reached").exists)
        os.kill(process.pid, signal.SIGINT)
        eventually(lambda: "Triton cannot cancel a load" in log.read_text())
    finally:
        gate.touch()
    process.join()
    assert process.exitcode == 130, log.read_text()
    assert "Traceback" not in log.read_text()


@pytest.mark.extended
def test_ctrl_c_during_an_undo_keeps_the_reason_for_it(triton, client, name, tmp_path):
    gate = tmp_path / "gate"
    log = tmp_path / "log"
    log.touch()
    gate.touch()
    client.deploy(gated(tmp_path, gate, 2), name)
    gate.unlink()
    gate.with_suffix(".reached").unlink()
    process = spawn(
        ["mlflow-triton", "deploy", scaler(tmp_path, "bundle", None)[0], "--name", name], triton.env, log, log
    )
    try:
        eventually(gate.with_suffix(".reached").exists)  # the old release is loading again
        os.kill(process.pid, signal.SIGINT)
        process.join(60)
    finally:
        gate.touch()
    eventually(triton.ready)  # other tests share the server
    assert process.exitcode == 130
    assert "No module named 'nothing'" in log.read_text()
    assert "No module named 'nothing'" in client.deployment_history(name)[0]["failed_attempts"][0]["error"]


def test_a_delete_in_the_wrong_repository_says_that_the_model_still_serves(story, run, tmp_path):
    said = run("delete", story["name"], TRITON_MODEL_REPO=str(tmp_path)).stderr
    assert f"serves {story['name']!r}, but not from {tmp_path}. Check TRITON_MODEL_REPO" in said


def test_an_empty_status_names_the_repository(run, tmp_path):
    assert f"There are no deployments in {tmp_path}." in run("status", TRITON_MODEL_REPO=str(tmp_path)).stderr


def test_a_uri_in_place_of_a_name(run):
    assert_short_error(run("delete", "models:/m/1", check=False), "Give the deployment's name")


def test_a_models_file_in_place_of_its_folder(run, model):
    assert_short_error(run("deploy", f"{model}/MLmodel", check=False), "Give the folder that holds it")


def test_a_gpu_that_the_server_lacks(run, model, name):
    done = run("deploy", model, "--name", name, "-C", "gpus=999", check=False)
    assert_short_error(done, "Set device=cpu, or give gpus that the server has")


def test_a_missing_model_starts_no_embedded_server(run, tmp_path):
    done = run("deploy", tmp_path / "absent", "-t", "triton:/local", check=False, MLFLOW_TRITON_HOME=str(tmp_path))
    was_running = embedded.stop(tmp_path)
    assert done.returncode == 1
    assert not was_running
