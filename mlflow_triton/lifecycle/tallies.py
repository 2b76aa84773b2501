"""Asking each replica's router what it has seen."""

from __future__ import annotations

import functools
import json
import logging
import time

import numpy as np
from pydantic import ValidationError

from ..errors import TritonError, without_traceback
from ..inference import spec
from ..inference.spec import ModelSpec
from ..layouts import model_config
from ..record import Record, Tally
from ..runtime import REQUEST, routing
from ..runtime.constants import PROBE
from ..runtime.redaction import printable, redact
from ..schema import DTYPES, TensorSpec
from ..transports import tensors
from ..transports.protocol import ControlTransport, Json, Request
from ..transports.replicas import once_more_if_lost
from . import control
from .target import Target

log = logging.getLogger(__name__)

TIMEOUT_S = 10.0
ASKS_FOR_AN_INSTANCE = 3


def collected(target: Target, record: Record) -> Record:
    """The record with the latest tally of each router's process. Those of processes that have gone stay in it."""
    running = record.running_rollout
    if running is None:
        return record
    by_process = dict(running.runs[-1].tallies)
    for replica in target.replicas:
        try:
            for reply in _replies(replica, record.name):
                if (reply["candidate"], reply["stage"]) == (running.candidate.id, running.stage):
                    reply["last_error"] = " ".join(printable(without_traceback(redact(reply["last_error"]))).split())
                    by_process[reply["process"]] = Tally(**reply)
        except (TritonError, ValidationError) as error:
            _warn_once_a_minute(str(replica.address), str(error), int(time.monotonic() / 60))
    runs = [*running.runs[:-1], running.runs[-1].model_copy(update={"tallies": by_process})]
    return record.model_copy(update={"rollout": running.model_copy(update={"runs": runs})})


@functools.lru_cache(maxsize=64)
def _warn_once_a_minute(address: str, error: str, minute: int) -> None:
    log.warning("The rollout's figures lack what %s has seen lately. %s", address, error)


def _replies(replica: ControlTransport, name: str) -> list[Json]:
    """Triton chooses the instance that gets a request, so a router with several is asked until each has answered."""
    config = control.live_config(replica, name)
    if model_config.plan_of(config) is None:
        return []
    model = spec.from_config(config)
    output = next(iter(model.outputs))
    request = Request(name, _inputs(model), TIMEOUT_S, outputs={output: {}}, parameters={routing.ASKS_TALLY: True})
    instances = model_config.instances(config)
    replies: dict[str, Json] = {}
    for _ in range(ASKS_FOR_AN_INSTANCE * instances):
        reply = once_more_if_lost(lambda: replica.infer(request)).get(output)
        text = reply.array.flat[0] if reply and reply.array is not None and reply.datatype == "BYTES" else b""
        if not text.startswith(b'{"process"'):  # the rollout has just ended
            break
        tally = json.loads(text)
        replies[tally["process"]] = tally
        if len(replies) == instances:
            break
    return list(replies.values())


def _inputs(model: ModelSpec) -> list[tensors.Tensor]:
    """The least that Triton lets through to the router, whose config has no tensor that the live release lacks."""
    if REQUEST in model.inputs:
        return [tensors.from_message(REQUEST, [PROBE])]
    return [_blank(each) for each in model.inputs.values()]


def _blank(tensor: TensorSpec) -> tensors.Tensor:
    shape = [abs(dim) for dim in tensor.shape]
    array = np.full(shape, b"" if tensor.datatype == "BYTES" else 0, DTYPES[tensor.datatype])
    return tensors.from_array(tensor.name, tensor.datatype, array)
