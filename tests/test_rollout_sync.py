"""Moving an alias is all that it takes, and the registry learns the verdict."""

import json
from types import SimpleNamespace

import mlflow
import PIL.Image
import pytest
from support.forks import cli
from support.models import factor_of, register
from support.rollouts import factors, failing, quick, staged
from support.servers import eventually, free_port
from support.stores import unused_name

from mlflow_triton import sync

pytestmark = [pytest.mark.slow, pytest.mark.starts_early]


@pytest.fixture(scope="module")
def team(client, registry, tmp_path_factory):
    """Version 1 is live, 2 fails on every request, and 3 is good. Its tests follow one another."""
    folder, name = tmp_path_factory.mktemp("team"), unused_name()
    for factor, before in ((1, ""), (2, failing()), (3, "")):
        register(quick(folder, factor, before), name)
    file = folder / "sync.yaml"

    def write(min_requests=10):
        config = f"{{rollout: [shadow, 50], min_requests: {min_requests}, max_slowdown: 1000000}}"
        file.write_text(f"deployments:\n  {name}:\n    model: models:/{name}@champion\n    config: {config}\n")

    def once(version=None):
        """One pass, as a new process would make it."""
        if version:
            registry.set_registered_model_alias(name, "champion", str(version))
        return sync.run_once(file, settings=client.settings)[0]

    def until_it_ends():
        return eventually(lambda: factors(client, name, 30) and (result := once()).action != "rollout" and result)

    def tag(version):
        (value,) = registry.get_model_version(name, str(version)).tags.values()
        return value

    write()
    assert once(1).action == "create"
    return SimpleNamespace(name=name, write=write, once=once, until_it_ends=until_it_ends, tag=tag)


def test_moving_the_alias_starts_a_rollout(team):
    result = team.once(2)
    assert str(result) == f"{team.name}: rolling out models:/{team.name}/2, at the shadow stage"
    assert not result.in_step


def test_a_bad_version_is_aborted_and_tagged(client, team):
    assert "no such customer" in team.until_it_ends().error
    assert factor_of(client, team.name) == 1
    assert "its rollout was aborted at the shadow stage. The candidate failed on" in team.tag(2)
    assert team.tag(1).startswith("live as")


def test_it_is_not_tried_again(client, team):
    candidate = client.rollout_status(team.name)["candidate"]
    assert team.once().action == "abort"
    assert client.rollout_status(team.name)["candidate"] == candidate


def test_it_is_tried_again_once_the_alias_has_been_elsewhere(team):
    assert team.once(1).in_step
    assert team.once(2).action == "rollout"


def test_moving_the_alias_back_ends_the_rollout(client, team):
    assert team.once(1).in_step
    assert client.rollout_status(team.name)["state"] == "aborted"


def test_a_version_that_was_aborted_by_hand_is_tried_again_once_the_file_changes(client, team):
    team.once(3)
    client.rollback_deployment(team.name)
    assert team.once().action == "abort"
    team.write(min_requests=11)
    assert team.once().action == "rollout"


def test_a_good_version_is_promoted_and_tagged(client, team):
    assert team.until_it_ends().changed
    assert factor_of(client, team.name) == 3
    assert team.once().action == "none"
    assert team.tag(3).startswith("live as")
    assert "promoted by its rollout: It has passed every stage." in team.tag(3)


@pytest.mark.core
def test_the_run_has_the_verdict_the_figures_of_each_stage_and_a_chart(client, registry, name, tmp_path):
    for factor in (1, 2):
        client.deploy(quick(tmp_path, factor), name, config=staged("shadow,100"))
    eventually(lambda: factors(client, name, 10) and client.advance_rollout(name)["stage"] == 100)
    factors(client, name, 3)
    run = registry.get_run(client.promote_deployment(name)["run_id"])
    assert run.data.tags["verdict"] == "promoted"
    assert run.data.params["stages"] == "shadow,100"
    shadow, canary = registry.get_metric_history(run.info.run_id, "requests")
    assert shadow.value >= 10
    assert canary.value == 3
    folder = tmp_path / "run"
    mlflow.artifacts.download_artifacts(run_id=run.info.run_id, dst_path=str(folder))
    assert json.loads((folder / "rollout.json").read_text())["by_stage"][0]["disagreement"] == 1
    assert PIL.Image.open(folder / "differences.png").width > 500


def test_a_verdict_that_the_registry_has_missed_is_reported_by_the_next_command(triton, client, name, tmp_path):
    for factor in (1, 2):
        client.deploy(quick(tmp_path, factor), name, config=staged("shadow"))
    down = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    done = cli("mlflow-triton", "rollout", "abort", name, env={**triton.env, **down})
    assert "could not write all of the rollout's report" in done.stderr
    assert client.rollout_status(name)["run_id"] is None
    assert client.advance_rollout(name)["run_id"]


def test_an_artifact_store_that_refuses_costs_only_a_warning(triton, client, registry, name, tmp_path, s3_endpoint):
    for factor in (1, 2):
        client.deploy(quick(tmp_path, factor), name, config=staged("shadow"))
    registry.create_experiment(name, "s3://no-such-bucket/runs")
    variables = {**triton.env, "MLFLOW_TRITON_EXPERIMENT": name, "MLFLOW_S3_ENDPOINT_URL": s3_endpoint}
    assert "could not write all" in cli("mlflow-triton", "rollback", name, env=variables).stderr
    assert registry.get_run(client.rollout_status(name)["run_id"]).data.tags["verdict"] == "aborted"
