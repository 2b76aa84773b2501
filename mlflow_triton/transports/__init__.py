"""The replicas of a server, with retries and failover between them."""

from __future__ import annotations

import importlib
import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import ConnectionLost, NotFound, Unavailable
from ..settings import Access, Address
from .protocol import Output, Request, Transport
from .shared_memory import SharedMemory

T = TypeVar("T")

BACKOFF_S = (0.05, 0.2, 0.6)
AVOID_FAILED_S = 5.0
_TRANSPORTS = {
    "http": ("http", "HttpTransport"),
    "https": ("http", "HttpTransport"),
    "grpc": ("grpc", "GrpcTransport"),
    "grpcs": ("grpc", "GrpcTransport"),
    "sagemaker": ("sagemaker", "SageMakerTransport"),
    "vertex": ("vertex", "VertexTransport"),
}


def connect(address: Address) -> Transport:
    module, kind = _TRANSPORTS[address.scheme]
    return getattr(importlib.import_module(f".{module}", __name__), kind)(address, Access.from_environment(address))


class Server:
    def __init__(self, addresses: Sequence[Address]) -> None:
        self.replicas = [connect(address) for address in addresses]
        # A random start spreads many short-lived clients, such as Spark's, over the replicas.
        self._turn = itertools.count(random.SystemRandom().randrange(len(addresses)))
        self._avoid_until: dict[Address, float] = {}
        allowed = sys.platform == "linux" and os.environ.get("TRITON_SHARED_MEMORY", "").lower() not in (
            "off",
            "0",
            "false",
        )
        self._shared = {each: SharedMemory(each) for each in self.replicas if allowed and each.address.port}

    @property
    def has_replicas(self) -> bool:
        return len(self.replicas) > 1

    def infer(self, request: Request, deadline: float) -> dict[str, Output]:
        if "sequence_id" in request.parameters:  # a step that ran twice would corrupt the model's state
            return self.replicas[0].infer(request)

        def attempt(replica: Transport) -> dict[str, Output]:
            request.timeout_s = max(round(deadline - time.monotonic(), 2), 1e-3)
            shared = self._shared.get(replica) if request.binary and not request.compression else None
            return (shared or replica).infer(request)

        return self.call(attempt, deadline)

    def in_turn(self) -> list[Transport]:
        """The replicas in the order to try them now."""
        if not self.has_replicas:
            return self.replicas
        start, now = next(self._turn) % len(self.replicas), time.monotonic()
        rotated = self.replicas[start:] + self.replicas[:start]
        return sorted(rotated, key=lambda replica: self._avoid_until.get(replica.address, 0) > now)

    def call(self, action: Callable[[Transport], T], deadline: float = float("inf")) -> T:
        """Run a call that is safe to repeat on the first replica that takes it."""
        lost = 0
        for pause in (*BACKOFF_S, None):
            failures: list[Unavailable | NotFound] = []
            for replica in self.in_turn():
                try:
                    return action(replica)
                except NotFound as error:
                    failures.append(error)  # another replica may have loaded it already
                except Unavailable as error:
                    self._avoid_until[replica.address] = time.monotonic() + AVOID_FAILED_S
                    failures.append(error)
                    lost += isinstance(error, ConnectionLost)
                    if lost > 1:  # the request itself may be what brings servers down
                        raise
            missing = [failure for failure in failures if isinstance(failure, NotFound)]
            if missing or pause is None or time.monotonic() + pause > deadline:
                break
            time.sleep(pause * random.uniform(0.75, 1.25))
        raise (missing or failures)[0]
