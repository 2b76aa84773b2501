"""Calling a deployment during a rollout, so that one release answers a whole call, and the result names it."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import ModelFailed
from ..runtime import routing, rows
from ..schema import ModelKind
from .call import Call
from .spec import ModelSpec

T = TypeVar("T")
Send = Callable[[ModelSpec, Call], T]


def by_live_release(model: ModelSpec, call: Call, send: Send[T]) -> T:
    """A rollout may have begun since the model was described. But a model of the user's may refuse the parameter."""
    if model.rollout or model.model_kind is not ModelKind.TRITON:
        call = dataclasses.replace(call, route=routing.LIVE_ONLY)
    return send(model, call)


def by_either_release(model: ModelSpec, data: Any, call: Call, send: Send[T]) -> T:
    plan = model.rollout
    assert plan
    knows_release = model.model_kind is ModelKind.PYFUNC or plan["stage"] == routing.SHADOW
    may_be_split = model.max_batch_size and (rows.count(data) or 0) > 1
    if not call.request_id and (may_be_split or not knows_release):  # the id decides which way each chunk goes
        call = dataclasses.replace(call, request_id=uuid.uuid4().hex)
    if knows_release or not routing.goes_to_candidate(plan, str(call.request_id).encode(errors="replace")):
        return send(model, call)
    try:
        candidate = dataclasses.replace(model, release=plan["candidate"])
        return send(candidate, dataclasses.replace(call, route=routing.CANDIDATE_ONLY))
    except ModelFailed as error:
        if routing.NOT_BY_CANDIDATE not in error.message:
            raise
    return by_live_release(model, call, send)
