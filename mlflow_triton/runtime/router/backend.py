"""The model that Triton sees. It decides which release gets each request, and never waits for either."""

from __future__ import annotations

import json
import random
import sys
import threading
import time
from typing import Any

import triton_python_backend_utils as pb_utils

from .. import LOAD_MARK, routing
from ..constants import SIGNATURE
from ..host.jobs import EXPIRED, QUEUE_FULL
from ..host.tensors import one_string
from . import calls
from .calls import Request
from .canary import Canary
from .lanes import Lanes
from .releases import Releases
from .shadow import Shadow
from .signature import OutputSignature

TICK_S = 0.05
CATCH_UP_S = 0.3
"""How long a question for the tally waits for the calls that are in flight."""
WAITED_S = 0.05
"""After this long in our queue, asking Triton whether the caller has gone costs little in comparison."""
SWITCH_S = 0.001
"""A long comparison gives way to a caller's thread after this time. Python's own default is 5 ms."""


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        parameters = {key: each["string_value"] for key, each in config["parameters"].items()}
        self._plan: routing.Plan = json.loads(parameters[routing.PLAN])
        if self._plan["format"] > routing.FORMAT:
            raise pb_utils.TritonModelException("A newer mlflow-triton has planned this stage. Abort the rollout.")
        self._first_output = config["output"][0]["name"]
        signature = OutputSignature(json.loads(parameters.get(SIGNATURE, "{}")).get("outputs", []), config)
        self._releases = Releases(args["model_name"], self._plan, signature, LOAD_MARK not in parameters)
        self._shadow = Shadow(self._releases)
        self._canary = Canary(self._releases)
        self._questions = Lanes(1, self._releases.log)
        self._is_closed = threading.Event()
        sys.setswitchinterval(SWITCH_S)
        threading.Thread(target=self._watch, daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        now = time.monotonic()
        for request in requests:
            try:
                self._route(Request(request, now))
            except ValueError as error:  # raising would fail the whole batch
                refusal = calls.refusal(f"The request cannot be read: {error}", "INVALID_ARG")
                request.get_response_sender().send(refusal.response(), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def finalize(self) -> None:
        self._is_closed.set()

    def _route(self, request: Request) -> None:
        lanes = self._releases.live_lanes
        limit = self._plan["max_waiting"]
        if routing.ASKS_TALLY in request.flags:
            self._questions.submit(self._tell_tally, request)
        elif calls.IS_RELAYED in request.flags:  # by ourselves, so the live release is really missing
            request.reply(calls.refusal("The live release is not loaded.", "UNAVAILABLE"))
        elif self._is_for_candidate(request):
            self._canary.add(request)
        elif routing.CANDIDATE_ONLY in request.flags:
            request.reply(calls.refusal(routing.NOT_BY_CANDIDATE, "INTERNAL"))
        elif limit and lanes.waiting + lanes.busy > max(limit, routing.LIVE_LANES):
            request.reply(calls.refusal(QUEUE_FULL["error"], QUEUE_FULL["code"]))
        else:
            lanes.submit(self._answer_by_live, request)

    def _is_for_candidate(self, request: Request) -> bool:
        stage = self._plan["stage"]
        if not isinstance(stage, int) or not request.is_traffic:
            return False
        is_chosen = routing.goes_to_candidate(self._plan, request.id) if request.id else random.random() * 100 < stage
        return is_chosen and self._releases.is_candidate_loaded()

    def _answer_by_live(self, request: Request) -> None:
        releases = self._releases
        now = time.monotonic()
        if now - request.arrived > WAITED_S and (now >= request.expires or request.is_cancelled()):
            request.reply(calls.refusal(EXPIRED["error"], EXPIRED["code"]))
            return
        depth = releases.live_lanes.busy
        answer = releases.ask_live(request)
        request.reply(answer)
        if request.is_traffic:
            releases.tally.live_replied(answer)
            if self._plan["stage"] == routing.SHADOW:
                self._shadow.add(request, answer, depth)

    def _tell_tally(self, request: Request) -> None:
        lanes = self._releases.live_lanes
        while time.monotonic() < request.arrived + CATCH_UP_S:
            if not lanes.busy and not lanes.waiting and self._shadow.is_idle and self._canary.is_idle:
                break
            time.sleep(0.01)
        tally = {**self._releases.tally.as_json(), "candidate": self._plan["candidate"], "stage": self._plan["stage"]}
        request.reply(calls.Answer([one_string(self._first_output, json.dumps(tally).encode())]))

    def _watch(self) -> None:
        while not self._is_closed.wait(TICK_S):
            self._releases.update_patience()
            self._shadow.check_hangs(time.monotonic())
            self._canary.check_hangs(time.monotonic())
