"""The two releases as a router calls them."""

from __future__ import annotations

import math
import threading
import time

import triton_python_backend_utils as pb_utils

from .. import routing
from ..log_lines import ReleaseLog
from . import calls, comparison
from .calls import Answer, Request
from .lanes import Lanes
from .signature import DOES_NOT_FIT, OutputSignature
from .tally import Tally
from .translation import Translator

LEAST_PATIENCE_S = 1.0
PATIENCE_IN_P95S = 5
STUCK_AFTER = 3
"""The calls that must hang in a row before the candidate is sent no more."""
IS_STUCK = "It has stopped answering."
_QUEUED_FOR_PATIENCES = 10


class Releases:
    def __init__(self, name: str, plan: routing.Plan, signature: OutputSignature, may_be_unloaded: bool) -> None:
        self.plan = plan
        self.tally = Tally(plan["tolerance"])
        self.log = ReleaseLog(name, "rollout")
        self.live_lanes = Lanes(routing.LIVE_LANES, self.log)
        self.candidate_lanes = Lanes(routing.CANDIDATE_LANES, self.log)
        self._name = name
        self._signature = signature
        self._live_fits = True
        """A signature can be wrong for both releases."""
        self._translator = Translator(plan["ports"], plan["candidate"]) if plan["ports"] else None
        self._unchecked = {plan["live_model"], plan["candidate_model"]} if may_be_unloaded else set()
        self._loading = {model: threading.Lock() for model in self._unchecked}
        self._live_p95: float | None = None
        self._hung_in_a_row = 0

    @property
    def patience_s(self) -> float:
        """How long the candidate may take before it is suspected of hanging."""
        return max(LEAST_PATIENCE_S, PATIENCE_IN_P95S * (self._live_p95 or 0))

    @property
    def is_candidate_stuck(self) -> bool:
        return self._hung_in_a_row >= STUCK_AFTER

    def is_candidate_loaded(self) -> bool:
        """If it may not be, a lane sees to that."""
        model = self.plan["candidate_model"]
        if model not in self._unchecked:
            return True
        if not self.candidate_lanes.busy:
            self.candidate_lanes.submit(self._load_if_missing, model)
        return False

    def update_patience(self) -> None:
        self._live_p95 = self.tally.live_p95()

    def ask_live(self, request: Request) -> Answer:
        model = self.plan["live_model"]
        try:
            if model in self._unchecked:
                self._load_if_missing(model)
            answer = calls.call(model, request, request.expires)
            if answer.was_run:
                return answer
            # When a rollout ends, this router can still hold requests after its releases have been unloaded.
            relayed = calls.relay(self._name, request)
            return relayed if relayed.error is None or relayed.code != "UNAVAILABLE" else answer
        except Exception as error:  # such as a full /dev/shm. The caller must get a reply
            return calls.refusal(f"The rollout's router has failed: {error}", "INTERNAL")

    def ask_candidate(self, request: Request) -> Answer:
        """Raises Untranslatable."""
        call = self._translator.call if self._translator else calls.call
        # What waits behind a hung call must leave the queue, or the candidate could not be unloaded for long.
        limit_s = math.inf if self._live_p95 is None else _QUEUED_FOR_PATIENCES * self.patience_s
        answer = call(self.plan["candidate_model"], request, time.monotonic() + limit_s)
        self._hung_in_a_row = 0
        if answer.error is None and self._live_fits and not self._signature.fits(request, answer):
            return calls.refusal(DOES_NOT_FIT, "INTERNAL")
        return answer

    def count_failure(self, request: Request, error: str, live: Answer) -> None:
        """Of the candidate, on a request to which the live release has given this answer."""
        if error == DOES_NOT_FIT and live.error is None and not self._signature.fits(request, live):
            self._live_fits = False
            self.tally.count("requests")
        else:
            self.tally.candidate_failed(error, live, is_hang=error == IS_STUCK)

    def count_hang(self, seconds: float, live: Answer) -> None:
        self._hung_in_a_row += 1
        self.tally.candidate_failed(f"It did not answer in {seconds:.1f} s.", live, is_hang=True)

    def compare(self, live: Answer, candidate: Answer) -> None:
        if live.error is not None:
            self.tally.count("failed_on_live_alone")
            return
        gaps = comparison.of_replies(
            calls.arrays_of(live.tensors), calls.arrays_of(candidate.tensors), self._signature.in_json
        )
        self.tally.compared(gaps)

    def _load_if_missing(self, model: str) -> None:
        """A server that starts with a list of names in --load-model loads the router alone."""
        with self._loading[model]:
            try:
                if model in self._unchecked and not pb_utils.is_model_ready(model):
                    pb_utils.load_model(model)
            except pb_utils.TritonModelException as error:
                self.log.error(f"{model} did not load: {error}")
            self._unchecked.discard(model)
