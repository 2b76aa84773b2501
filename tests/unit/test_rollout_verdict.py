"""The stages that users write, and the verdict on a stage's evidence."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_triton import options
from mlflow_triton.errors import InvalidInput
from mlflow_triton.record import Tally
from mlflow_triton.rollouts.evidence import Evidence
from mlflow_triton.rollouts.verdict import judge
from mlflow_triton.runtime import latencies, routing
from mlflow_triton.sync import file as sync_file


@pytest.mark.parametrize(
    "text",
    ["shadow,10,50", " Shadow, 10%, 50% ", "shadow 10 50", "shadow;010;50,", "[shadow, 10, 50]", ["shadow", 10, 50]],
)
def test_stages_as_people_type_them(text):
    assert options.parse({"rollout": text}).stages == ["shadow", 10, 50]


@given(st.booleans(), st.sets(st.integers(1, 100), min_size=1))
def test_stages_survive_the_record(has_shadow, shares):
    stages = ["shadow"] * has_shadow + sorted(shares)
    assert options.parse(None, options.parse({"rollout": stages}).stored()).stages == stages


@pytest.mark.parametrize("text", ["10,shadow", "shadow,shadow", "0", "101", "0.1", "-5", "canary", True])
def test_what_is_no_stage_is_refused(text):
    with pytest.raises(InvalidInput, match="whole percentages from 1 to 100"):
        options.parse({"rollout": text})


@pytest.mark.parametrize("text", ["50,10", "10,10"])
def test_shares_must_rise(text):
    with pytest.raises(InvalidInput, match="larger than the one before"):
        options.parse({"rollout": text})


@pytest.mark.parametrize("value", ["[shadow, 10]", "shadow,10", "\n        - shadow\n        - 10%"])
def test_stages_in_a_sync_file(tmp_path, value):
    (tmp_path / "file").write_text(f"deployments:\n  m:\n    model: models:/m/1\n    config:\n      rollout: {value}\n")
    assert sync_file.read(tmp_path / "file").deployments["m"].options.stages == ["shadow", 10]


def test_a_model_cannot_loosen_its_own_gates():
    with pytest.raises(InvalidInput, match="max_error_rate"):
        options.over_model_defaults(options.Options(), {"triton_options": {"max_error_rate": 1}})


def test_an_id_that_reaches_the_candidate_does_so_at_each_later_stage():
    ids = [str(number).encode() for number in range(10_000)]
    few, many = ({each for each in ids if routing.goes_to_candidate(plan(stage), each)} for stage in (10, 50))
    assert few < many
    assert len(few) == pytest.approx(1000, rel=0.1)
    assert len(many) == pytest.approx(5000, rel=0.05)


def plan(stage):
    return {"stage": stage, "candidate": "r2-0000000b"}


def tally(live_ms=(), candidate_ms=(), **counts):
    live, candidate = (
        collections.Counter(latencies.step_of(each / 1e3) for each in times) for times in (live_ms, candidate_ms)
    )
    return Tally(counts={"requests": len(candidate_ms), **counts}, live_steps=live, candidate_steps=candidate)


def outcome(*tallies, **gates):
    return judge(Evidence(tallies), options.Options(**gates)).outcome.value


@pytest.mark.parametrize(
    ("requests", "errors", "expected"),
    [
        (0, 0, "wait"),
        (199, 0, "wait"),
        (200, 2, "pass"),
        (200, 3, "fail"),
        (2, 2, "wait"),
        (3, 3, "fail"),
        (100, 3, "wait"),
        (100, 10, "fail"),
    ],
)
def test_the_error_gate(requests, errors, expected):
    assert outcome(tally(requests=requests, errors=errors)) == expected


def test_with_no_errors_allowed_the_first_one_aborts():
    assert outcome(tally(requests=50, errors=1), max_error_rate=0) == "fail"


def test_requests_that_both_refuse_neither_fail_nor_pass_a_stage():
    assert outcome(tally(refused_by_both=1000)) == "wait"


def test_the_replicas_are_summed():
    assert outcome(tally(requests=100, errors=2), tally(requests=100)) == "pass"


@pytest.mark.parametrize(
    ("candidate_ms", "expected"),
    [
        ([19] * 200, "pass"),
        ([22] * 200, "fail"),
        ([500] * 10, "fail"),
        ([500] * 3, "wait"),
        ([10] * 195 + [5000] * 5, "pass"),
        ([10] * 180 + [500] * 20, "fail"),
        ([10] * 180 + [25] * 20, "wait"),
        ([10] * 900 + [25] * 100, "fail"),
    ],
)
def test_the_time_gate(candidate_ms, expected):
    assert outcome(tally([10] * 200, candidate_ms)) == expected


def test_a_fraction_of_a_millisecond_is_not_held_against_a_candidate():
    assert outcome(tally([0.3] * 200, [1.1] * 200)) == "pass"


def test_one_slow_first_call_does_not_abort_a_short_stage():
    assert outcome(tally([1] * 10, [900] + [1] * 9), min_requests=10) == "wait"


@pytest.mark.parametrize(
    ("compared", "differing", "limit", "expected"),
    [
        (200, 2000, None, "pass"),
        (200, 200, 0.1, "pass"),
        (200, 201, 0.1, "fail"),
        (1, 10, 0.1, "wait"),
        (10, 100, 0.1, "fail"),
    ],
)
def test_the_disagreement_gate_at_ten_rows_a_request(compared, differing, limit, expected):
    seen = tally(requests=compared, compared=compared, rows_compared=10 * compared, rows_differing=differing)
    assert outcome(seen, max_disagreement=limit) == expected


def test_that_gate_does_not_pass_without_comparisons():
    assert outcome(tally(requests=200), max_disagreement=0.1) == "wait"


def test_a_candidate_that_mends_a_failing_release_needs_none():
    assert outcome(tally(requests=200, failed_on_live_alone=200), max_disagreement=0.1) == "pass"


def test_a_candidate_as_good_as_its_gate_allows_is_seldom_aborted_early():
    """It is judged after each request."""
    errors = np.random.default_rng(0).binomial(1, 0.01, (100, 199)).cumsum(axis=1)
    looks = [zip(np.flatnonzero(np.diff(run, prepend=0)) + 1, range(1, 200)) for run in errors]
    assert sum(any(outcome(tally(requests=n, errors=k)) == "fail" for n, k in run) for run in looks) <= 1
