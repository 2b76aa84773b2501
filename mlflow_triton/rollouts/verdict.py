"""Whether a stage has passed, has failed, or needs more requests. docs/rollouts.md gives the rules."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from ..options import Options
from ..runtime.redaction import without_middle
from .evidence import Evidence

CHANCE = 1e-4
"""A failure is clear if a candidate that is just within its gate would do as badly at most this often."""
LEAST_FAILURES = 3
LEAST_SLOW_ANSWERS = 10
SLOW_SHARE = 0.25
"""A 95th percentile allows 5% of slow answers. But they come in bursts, so it takes more to make a clear failure."""
JITTER_S = 0.001
"""A difference in time that is never held against a candidate."""
NARROW_S = 0.02
"""A busy machine can add this much to a 95th percentile. Such a miss is given more requests before it counts."""
PATIENCE_IN_MIN_REQUESTS = 5
MAX_ERROR_CHARS = 300


class Outcome(enum.Enum):
    WAIT = "wait"
    PASS = "pass"
    FAIL = "fail"


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str


def judge(evidence: Evidence, gates: Options) -> Verdict:
    objections = [each for gate in (_errors, _disagreement, _slowdown) if (each := gate(evidence, gates))]
    failures = [each.reason for each in objections if each.outcome is Outcome.FAIL]
    if failures:
        return Verdict(Outcome.FAIL, " ".join(failures))
    requests = evidence.counts["requests"]
    if requests < gates.min_requests:
        return Verdict(Outcome.WAIT, f"The candidate has seen {requests:,} of {gates.min_requests:,} requests.")
    if objections:
        return objections[0]
    reason = f"The candidate is within its gates on {requests:,} requests."
    if differing := evidence.counts["rows_differing"]:
        reason += f" Its answers differ in {differing:,} of {evidence.counts['rows_compared']:,} rows."
    return Verdict(Outcome.PASS, reason)


def _is_clear(bad: float, total: int, allowed_share: float, least: int = LEAST_FAILURES) -> bool:
    from scipy.special import bdtrc  # it is slow to import

    if not allowed_share:  # no further request could make up for it
        return bad > 0
    return bad >= least and bdtrc(math.floor(bad) - 1, total, allowed_share) < CHANCE


def _errors(evidence: Evidence, gates: Options) -> Verdict | None:
    errors, requests = evidence.counts["errors"], evidence.counts["requests"]
    if not requests or errors / requests <= gates.max_error_rate:
        return None
    if requests < gates.min_requests and not _is_clear(errors, requests, gates.max_error_rate):
        return None
    return Verdict(
        Outcome.FAIL,
        f"The candidate failed on {errors:,} of {requests:,} requests that the live release answered, which is above "
        f"max_error_rate={gates.max_error_rate:g}. "
        f"The last error: {without_middle(evidence.last_error, MAX_ERROR_CHARS).rstrip('.')}.",
    )


def _disagreement(evidence: Evidence, gates: Options) -> Verdict | None:
    """The rows of one request are alike, so it is the requests that count as evidence."""
    if gates.max_disagreement is None:
        return None
    counts = evidence.counts
    differing, rows, compared = counts["rows_differing"], counts["rows_compared"], counts["compared"]
    share = differing / max(rows, 1)
    needed = math.ceil(gates.min_requests / 2)  # a canary drops the copies for which the live release has no time
    is_enough = compared + counts["failed_on_live_alone"] + counts["errors"] >= needed
    if share <= gates.max_disagreement:
        return None if is_enough else Verdict(Outcome.WAIT, f"{compared:,} of {needed:,} answers have been compared.")
    reason = (
        f"The answers differ in {differing:,} of {rows:,} rows, which is above "
        f"max_disagreement={gates.max_disagreement:g} at tolerance={gates.tolerance:g}."
    )
    is_due = is_enough and counts["requests"] >= gates.min_requests
    has_failed = is_due or _is_clear(share * compared, compared, gates.max_disagreement)
    return Verdict(Outcome.FAIL if has_failed else Outcome.WAIT, reason)


def _slowdown(evidence: Evidence, gates: Options) -> Verdict | None:
    figures = evidence.figures()
    p95, live_p95 = figures["p95_seconds"], figures["live_p95_seconds"]
    if p95 is None or live_p95 is None:
        return None
    allowed_s = gates.max_slowdown * live_p95
    if gates.max_slowdown >= 1:  # a lower limit asks for a gain, which must be shown
        allowed_s = max(allowed_s, live_p95 + JITTER_S)
    if p95 <= allowed_s:
        return None
    reason = (
        f"The candidate's 95th percentile is {p95 * 1e3:,.1f} ms, which is {p95 / live_p95:,.1f} times the live "
        f"release's and above max_slowdown={gates.max_slowdown:g}."
    )
    slow, answers = evidence.answers_slower_than(allowed_s), sum(evidence.candidate_steps.values())
    needed = gates.min_requests * (PATIENCE_IN_MIN_REQUESTS if p95 - allowed_s < NARROW_S else 1)
    is_due = figures["requests"] >= needed and slow >= LEAST_FAILURES
    is_comparable = sum(evidence.live_steps.values()) >= LEAST_SLOW_ANSWERS
    if is_due or (is_comparable and _is_clear(slow, answers, SLOW_SHARE, LEAST_SLOW_ANSWERS)):
        return Verdict(Outcome.FAIL, reason)
    return Verdict(Outcome.WAIT, f"{reason} That may be chance, so it gets more requests.")
