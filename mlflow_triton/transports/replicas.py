"""The replicas of a server, and the one policy for sending a call again.

A call that was refused is sent again, for a few rounds. One whose connection broke may have run, so it is sent
once more at most. One that timed out is not sent again. No transport repeats a call by itself.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import ConnectionLost, NotFound, TimedOut, TritonError, Unavailable
from ..settings import Settings
from .protocol import Address, ControlTransport, Output, Request, SharedMemoryTransport, Transport
from .schemes import connect, require_control
from .shared_memory import SharedMemory

T = TypeVar("T")

BACKOFF_S = (0.05, 0.2, 0.6)
LEAVE_OUT_S = 5.0
LONGEST_LEAVE_OUT_S = 300.0


def once_more_if_lost(call: Callable[[], T]) -> T:
    """For a question to one replica, whose idle connection a proxy may have dropped."""
    try:
        return call()
    except ConnectionLost:
        return call()


@dataclasses.dataclass
class _Health:
    probe_at: float | None = None
    """When to ask the replica again. It is set only while the replica is left out."""
    timeouts: int = 0
    """The number since its last answer to a request."""


class Server:
    def __init__(self, addresses: Sequence[Address], settings: Settings) -> None:
        self.settings = settings
        self.replicas = [connect(address, settings) for address in addresses]
        # A random start spreads many short-lived clients, such as Spark's, over the replicas.
        self._turn = itertools.count(random.SystemRandom().randrange(len(addresses)))
        self._health = {replica: _Health() for replica in self.replicas}
        self._shared: dict[Transport, SharedMemory] = {}
        for replica in self.replicas:
            if sys.platform == "linux" and settings.shared_memory and isinstance(replica, SharedMemoryTransport):
                self._shared[replica] = SharedMemory(replica)

    @property
    def has_replicas(self) -> bool:
        return len(self.replicas) > 1

    def controlled(self) -> list[ControlTransport]:
        """The replicas, for loading and unloading. Raises NoMetadata if one of them can only predict."""
        return [require_control(replica) for replica in self.replicas]

    def only(self, replica: Transport) -> Server:
        """One of the replicas, for calls that must not go to another. It shares our connections and regions."""
        single = copy.copy(self)
        single.replicas = [replica]
        single._health = {replica: _Health()}
        return single

    def close(self) -> None:
        """Release the connections and the shared memory. Calls in progress end first, and a later call reconnects."""
        for replica in self.replicas:
            if replica in self._shared:
                self._shared[replica].close()
            replica.close()

    def infer(self, request: Request, deadline: float) -> dict[str, Output]:
        if "sequence_id" in request.parameters:  # a step that ran twice would corrupt the model's state
            return self.replicas[0].infer(request)

        def attempt(replica: Transport) -> dict[str, Output]:
            request.timeout_s = max(round(deadline - time.monotonic(), 2), 1e-3)
            shared = self._shared.get(replica) if request.binary and not request.compression else None
            outputs = (shared or replica).infer(request)
            health = self._health[replica]
            health.probe_at = None
            health.timeouts = 0
            return outputs

        return self.call(attempt, deadline)

    def _in_turn(self) -> list[Transport]:
        """The replicas in the order to try them now. Those that are left out come last."""
        if not self.has_replicas:
            return self.replicas
        usable, left_out = [], []
        for replica, health in self._health.items():
            probe_at = health.probe_at
            if probe_at is None:
                usable.append(replica)
                continue
            left_out.append(replica)
            if time.monotonic() > probe_at:
                health.probe_at = time.monotonic() + LEAVE_OUT_S
                threading.Thread(target=_probe, args=(replica, health), daemon=True).start()
        turn = next(self._turn)
        return _rotated(usable, turn) + _rotated(left_out, turn)

    def call(self, action: Callable[[Transport], T], deadline: float = float("inf")) -> T:
        """Run a call that is safe to repeat on the first replica that takes it."""
        lost: ConnectionLost | None = None
        for pause in (*BACKOFF_S, None):
            failures: list[Unavailable | NotFound] = []
            for replica in self._in_turn():
                try:
                    return action(replica)
                except NotFound as error:
                    failures.append(error)  # another replica may have loaded it already
                except TimedOut:
                    self._leave_out(replica, timed_out=True)
                    raise
                except Unavailable as error:
                    self._leave_out(replica, timed_out=False)
                    failures.append(error)
                    if isinstance(error, ConnectionLost):
                        if lost:  # the request itself may be what brings servers down
                            raise
                        lost = error
            missing = [failure for failure in failures if isinstance(failure, NotFound)]
            if missing or pause is None or time.monotonic() + pause > deadline:
                break
            if failures != [lost]:  # an idle connection that had been dropped is no reason to wait
                time.sleep(pause * random.uniform(0.75, 1.25))
        raise lost or (missing or failures)[0]

    def _leave_out(self, replica: Transport, timed_out: bool) -> None:
        """A replica whose model hangs still passes a probe, so each further timeout doubles its time out of use."""
        health = self._health[replica]
        pause_s = LEAVE_OUT_S
        if timed_out and health.probe_at is None:
            pause_s = min(LEAVE_OUT_S * 2 ** min(health.timeouts, 10), LONGEST_LEAVE_OUT_S)
            health.timeouts += 1
        health.probe_at = max(health.probe_at or 0, time.monotonic() + pause_s)


def _rotated(replicas: list[Transport], turn: int) -> list[Transport]:
    start = turn % max(len(replicas), 1)
    return replicas[start:] + replicas[:start]


def _probe(replica: Transport, health: _Health) -> None:
    """In the background, so that no caller waits for a replica that still hangs. A refusal is an answer too."""
    with contextlib.suppress(TritonError):
        try:
            replica.ready(LEAVE_OUT_S)
        except (Unavailable, TimedOut):
            return
    health.probe_at = None
