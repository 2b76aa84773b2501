"""A caller's request, and the call of another model that answers it."""

from __future__ import annotations

import functools
import json
import math
import re
import time
from typing import Any, NamedTuple

import numpy as np
import triton_python_backend_utils as pb_utils

from .. import REQUEST, routing
from ..constants import PROBE
from ..host.jobs import EXPIRED, QUEUE_FULL

IS_RELAYED = "mlflow_relayed"
"""The parameter of a request that a replaced router has passed on to its successor."""
_PACKED = "mlflow_packed_parameters"
_OUR_PARAMETERS = (routing.LIVE_ONLY, routing.CANDIDATE_ONLY, routing.ASKS_TALLY, IS_RELAYED)
_CODE = re.compile(r"(.*) \[code ([A-Z_]+)\]", re.DOTALL)  # as side.py writes it
_NOT_RUN = re.compile(r"Model \S+ - Error when running inference: (.*)", re.DOTALL)
_BUSY = (QUEUE_FULL["error"], EXPIRED["error"])
_BAD_INPUT = re.compile(r"onnxruntime: (\[ONNXRuntimeError\] : 2 :|'utf-8' codec)")  # the embedded server's


class Answer(NamedTuple):
    tensors: list[Any]
    seconds: float = 0.0
    error: str | None = None
    code: str = "INTERNAL"
    was_run: bool = True
    """False if Triton has refused the call before it reached the model."""

    def response(self) -> Any:
        if self.error is None:
            return pb_utils.InferenceResponse(self.tensors)
        code = getattr(pb_utils.TritonError, self.code, pb_utils.TritonError.INTERNAL)
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(self.error, code))


def refusal(text: str, code: str) -> Answer:
    return Answer([], error=text, code=code)


class Request:
    """It stays usable after `execute` has returned."""

    def __init__(self, request: Any, now: float) -> None:
        self.inputs: list[Any] = request.inputs()
        self.outputs: set[str] = request.requested_output_names()
        self.flags, self.parameters = _parameters(request.parameters())
        timeout_us = request.timeout()
        self.arrived = now
        self.expires = now + timeout_us / 1e6 if timeout_us else math.inf
        try:
            self.id: bytes = request.request_id().encode()
        except UnicodeDecodeError as error:
            self.id = error.object
        self.is_traffic = routing.LIVE_ONLY not in self.flags and not self._is_probe()
        self._sender = request.get_response_sender()

    def _is_probe(self) -> bool:
        return bool(self.inputs) and self.inputs[0].name() == REQUEST and PROBE in self.inputs[0].as_numpy().flat

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()

    def reply(self, answer: Answer) -> None:
        sender = self._sender
        self._sender = None  # a copy of the request may wait for long
        sender.send(answer.response(), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


@functools.lru_cache(maxsize=1)
def _parameters(text: str) -> tuple[set[str], dict[str, Any]]:
    """Ours that are set, and the others as a call can carry them. Most requests have those of the one before."""
    given = json.loads(text or "{}")
    flags = {key for key in _OUR_PARAMETERS if given.pop(key, False)}
    if any(isinstance(value, float) for value in given.values()) or _PACKED in given:
        return flags, {_PACKED: json.dumps(given)}
    return flags, given


def call(model: str, request: Request, expires: float, inputs: Any = None, outputs: Any = None) -> Answer:
    """Send the request to a model, with other inputs and outputs if they are given."""
    return _call(model, request, expires, inputs or request.inputs, outputs or request.outputs, request.parameters)


def relay(deployment: str, request: Request) -> Answer:
    """Send the request to whatever has the deployment's name now. That has no side.py to unpack parameters."""
    if _PACKED in request.parameters:
        return refusal("The deployment has just changed its release. Send the request again.", "UNAVAILABLE")
    parameters = {**request.parameters, IS_RELAYED: True}
    return _call(deployment, request, request.expires, request.inputs, request.outputs, parameters)


def _call(model: str, request: Request, expires: float, inputs: Any, outputs: Any, parameters: Any) -> Answer:
    start = time.monotonic()
    response = pb_utils.InferenceRequest(
        model_name=model,
        request_id=request.id.decode(errors="backslashreplace"),
        inputs=inputs,
        requested_output_names=list(outputs),
        parameters=parameters,
        timeout=0 if expires == math.inf else max(int((expires - start) * 1e6), 1),
        preferred_memory=_on_cpu(),
    ).exec()
    seconds = time.monotonic() - start
    if not response.has_error():
        return Answer(response.output_tensors(), seconds)
    try:
        text = response.error().message()
    except UnicodeDecodeError as error:
        text = error.object.decode(errors="backslashreplace")
    return _failure(text, seconds)


@functools.cache
def _on_cpu() -> Any:
    """Triton also imports this module to complete a config, and pb_utils then lacks the class."""
    return pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0)


def _failure(text: str, seconds: float) -> Answer:
    """With the code and the text that a direct call would have got."""
    if coded := _CODE.fullmatch(text):
        return Answer([], seconds, coded[1], coded[2])
    not_run = _NOT_RUN.fullmatch(text)
    text = not_run[1] if not_run else text
    if text.endswith(_BUSY):
        return Answer([], seconds, text, "UNAVAILABLE")
    if not_run:  # the router's own config has passed the tensors, so the model is not loaded
        return Answer([], seconds, text, "UNAVAILABLE", was_run=False)
    return Answer([], seconds, text, "INVALID_ARG" if _BAD_INPUT.match(text) else "INTERNAL")


def size_of(tensors: list[Any]) -> int:
    arrays = [tensor.as_numpy() for tensor in tensors]
    return sum(sum(map(len, each.flat)) if each.dtype == object else each.nbytes for each in arrays)


def arrays_of(tensors: list[Any]) -> dict[str, np.ndarray]:
    return {tensor.name(): tensor.as_numpy() for tensor in tensors}
