"""Reading a request's body, within the limits that docs/gateway.md states."""

from __future__ import annotations

import asyncio
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request

from ..errors import InvalidInput, TooLarge
from ..inference.spec import ModelSpec
from ..runtime.codec.messages import MAX_DEPTH
from .refusals import Refusal

UPLOAD_TIMEOUT_S = 300
REQUEST_ID = re.compile(r"[!-~]{1,128}")


async def read(request: Request, max_bytes: int, timeout_s: float = UPLOAD_TIMEOUT_S) -> bytes:
    headers = request.headers
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "A compressed body is not taken.")
    if int(headers.get("content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    try:
        return await asyncio.wait_for(_joined(request, max_bytes), timeout_s)
    except asyncio.TimeoutError:
        raise Refusal(408, f"The body has not arrived in {timeout_s:g} s.") from None


async def _joined(request: Request, max_bytes: int) -> bytes:
    pieces = []
    size = 0
    async for piece in request.stream():
        size += len(piece)
        if size > max_bytes:
            raise _too_large(max_bytes)
        pieces.append(piece)
    return b"".join(pieces)


def _too_large(max_bytes: int) -> TooLarge:
    return TooLarge(f"The body is larger than {max_bytes / 2**20:g} MiB, the gateway's --max-body-mb.")


def json_object(body: bytes) -> dict[str, Any]:
    document = json_value(body)
    if not isinstance(document, dict):
        raise Refusal(400, f"The body must be a JSON object, and not a {type(document).__name__}.")
    return document


def json_value(text: bytes | str) -> Any:
    try:
        document = json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        level = _containers_in(level)
        if not level:
            return document
        level = list(itertools.chain.from_iterable(each.values() if type(each) is dict else each for each in level))
    raise _too_deep()


def _containers_in(values: list[Any]) -> list[Any]:
    if {dict, list}.isdisjoint(map(type, values)):  # the usual last level, which is by far the longest
        return []
    return [each for each in values if type(each) in (dict, list)]


def _too_deep() -> InvalidInput:
    return InvalidInput(f"The body is nested more than {MAX_DEPTH} levels deep.")


def check_params(params: Mapping[str, Any] | None, model: ModelSpec) -> None:
    """A tensor model's params are Triton's request parameters, by which a rollout's router is steered too."""
    if params and not model.model_kind.is_pyfunc and any(key.startswith("mlflow_") for key in params):
        raise InvalidInput("The names of params that start with 'mlflow_' are reserved.")
