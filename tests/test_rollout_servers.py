"""Rollouts on replicas, through restarts, and on servers in other modes."""

import pytest
from support.killing import run
from support.models import THIS_PYTHON, factor_of, scaler
from support.rollouts import factors, figures_at, leftovers, loaded_models, quick, run_to_its_end, staged
from support.servers import Triton, environment, eventually
from support.stores import DISK_AND_S3, Disk, open_site, traffic

pytestmark = [pytest.mark.extended, pytest.mark.starts_early]


def ways(server):
    return [factor_of(server.client(), "churn", request_id=f"customer-{number}") for number in range(30)]


@pytest.fixture(scope="module", params=DISK_AND_S3)
def fleet(request, tmp_path_factory):
    """Two replicas in the middle of a canary. Its tests follow one another."""
    folder = tmp_path_factory.mktemp("fleet")
    with open_site(request, request.param) as first, Triton(first.repository) as second:
        client = first.client(f"{first.address},{second.address}")
        client.create_deployment("churn", quick(folder, 1))
        client.update_deployment("churn", quick(folder, 2), config=staged("50,90", min_requests=1000))
        yield client, first, second


def test_replicas_route_alike_and_their_evidence_is_summed(fleet):
    client, first, second = fleet
    answers = ways(first)
    assert ways(second) == answers
    assert client.advance_rollout("churn")["figures"]["requests"] == 2 * answers.count(2) > 0


def test_a_replica_that_restarts_is_at_the_same_stage_and_its_evidence_stays(fleet):
    client, first, second = fleet
    before = client.advance_rollout("churn")["figures"]
    second.restart()
    assert client.rollout_status("churn")["figures"] == before
    eventually(lambda: ways(second) == ways(first))


def test_an_abort_reaches_the_replicas_that_are_up_even_after_an_unfinished_step(fleet):
    client, first, second = fleet
    assert run(first, "update_deployment", "churn", kill_after=1).steps == ["write NAME/mlflow-pending.json"]
    second.stop()
    client.rollback_deployment("churn")
    assert set(ways(first)) == {1}
    second.start()
    assert set(ways(second)) == {1}
    assert client.rollout_status("churn")["state"] == "aborted"
    assert loaded_models(first, "churn") == loaded_models(second, "churn") == ["churn"]
    assert leftovers(first.store.traces("churn")) == []


def test_a_server_that_loads_only_the_deployments_name_finds_both_releases(tmp_path):
    with Triton(tmp_path / "repository") as server:
        for factor in (1, 2):
            server.client().deploy(quick(tmp_path, factor), "churn", config=staged("50"))
    with Triton(server.repository, "--model-control-mode=explicit", "--load-model=churn") as server:
        eventually(lambda: set(ways(server)) == {1, 2})
        assert server.client().rollout_status("churn")["figures"]["errors"] == 0


def test_a_server_that_polls(tmp_path):
    flags = ["--model-control-mode=poll", "--repository-poll-secs=1"]
    with Triton(tmp_path / "repository", *flags) as server, environment(TRITON_CONTROL_MODE="poll"):
        client = server.client()
        client.create_deployment("churn", quick(tmp_path, 1))
        with traffic(server.client(), "churn") as answers:
            client.update_deployment("churn", quick(tmp_path, 2), config=staged("shadow,50"))
            assert run_to_its_end(client, "churn")["state"] == "promoted"
        assert answers == {1, 2}
        assert leftovers(Disk(server.repository).traces("churn")) == []
        eventually(lambda: loaded_models(server, "churn") == ["churn"])


def test_a_router_with_several_instances_is_asked_for_each(tmp_path):
    with Triton(tmp_path / "repository") as server:
        client = server.client()
        for factor in (1, 2):
            options = staged("shadow", concurrency=40, **THIS_PYTHON)
            client.deploy(scaler(tmp_path, "pyfunc", factor)[0], "churn", config=options)
        assert client.describe("churn").config["instance_group"][0]["count"] == 3
        factors(client, "churn", 30)
        assert figures_at(client, "churn", 30)["requests"] == 30
