"""The paths and the replies of Triton's HTTP protocol, which the clouds' front ends speak too."""

from __future__ import annotations

import functools
import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from ..errors import TritonError
from . import bodies
from .connections import JSON_LENGTH, MAX_REPLY_BYTES, Reply
from .protocol import Address, Output, refusal

WINDOW_BITS = {"gzip": 31, "deflate": 15}
_EITHER_COMPRESSION = 47
_PROXY_REFUSALS = (401, 403, 413, 429, 502, 503, 504)


@functools.lru_cache(maxsize=1024)
def model_path(model: str, version: str = "") -> str:
    # Triton does not percent-decode names, so only what would break the request line is escaped.
    path = f"/models/{quote(model, safe='+@=,:~')}"
    return f"{path}/versions/{quote(version, safe='')}" if version else path


def with_query(path: str, query: Mapping[str, Any] | None) -> str:
    return f"{path}?{urlencode(query, doseq=True)}" if query else path


def read_outputs(reply: Reply, address: Address) -> dict[str, Output]:
    content = content_of(reply, address)
    json_size = reply.headers.get(JSON_LENGTH)
    try:
        return bodies.read(content, int(json_size) if json_size else None)
    except (ValueError, LookupError, TypeError, struct.error) as error:
        raise _not_triton(reply, address) from error


def read_json(reply: Reply, address: Address, required_key: str = "") -> Any:
    content = content_of(reply, address)
    try:
        found = json.loads(bytes(content) or b"{}")
    except ValueError as error:
        raise _not_triton(reply, address) from error
    if required_key and not (isinstance(found, dict) and required_key in found):
        raise _not_triton(reply, address)
    return found


def read_event(data: bytearray, reply: Reply, output: str, address: Address) -> bytes:
    try:
        event = json.loads(data)
        if "error" not in event:
            return event[output].encode()
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _not_triton(reply, address) from error
    raise refusal(500, str(event["error"]), address)


def content_of(reply: Reply, address: Address) -> memoryview:
    """The uncompressed body of a success. Any other reply is raised as its error."""
    body = reply.body
    if reply.headers.get("content-encoding") in WINDOW_BITS:
        try:
            body = memoryview(zlib.decompressobj(_EITHER_COMPRESSION).decompress(body, MAX_REPLY_BYTES))
        except zlib.error as error:
            raise _not_triton(reply, address) from error
    if reply.status == 200:
        return body
    try:
        said = json.loads(bytes(body))["error"]
    except (ValueError, LookupError, TypeError):
        if reply.status not in _PROXY_REFUSALS:
            raise _not_triton(reply, address) from None
        said = f"HTTP {reply.status} {_excerpt(body)}, which is not from Triton"
    raise refusal(reply.status, str(said.get("message") if isinstance(said, dict) else said), address)


def _not_triton(reply: Reply, address: Address) -> TritonError:
    return TritonError(
        f"The reply from {address} is not Triton's: HTTP {reply.status}, "
        f"{reply.headers.get('content-type', 'no content type')}, {_excerpt(reply.body)}. "
        "Check the address, its path prefix and any proxy."
    )


def _excerpt(body: memoryview) -> str:
    return repr(" ".join(str(body[:120], "utf-8", "replace").split()))
