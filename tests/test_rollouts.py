"""A rollout from its start to its end, on a disk and on S3."""

import json
from types import SimpleNamespace

import pytest
from support.forks import cli
from support.models import factor_of, scaler
from support.rollouts import (
    factors,
    failing,
    figures_at,
    leftovers,
    loaded_models,
    quick,
    run_to_its_end,
    staged,
    waiting_for,
)
from support.stores import Disk, disk_only, traffic, unused_name

from mlflow_triton.errors import InvalidState, LoadFailed

pytestmark = pytest.mark.starts_early
slow = pytest.mark.slow


def started(site, folder, stages, before="", **options):
    """The name of a deployment that is rolling out from the factor 1 to the factor 2."""
    name = unused_name()
    site.client().create_deployment(name, quick(folder, 1))
    site.client().update_deployment(name, quick(folder, 2, before), config=staged(stages, **options))
    return name


@pytest.fixture(scope="module")
def good(site, tmp_path_factory):
    """What was seen at each step of one good rollout of an ONNX model, which had callers all along."""
    folder, client, name = tmp_path_factory.mktemp("good"), site.client(), unused_name()
    seen = SimpleNamespace(name=name, by_stage={})
    seen.created = client.create_deployment(name, scaler(folder, "onnx", 1)[0], config={"instances": 1})
    seen.before = client.rollout_status(name)
    with traffic(site.client(), name):
        seen.updated = client.update_deployment(name, scaler(folder, "onnx", 2)[0], config=staged("shadow,50"))
        seen.listed = [each["name"] for each in client.list_deployments() if name in each["name"]]
        seen.deployment = client.get_deployment(name)
        seen.record = json.loads(client.target().repository.read(name, "mlflow-meta.json"))
        status = client.rollout_status(name)
        while status["state"] == "running":
            seen.by_stage.setdefault(status["stage"], set()).update(factors(client, name, 40))
            status = client.advance_rollout(name)
    seen.end = status
    return seen


def test_a_deployment_starts_with_no_rollout(good):
    assert good.before["state"] == "none"
    assert good.before["live"] == good.created["release"]


def test_the_update_returns_at_the_first_stage_with_the_old_release_live(good):
    assert good.updated["release"] == good.created["release"]
    assert not good.updated["changed"]
    assert good.updated["rollout"]["stage"] == "shadow"


def test_callers_get_only_the_live_answer_in_the_shadow_and_both_in_the_canary(good):
    assert good.by_stage == {"shadow": {1}, 50: {1, 2}}


def test_during_a_rollout_the_deployment_is_listed_once_and_ready(good):
    assert good.listed == [good.name]
    assert good.deployment["state"] == "READY"
    assert good.deployment["reason"] == ""
    assert good.deployment["rollout"] == good.updated["rollout"]


@disk_only  # on S3 it is in format 3 throughout
def test_the_record_is_in_format_2_only_during_the_rollout(good, site):
    assert good.record["format_version"] == 2
    assert site.client().get_deployment(good.name)["format_version"] == 1


def test_a_candidate_within_its_gates_is_promoted(good, site):
    assert good.end["state"] == "promoted"
    assert good.end["live"] == good.updated["rollout"]["candidate"]
    assert factor_of(site.client(), good.name) == 2


def test_nothing_of_the_rollout_is_left_after_a_promotion(good, site):
    assert site.client().describe(good.name).config["backend"] == "onnxruntime"
    assert loaded_models(site, good.name) == [good.name]
    assert leftovers(site.store.traces(good.name)) == []


def test_the_promoted_release_is_intact(good, site):
    assert "rollout" not in site.client().update_deployment(good.name)


def test_advancing_after_the_end_changes_nothing(good, site):
    assert site.client().advance_rollout(good.name) == good.end


def test_promoting_needs_a_running_rollout(good, site):
    with pytest.raises(InvalidState, match="no running rollout to promote. The last one was promoted"):
        site.client().promote_deployment(good.name)


def test_a_rollback_after_a_promotion_takes_all_requests_at_once(good, site):
    site.client().rollback_deployment(good.name)
    assert set(factors(site.client(), good.name, 10)) == {1}


@pytest.fixture(scope="module")
def bad(site, tmp_path_factory):
    folder, client, name = tmp_path_factory.mktemp("bad"), site.client(), unused_name()
    client.create_deployment(name, quick(folder, 1, version=3))
    before = site.store.snapshot(name)
    with traffic(site.client(), name) as answers:
        client.update_deployment(name, quick(folder, 2, failing()), config=staged("50", min_requests=10_000))
        end = run_to_its_end(client, name)
    return SimpleNamespace(name=name, before=before, answers=answers, end=end)


def test_a_candidate_that_clearly_fails_is_aborted_early(bad):
    assert bad.end["state"] == "aborted"
    assert bad.end["figures"]["requests"] < 10_000
    assert "max_error_rate=0.01. The last error: no such customer." in bad.end["reason"]


def test_the_live_release_answers_what_the_canary_fails_on(bad):
    assert bad.answers == {1}


def test_an_abort_leaves_all_files_but_the_record_as_they_were(bad, site):
    after = site.store.snapshot(bad.name)
    assert {path for path in {*after, *bad.before} if after.get(path) != bad.before.get(path)} == {
        f"{bad.name}/mlflow-meta.json"
    }
    assert loaded_models(site, bad.name) == [bad.name]
    assert site.ready()


def test_the_history_has_the_abort(bad, site):
    (entry,) = site.client().deployment_history(bad.name)
    assert entry["failed_attempts"][0]["action"] == "rollout"
    assert entry["failed_attempts"][0]["error"].startswith("Aborted at the 50% stage. The candidate failed on")


@slow
def test_a_candidate_that_does_not_load_leaves_no_trace(site, tmp_path):
    client, name = site.client(), unused_name()
    client.create_deployment(name, quick(tmp_path, 1))
    before = site.store.snapshot(name)
    with traffic(site.client(), name) as answers, pytest.raises(LoadFailed, match="the candidate release of"):
        client.update_deployment(name, scaler(tmp_path, "onnx", None)[0], config=staged("shadow"))
    assert answers == {1}
    assert site.store.snapshot(name) == before
    assert site.ready()
    assert client.rollout_status(name)["state"] == "none"


@slow
def test_a_rollback_aborts_the_rollout_and_does_no_more(triton, tmp_path):
    client, name = triton.client(), unused_name()
    client.create_deployment(name, quick(tmp_path, 5))
    live = client.update_deployment(name, quick(tmp_path, 1))["release"]
    client.update_deployment(name, quick(tmp_path, 2), config=staged("100"))
    assert client.rollback_deployment(name)["release"] == live
    assert client.rollout_status(name)["state"] == "aborted"
    assert set(factors(client, name, 10)) == {1}


@slow
def test_another_model_replaces_the_candidate_and_keeps_its_stages(triton, tmp_path):
    name = started(triton, tmp_path, "100")
    with traffic(triton.client(), name):
        result = triton.client().update_deployment(name, quick(tmp_path, 3))
    assert result["rollout"]["stage"] == 100
    assert set(factors(triton.client(), name, 10)) == {3}
    assert "has replaced it" in triton.client().deployment_history(name)[0]["failed_attempts"][0]["error"]


@slow
def test_new_gates_apply_to_the_evidence_so_far(triton, tmp_path):
    client, name = triton.client(), started(triton, tmp_path, "shadow,10", min_requests=1000)
    factors(client, name, 10)
    figures_at(client, name, 10)
    assert client.advance_rollout(name)["reason"] == "The candidate has seen 10 of 1,000 requests."
    with pytest.raises(InvalidState, match="Promote or abort it"):
        client.update_deployment(name, config={"rollout": ""})
    client.update_deployment(name, config={"min_requests": 10})
    assert client.advance_rollout(name)["stage"] == 10


@slow
def test_a_delete_removes_the_rollout_too_even_if_its_candidate_hangs(site, tmp_path):
    name = started(site, tmp_path, "100", waiting_for(tmp_path / "gate"))
    try:
        assert factor_of(site.client(), name) == 1
        site.client().delete_deployment(name)
    finally:
        (tmp_path / "gate").touch()
    assert site.store.traces(name) == {}
    assert loaded_models(site, name) == []
    assert site.ready()


@slow
def test_a_candidate_that_does_not_load_a_second_time_is_aborted(triton, tmp_path):
    client, name = triton.client(), unused_name()
    client.create_deployment(name, quick(tmp_path, 1, version=2))
    client.update_deployment(name, quick(tmp_path, 2, spoilt_by=tmp_path / "spent"), config=staged("shadow"))
    (tmp_path / "spent").touch()
    with traffic(triton.client(), name) as answers:
        end = run_to_its_end(client, name)
    assert end["state"] == "aborted"
    assert "did not load again" in end["reason"]
    assert answers == {1}
    assert triton.ready()


@slow
def test_the_live_release_answers_even_if_it_does_not_load_again_after_an_abort(triton, tmp_path):
    client, name = triton.client(), unused_name()
    client.create_deployment(name, quick(tmp_path, 1, spoilt_by=tmp_path / "spent"))
    client.update_deployment(name, quick(tmp_path, 2), config=staged("100"))
    (tmp_path / "spent").touch()
    client.rollback_deployment(name)
    assert set(factors(client, name, 10)) == {1}
    client.update_deployment(name, quick(tmp_path, 3))
    assert factor_of(client, name) == 3
    assert leftovers(Disk(triton.repository).traces(name)) == []


@slow
def test_the_commands_show_and_end_a_rollout(triton, tmp_path):
    name = started(triton, tmp_path, "shadow,10", max_disagreement=0.5)
    factors(triton.client(), name, 2)
    figures_at(triton.client(), name, 2)
    shown = cli("mlflow-triton", "rollout", "status", name, env=triton.env).stdout
    assert f"{name}: running   [shadow] > 10%" in shown
    assert "2 of 2 (100%)" in shown
    assert "at the shadow stage" in cli("mlflow-triton", "status", name, env=triton.env).stdout
    waited = cli("mlflow-triton", "rollout", "watch", name, "--timeout", "0", "--json", env=triton.env, check=False)
    assert waited.returncode == 1
    assert json.loads(waited.stdout)["state"] == "running"
    assert f"{name}: aborted" in cli("mlflow-triton", "rollout", "abort", name, env=triton.env).stdout
    assert "no running rollout" in cli("mlflow-triton", "rollout", "promote", name, env=triton.env, check=False).stderr


@slow
def test_watch_drives_a_rollout_to_its_end(triton, tmp_path):
    name = started(triton, tmp_path, "shadow,50")
    with traffic(triton.client(), name):
        shown = cli("mlflow-triton", "rollout", "watch", name, "--interval", "0.2", env=triton.env).stdout
    assert f"{name}: running   shadow > [50%]" in shown
    assert f"{name}: promoted" in shown
