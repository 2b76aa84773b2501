"""The tallies of one stage, summed over the replicas."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ..record import Tally
from ..runtime import latencies
from .results import Figures


class Evidence:
    def __init__(self, tallies: Iterable[Tally]) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.live_steps: collections.Counter[int] = collections.Counter()
        self.candidate_steps: collections.Counter[int] = collections.Counter()
        self.gaps: collections.Counter[str] = collections.Counter()
        self.last_error = ""
        for tally in tallies:
            self.counts.update(tally.counts)
            self.live_steps.update(tally.live_steps)
            self.candidate_steps.update(tally.candidate_steps)
            self.gaps.update(tally.gaps)
            self.last_error = tally.last_error or self.last_error

    def answers_slower_than(self, seconds: float) -> int:
        """The candidate's."""
        return sum(count for step, count in self.candidate_steps.items() if latencies.seconds_of(step) > seconds)

    def figures(self) -> Figures:
        counts = self.counts
        p95 = latencies.percentile(self.candidate_steps, 0.95)
        live_p95 = latencies.percentile(self.live_steps, 0.95)
        return Figures(
            requests=counts["requests"],
            errors=counts["errors"],
            error_rate=_ratio(counts["errors"], counts["requests"]),
            last_error=self.last_error,
            median_seconds=latencies.percentile(self.candidate_steps, 0.5),
            p95_seconds=p95,
            live_requests=counts["live_requests"],
            live_errors=counts["live_errors"],
            live_median_seconds=latencies.percentile(self.live_steps, 0.5),
            live_p95_seconds=live_p95,
            slowdown=_ratio(p95, live_p95),
            rows_compared=counts["rows_compared"],
            rows_differing=counts["rows_differing"],
            disagreement=_ratio(counts["rows_differing"], counts["rows_compared"]),
            refused_by_both=counts["refused_by_both"],
            dropped=counts["dropped"],
            untranslatable=counts["untranslatable"],
        )


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
