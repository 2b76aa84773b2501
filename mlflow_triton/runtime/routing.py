"""What a rollout's router and its clients agree on. docs/rollouts.md describes it."""

from __future__ import annotations

import hashlib
from typing import Any, Final, Literal, TypedDict, Union

FORMAT = 1
"""Of the plan and of the tally."""

Stage = Union[Literal["shadow"], int]
"""SHADOW, or the percentage of the requests that the candidate answers. At 0, it gets nothing at all."""
SHADOW: Final = "shadow"

PLAN = "mlflow_triton_rollout"
"""The parameter of a router's config that holds its plan."""

# Request parameters that the router reads, and does not pass on.
LIVE_ONLY = "mlflow_live_only"
"""The live release answers, and the request is no evidence."""
CANDIDATE_ONLY = "mlflow_candidate_only"
"""Refuse with NOT_BY_CANDIDATE in place of another release's answer. Most replies cannot name their release."""
ASKS_TALLY = "mlflow_rollout_tally"
"""Reply with the tally, as JSON in place of the first output. No model runs."""
NOT_BY_CANDIDATE = "The candidate has not answered this request."

LEAST_DECADE = -9
LARGEST_DECADE = 1
"""A tally counts the gaps between numbers under the powers of ten from the one to the other."""

LIVE_LANES = 16
CANDIDATE_LANES = 15
"""The calls that one instance of the router has in flight. Triton's Python backend gives it 32 threads in all."""


class Plan(TypedDict):
    """What a router does during one stage."""

    format: int
    stage: Stage
    live: str
    candidate: str
    """The ids of the two releases."""
    live_model: str
    candidate_model: str
    """The names under which Triton has loaded them."""
    tolerance: float
    compares_canary: bool
    """Whether the live release scores a copy of what the candidate has answered."""
    max_waiting: int
    """The live release's limit on its queue, or 0."""
    max_rows: int
    """The candidate's max_batch_size. Our client splits its calls for that, as it will after a promotion."""
    ports: dict[str, list[dict[str, Any]]] | None
    """The live release's "inputs" and "outputs", if it takes the encoding and the candidate does not."""


def describe(stage: Stage) -> str:
    return "the shadow stage" if stage == SHADOW else f"the {stage}% stage"


def goes_to_candidate(plan: Plan, request_id: bytes) -> bool:
    """It is the same on every replica, and an id that reaches the candidate does so at all later stages."""
    digest = hashlib.blake2b(request_id, digest_size=8, key=plan["candidate"].encode()).digest()
    return isinstance(plan["stage"], int) and int.from_bytes(digest, "big") % 100 < plan["stage"]
