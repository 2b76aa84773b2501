"""Calling a candidate that has no worker with a request that was written for a pyfunc model."""

from __future__ import annotations

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .. import RELEASE, REQUEST, RESPONSE, ROWS, DataError, casts
from ..codec import replies
from ..host.tensors import one_string
from . import calls, values
from .calls import Answer, Request


class Untranslatable(Exception):
    """The candidate's tensors cannot hold the request or its reply, so only the live release can take it."""


class Translator:
    def __init__(self, ports: dict[str, list[dict[str, Any]]], release: str) -> None:
        self._inputs = ports["inputs"]
        self._outputs = ports["outputs"]
        self._release = release
        self._typed = {port["tensor"] for port in self._outputs}
        self._are_numbers = all(
            port["kind"] == "tensor" and port["datatype"] != "BYTES" for port in self._inputs + self._outputs
        )

    def call(self, model: str, request: Request, expires: float) -> Answer:
        given = calls.arrays_of(request.inputs)
        wanted = request.outputs & self._typed
        is_encoded = REQUEST in given or not wanted
        if ROWS in given or (is_encoded and not self._are_numbers):
            raise Untranslatable
        message = given[REQUEST].flat[0] if REQUEST in given else b""
        inputs = self._tensors(message) if REQUEST in given else None
        answer = calls.call(model, request, expires, inputs, self._typed if is_encoded else wanted)
        if answer.error is not None:
            return answer
        tensors = [self._encoded(answer, is_binary=b"\0" in message)] if is_encoded else answer.tensors
        if RELEASE in request.outputs and not request.outputs >= {RESPONSE, *self._typed}:  # as host/backend.py does
            tensors.append(one_string(RELEASE, self._release.encode()))
        return answer._replace(tensors=tensors)

    def _tensors(self, message: bytes) -> list[Any]:
        try:
            data = values.read(message)["data"]
            return [_tensor(data[port["name"]] if isinstance(data, dict) else data, port) for port in self._inputs]
        except (DataError, LookupError, TypeError, ValueError) as error:
            raise Untranslatable from error

    def _encoded(self, answer: Answer, is_binary: bool) -> Any:
        given = calls.arrays_of(answer.tensors)
        arrays = {
            port["name"]: given[port["tensor"]].reshape(-1) if len(port["shape"]) <= 1 else given[port["tensor"]]
            for port in self._outputs
        }
        return one_string(RESPONSE, replies.dumps(arrays.get(None, arrays), self._release, binary=is_binary))


def _tensor(value: Any, port: dict[str, Any]) -> Any:
    array = casts.to_numbers(np.asarray(value), np.dtype(port["dtype"]), port["tensor"])
    if array.ndim != max(len(port["shape"]), 1):
        raise ValueError
    return pb_utils.Tensor(port["tensor"], np.ascontiguousarray(array.reshape(-1, 1) if array.ndim == 1 else array))
