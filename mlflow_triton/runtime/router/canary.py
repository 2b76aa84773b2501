"""A canary stage: the candidate answers a share of the requests, and the live release whatever it fails or hangs on."""

from __future__ import annotations

import dataclasses
import threading
import time

from .. import routing
from . import calls
from .calls import Answer, Request
from .releases import IS_STUCK, Releases
from .translation import Untranslatable


@dataclasses.dataclass(eq=False)
class _Trial:
    request: Request
    error: str | None = None
    is_evidence: bool = True


class Canary:
    def __init__(self, releases: Releases) -> None:
        self._releases = releases
        self._tally = releases.tally
        self._lock = threading.Lock()
        self._unanswered: set[_Trial] = set()
        self._left_to_candidate: set[_Trial] = set()
        """Those of them for which the live release has not been asked."""

    def add(self, request: Request) -> None:
        trial = _Trial(request)
        with self._lock:
            self._unanswered.add(trial)
            self._left_to_candidate.add(trial)
        if self._releases.is_candidate_stuck:
            trial.error = IS_STUCK
            self._fall_back(trial)
        else:
            self._releases.candidate_lanes.submit(self._try, trial)

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    def check_hangs(self, now: float) -> None:
        """The candidate may be only slow. It goes on, and has failed if the live release still answers first."""
        with self._lock:
            trials = list(self._left_to_candidate)
        for trial in trials:
            request = trial.request
            if now - request.arrived > min(self._releases.patience_s, (request.expires - request.arrived) / 2):
                self._fall_back(trial)

    def _try(self, trial: _Trial) -> None:
        if trial not in self._unanswered:
            return
        try:
            answer = self._releases.ask_candidate(trial.request)
        except Untranslatable:
            trial.is_evidence = False
            self._fall_back(trial)
            return
        if answer.error is not None:
            trial.error = answer.error
            self._fall_back(trial)
        elif self._take(trial):
            self._tally.candidate_answered(answer.seconds)
            trial.request.reply(answer)
            self._have_compared(trial.request, answer)

    def _have_compared(self, request: Request, answer: Answer) -> None:
        if not self._releases.plan["compares_canary"]:
            return
        if self._releases.live_lanes.waiting:
            self._tally.count("dropped")
        else:
            self._releases.live_lanes.submit(self._compare, request, answer)

    def _compare(self, request: Request, candidate: Answer) -> None:
        live = self._releases.ask_live(request)
        self._tally.live_replied(live)
        self._releases.compare(live, candidate)

    def _fall_back(self, trial: _Trial) -> None:
        with self._lock:
            if trial not in self._left_to_candidate:
                return
            self._left_to_candidate.remove(trial)
        self._releases.live_lanes.submit(self._answer_by_live, trial)

    def _answer_by_live(self, trial: _Trial) -> None:
        request = trial.request
        answer = self._releases.ask_live(request)
        self._tally.live_replied(answer)
        if not self._take(trial):
            return
        if not trial.is_evidence:
            self._tally.count("untranslatable")
        elif trial.error is None:
            self._releases.count_hang(time.monotonic() - request.arrived, answer)
        else:
            self._releases.count_failure(request, trial.error, answer)
        if routing.CANDIDATE_ONLY in request.flags and answer.error is None:
            answer = calls.refusal(routing.NOT_BY_CANDIDATE, "INTERNAL")
        request.reply(answer)

    def _take(self, trial: _Trial) -> bool:
        """Whether it is ours to answer."""
        with self._lock:
            is_unanswered = trial in self._unanswered
            self._unanswered.discard(trial)
            self._left_to_candidate.discard(trial)
        return is_unanswered
