"""What callers get during a rollout, and what is counted of it."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.models import X, factor_of, python_backend, save_bundle, scale_config, write_files
from support.monitoring import kill, stubs
from support.rollouts import factors, failing, figures_at, plain_client, quick, run_to_its_end, staged, waiting_for
from support.servers import eventually
from support.stores import unused_name

from mlflow_triton import transform
from mlflow_triton.errors import InvalidInput, ModelFailed, Unavailable

pytestmark = pytest.mark.starts_early
slow = pytest.mark.slow
IDS = [f"customer-{number}" for number in range(200)]
REFUSED, FAILS_ON_LIVE, FAILS_ON_CANDIDATE = (X * 0 + value for value in (-1, -2, -3))


@pytest.fixture(scope="module")
def canary(client, tmp_path_factory):
    """Half of the requests go to the factor 2. Returns the name, and the metadata from before the rollout."""
    folder, name = tmp_path_factory.mktemp("canary"), unused_name()
    refusing = failing("x == -1", "INVALID_ARG")
    client.create_deployment(name, quick(folder, 1, f"{refusing}\n{failing('x == -2')}"))
    metadata = client.server().replicas[0].metadata(name)
    client.update_deployment(name, quick(folder, 2, f"{refusing}\n{failing('x == -3')}"), config=staged("50"))
    return name, metadata


@pytest.fixture(scope="module")
def chosen(client, canary):
    """The ids that go to the candidate."""
    return [each for each in IDS if factor_of(client, canary[0], request_id=each) == 2]


def added(client, name, send):
    """How the counts change by what `send` does."""
    before = client.rollout_status(name)["figures"]
    send()
    after = client.rollout_status(name)["figures"]
    return {
        key: after[key] - before[key] for key in ("requests", "errors", "refused_by_both") if after[key] != before[key]
    }


def test_clients_see_the_same_metadata(client, canary):
    name, before = canary
    assert client.server().replicas[0].metadata(name) == before


def test_the_candidate_gets_its_share_of_the_ids(chosen):
    assert 70 <= len(chosen) <= 130


def test_requests_without_an_id_are_split_too(triton, canary):
    infer = plain_client(triton, "http")
    assert 70 <= sum(infer(canary[0]).as_numpy("OUTPUT0")[0, 0] == 2 for _ in IDS) <= 130


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_id_goes_the_same_way_from_any_client(triton, canary, chosen, protocol):
    infer = plain_client(triton, protocol)
    assert [each for each in IDS if infer(canary[0], request_id=each).as_numpy("OUTPUT0")[0, 0] == 2] == chosen


def test_a_result_names_the_release_that_answered(client, canary):
    status = client.rollout_status(canary[0])
    results = [client.predict(canary[0], {"INPUT0": X}) for _ in range(40)]
    assert {(each.release, each["outputs"]["OUTPUT0"][0, 0]) for each in results} == {
        (status["live"], 1),
        (status["candidate"], 2),
    }


def test_a_result_names_the_live_release_if_that_has_stepped_in(client, canary, chosen):
    result = client.predict(canary[0], {"INPUT0": FAILS_ON_CANDIDATE}, request_id=chosen[0])
    assert result["outputs"]["OUTPUT0"][0, 0] == -3
    assert result.release == client.rollout_status(canary[0])["live"]


def test_all_the_chunks_of_a_large_call_go_one_way(client, canary):
    rows = np.ones((100, 4), np.float32)
    for _ in range(5):
        assert len(np.unique(client.predict(canary[0], {"INPUT0": rows})["outputs"]["OUTPUT0"])) == 1


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_failure_of_the_candidate_alone_is_answered_and_counted(triton, client, canary, chosen, protocol):
    def send():
        reply = plain_client(triton, protocol)(canary[0], {"INPUT0": FAILS_ON_CANDIDATE}, request_id=chosen[0])
        assert reply.as_numpy("OUTPUT0")[0, 0] == -3

    assert added(client, canary[0], send) == {"requests": 1, "errors": 1}


def test_a_request_that_both_refuse_keeps_its_error_and_is_not_held_against_the_candidate(client, canary, chosen):
    def send():
        with pytest.raises(InvalidInput, match="^no such customer$"):
            client.predict(canary[0], {"INPUT0": REFUSED}, request_id=chosen[0])

    assert added(client, canary[0], send) == {"refused_by_both": 1}


def test_an_error_of_the_live_release_reaches_its_caller(client, canary, chosen):
    with pytest.raises(ModelFailed, match="^no such customer$"):
        client.predict(canary[0], {"INPUT0": FAILS_ON_LIVE}, request_id=min(set(IDS) - set(chosen)))


def test_the_top_classes_come_through_the_router(client, canary):
    assert client.predict(canary[0], {"INPUT0": X}, top_k=1)["outputs"]["OUTPUT0"]["index"].tolist() == [[3]]


def test_transform_scores_with_the_live_release_alone(triton, client, canary, tmp_path):
    (tmp_path / "rows.csv").write_text("1,1,1,1\n" * 300)

    def send():
        transform(canary[0], tmp_path / "rows.csv", tmp_path / "out", settings=client.settings, strategy="single")

    assert added(client, canary[0], send) == {}
    assert "2" not in (tmp_path / "out/rows.csv.out").read_text()


@slow
def test_a_transform_that_a_promotion_overtakes_scores_all_rows_with_the_new_release(client, name, tmp_path):
    gate, rows = tmp_path / "gate", write_files(tmp_path / "rows", {"a.csv": "1,1,1,1", "b.csv": "9,9,9,9"})
    client.create_deployment(name, quick(tmp_path, 1, f"if x == 9:\n    {waiting_for(gate)}"))
    candidate = client.update_deployment(name, quick(tmp_path, 2), config=staged("50"))["rollout"]["candidate"]
    with ThreadPoolExecutor(1) as pool:
        try:
            # One file at a time, or the second could hold the model before the first is scored.
            job = pool.submit(transform, name, rows, tmp_path / "out", concurrency=1, settings=client.settings)
            eventually((tmp_path / "out/a.csv.out").exists)
            client.promote_deployment(name)
        finally:
            gate.touch()
    assert [(file.releases, file.skipped) for file in job.result().files] == [([candidate], False)] * 2
    assert "1" not in (tmp_path / "out/a.csv.out").read_text()


@slow
def test_callers_do_not_wait_for_a_shadow_that_hangs_and_it_is_aborted(client, name, tmp_path):
    client.create_deployment(name, quick(tmp_path, 1))
    client.update_deployment(name, quick(tmp_path, 2, waiting_for(tmp_path / "gate")), config=staged("shadow"))
    try:
        assert set(factors(client, name, 1100)) == {1}
        end = run_to_its_end(client, name)
    finally:
        (tmp_path / "gate").touch()
    assert end["state"] == "aborted"
    assert end["figures"]["error_rate"] == 1


@slow
def test_copies_with_large_answers_are_dropped_when_the_shadow_cannot_keep_up(client, name, tmp_path):
    wide = scale_config(backend="python", dims="[-1]")
    for pause in (0, 0.5):
        code = python_backend(f"time.sleep({pause})\noutputs = {{'OUTPUT0': np.zeros((1, 2 << 20), 'f')}}")
        model = save_bundle(tmp_path, {"config.pbtxt": wide, "1/model.py": code})
        client.deploy(model, name, config=staged("shadow"))
    for _ in range(20):
        client.predict(name, {"INPUT0": X})
    figures = client.rollout_status(name)["figures"]
    assert figures["live_requests"] == 20
    assert figures["dropped"] > 0


@slow
def test_the_live_release_answers_for_a_canary_that_hangs(triton, client, name, tmp_path):
    client.create_deployment(name, quick(tmp_path, 1))
    client.update_deployment(name, quick(tmp_path, 2, waiting_for(tmp_path / "gate")), config=staged("100"))
    try:
        assert set(factors(client, name, 50)) == {1}  # more than the router has threads
        end = client.advance_rollout(name)
        assert triton.ready()
    finally:
        (tmp_path / "gate").touch()
    assert end["state"] == "aborted"
    assert end["figures"]["errors"] == 50


@slow
def test_a_canary_that_is_as_slow_as_the_live_release_does_not_count_as_hung(client, name, tmp_path):
    for factor in (1, 2):
        client.deploy(quick(tmp_path, factor, "time.sleep(2.5)"), name, config=staged("100"))
    assert factor_of(client, name) == 2
    assert client.rollout_status(name)["figures"]["errors"] == 0


@slow
def test_the_live_release_answers_for_a_canary_whose_process_dies(client, name, tmp_path):
    client.create_deployment(name, quick(tmp_path, 1))
    client.update_deployment(name, quick(tmp_path, 2, "os._exit(1)"), config=staged("100"))
    assert set(factors(client, name, 4)) == {1}
    assert client.advance_rollout(name)["state"] == "aborted"


@slow
def test_a_slow_candidate_is_aborted(client, name, tmp_path):
    client.create_deployment(name, quick(tmp_path, 1))
    client.update_deployment(name, quick(tmp_path, 2, "time.sleep(0.7)"), config=staged("shadow", max_slowdown=2))
    assert "above max_slowdown=2" in run_to_its_end(client, name)["reason"]


@slow
@pytest.mark.parametrize("stage", ["shadow", "50"])
def test_answers_that_differ_beyond_the_tolerance_are_counted_by_row(client, name, tmp_path, stage):
    client.create_deployment(name, quick(tmp_path, 1))
    options = staged(stage, max_disagreement=0.2, tolerance=0.01)
    client.update_deployment(name, quick(tmp_path, "np.array([[1], [1.005], [1.02], [1]], 'f')"), config=options)
    end = run_to_its_end(client, name, lambda: client.predict(name, {"INPUT0": X.repeat(4, axis=0)}))
    assert end["state"] == "aborted"
    assert end["figures"]["disagreement"] == 0.25


@slow
def test_requests_that_wait_in_the_router_are_answered_after_the_rollout_has_ended(client, name, tmp_path):
    client.create_deployment(name, quick(tmp_path, 1, f"if x == 0:\n    {waiting_for(tmp_path / 'gate')}"))
    client.update_deployment(name, quick(tmp_path, 2), config=staged("shadow"))
    with ThreadPoolExecutor(24) as pool:
        try:
            calls = [pool.submit(client.predict, name, {"INPUT0": X * 0}) for _ in range(24)]
            time.sleep(1)
            client.rollback_deployment(name)
        finally:
            (tmp_path / "gate").touch()
        assert [call.result()["outputs"]["OUTPUT0"].sum() for call in calls] == [0] * 24


@slow
def test_the_limit_of_the_queue_holds(client, name, tmp_path):
    client.create_deployment(name, quick(tmp_path, 1, waiting_for(tmp_path / "gate")), config={"max_queue_size": 20})
    client.update_deployment(name, quick(tmp_path, 2), config=staged("shadow"))
    with ThreadPoolExecutor(30) as pool:
        try:
            calls = [pool.submit(factor_of, client, name) for _ in range(30)]
            refused = eventually(lambda: [call for call in calls if call.done()])
        finally:
            (tmp_path / "gate").touch()
    assert isinstance(refused[0].exception(), Unavailable)


@slow
def test_a_live_release_that_dies_during_a_rollout_is_reported_and_loaded_again(triton, client, name, tmp_path):
    for factor in (1, 2):
        client.deploy(quick(tmp_path, factor), name, config=staged("shadow"))
    kill(stubs(triton, f".mlflow-triton.{name}.live")[0])
    assert client.get_deployment(name)["state"] == "UNAVAILABLE"
    assert client.advance_rollout(name)["state"] == "running"
    assert factor_of(client, name) == 1
    assert figures_at(client, name, 1)["errors"] == 0
