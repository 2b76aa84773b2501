"""Finding the gRPC port of a server that we were given by its HTTP address."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import time
from typing import TYPE_CHECKING

from ..errors import TritonError
from .http import HttpTransport
from .protocol import Address, Json

if TYPE_CHECKING:
    from .grpc import GrpcTransport

PROBE_TIMEOUT_S = 3.0
_MARKS = range(2**30, 2**31)


def find(replica: HttpTransport) -> Address | None:
    """The address that was named, or else Triton's usual next port if it proves to be the same server."""
    from .grpc import GrpcTransport

    address = replica.address
    if address.grpc:
        return address.grpc
    if address.scheme != "http" or address.prefix or address.port in (80, 65535):  # a proxy stands in front
        return None
    usual = dataclasses.replace(address, scheme="grpc", port=address.port + 1)
    # No credentials go to a port that may be someone else's.
    with contextlib.closing(GrpcTransport(usual, None)) as other:
        for proof in (_same_statistics, _same_mark):
            with contextlib.suppress(TritonError):
                same = proof(replica, other)
                if same is not None:
                    return usual if same else None
    return None


def _same_statistics(replica: HttpTransport, other: GrpcTransport) -> bool | None:
    """Compare the time counters, which only grow and which no two servers share. None if they cannot tell."""
    before = _counters(replica.statistics(PROBE_TIMEOUT_S))
    if not before:
        return None
    seen = _counters(other.statistics(PROBE_TIMEOUT_S))
    after = _counters(replica.statistics(PROBE_TIMEOUT_S))
    steady = [key for key in before if before[key] <= after.get(key, 0)]  # a reload starts them again
    return all(before[key] <= seen.get(key, 0) <= after[key] for key in steady) if steady else None


def _counters(models: list[Json]) -> dict[tuple[str, str, str], int]:
    return {
        (model["name"], model["version"], kind): int(counter["ns"])
        for model in models
        for kind, counter in model.get("inference_stats", {}).items()
        if int(counter.get("ns", 0))
    }


def _same_mark(replica: HttpTransport, other: GrpcTransport) -> bool | None:
    """Write a random number over HTTP, and look for it over gRPC.

    It goes into the trace setting log_frequency, and only if that is 0, which means the same as a huge number.
    """
    other.trace_frequency(PROBE_TIMEOUT_S)  # nothing is written unless a Triton listens there
    for _ in range(10):
        unset = replica.trace_frequency(PROBE_TIMEOUT_S) == 0
        try:
            if unset:
                replica.set_trace_frequency(random.SystemRandom().choice(_MARKS))
            before, seen, after = (each.trace_frequency(PROBE_TIMEOUT_S) for each in (replica, other, replica))
        finally:
            if unset:
                replica.set_trace_frequency(0)
        if before != 0 and before not in _MARKS:
            return None
        if before == after != 0:
            return seen == before
        time.sleep(random.uniform(0, 0.2))  # another client was doing the same
    return None
