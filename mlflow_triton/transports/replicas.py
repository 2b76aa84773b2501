"""The replicas of a server, and the one policy for sending a call again.

A call that was refused is sent again, for a few rounds. One whose connection broke may have run, so it is sent
once more at most. One that timed out is not sent again. No transport repeats a call by itself.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import ConnectionLost, NotFound, TimedOut, TritonError, Unavailable
from ..settings import Settings
from .discovery import Directory
from .protocol import Address, ControlTransport, Output, Request, SharedMemoryTransport, Transport
from .schemes import connect, require_control
from .shared_memory import SharedMemory

T = TypeVar("T")

BACKOFF_S = (0.05, 0.2, 0.6)
LEAVE_OUT_S = 5.0
LONGEST_LEAVE_OUT_S = 300.0
LOOK_UP_S = 1.0
"""How often `dns://` names are looked up while calls go on, which do not wait for that."""
OUTDATED_S = 10.0
"""After a pause of this length, a call does wait: the address of a pod that has gone may never answer."""


def once_more_if_lost(call: Callable[[], T]) -> T:
    """For a question to one replica, whose idle connection a proxy may have dropped."""
    try:
        return call()
    except ConnectionLost:
        return call()


@dataclasses.dataclass
class _Member:
    replica: Transport
    shared: SharedMemory | None
    probe_at: float | None = None
    """When to ask the replica again. It is set only while the replica is left out."""
    timeouts: int = 0
    """The number since its last answer to a request."""

    def close(self) -> None:
        if self.shared:
            self.shared.close()
        self.replica.close()


class Server:
    def __init__(self, addresses: Sequence[Address], settings: Settings) -> None:
        self.settings = settings
        self.addresses = list(addresses)
        """As they were given."""
        # A random start spreads many short-lived clients, such as Spark's, over the replicas.
        self._turn = itertools.count(random.SystemRandom().randrange(1 << 30))
        directory = Directory(addresses)
        self._directory = directory if directory.names else None
        self._looked_up = -math.inf
        self._members = {} if self._directory else {address: self._connect(address) for address in addresses}

    def _connect(self, address: Address) -> _Member:
        replica = connect(address, self.settings)
        if sys.platform == "linux" and self.settings.shared_memory and isinstance(replica, SharedMemoryTransport):
            return _Member(replica, SharedMemory(replica))
        return _Member(replica, None)

    def _look_up(self) -> None:
        """Threads need no lock: the members are replaced whole, and one that is made twice only connects twice."""
        assert self._directory
        addresses = self._directory.current()
        before = self._members
        self._members = {address: before.get(address) or self._connect(address) for address in addresses}
        self._looked_up = time.monotonic()
        for address in before.keys() - set(addresses):
            before[address].close()

    def _current(self, is_exact: bool = False) -> list[_Member]:
        if self._directory is None:
            return list(self._members.values())
        age_s = time.monotonic() - self._looked_up
        if is_exact or age_s > OUTDATED_S or not self._members:
            self._look_up()
        elif age_s > LOOK_UP_S:
            self._looked_up = time.monotonic()
            threading.Thread(target=self._look_up, daemon=True).start()
        members = list(self._members.values())
        if not members:
            raise self._directory.why_empty()
        return members

    @property
    def replicas(self) -> list[Transport]:
        return [member.replica for member in self._current()]

    @property
    def has_replicas(self) -> bool:
        return self._directory is not None or len(self._members) > 1

    def is_discovered(self, replica: Transport) -> bool:
        return self._directory is not None and replica.address not in self.addresses

    def controlled(self) -> list[ControlTransport]:
        """The replicas of this moment, for loading and unloading. Raises NoMetadata if one can only predict."""
        return [require_control(member.replica) for member in self._current(is_exact=True)]

    def only(self, *replicas: Transport) -> Server:
        """Some of the replicas, for calls that must not go to another. It shares our connections and regions."""
        some = copy.copy(self)
        some._directory = None
        some._members = {}
        for replica in replicas:
            member = self._members.get(replica.address)
            some._members[replica.address] = _Member(replica, member.shared if member else None)
        return some

    def close(self) -> None:
        """Release the connections and the shared memory. Calls in progress end first, and a later call reconnects."""
        for member in self._members.values():
            member.close()

    def infer(self, request: Request, deadline: float) -> dict[str, Output]:
        if "sequence_id" in request.parameters:  # a step that ran twice would corrupt the model's state
            return self.replicas[0].infer(request)

        def attempt(member: _Member) -> dict[str, Output]:
            request.timeout_s = max(round(deadline - time.monotonic(), 2), 1e-3)
            shared = member.shared if request.binary and not request.compression else None
            outputs = (shared or member.replica).infer(request)
            member.probe_at = None
            member.timeouts = 0
            return outputs

        return self._call(attempt, deadline)

    def _in_turn(self, is_retry: bool) -> list[_Member]:
        """The replicas in the order to try them now. Those that are left out come last."""
        members = self._current(is_exact=is_retry)
        if len(members) == 1:
            return members
        usable, left_out = [], []
        for member in members:
            probe_at = member.probe_at
            if probe_at is None:
                usable.append(member)
                continue
            left_out.append(member)
            if time.monotonic() > probe_at:
                member.probe_at = time.monotonic() + LEAVE_OUT_S
                threading.Thread(target=_probe, args=(member,), daemon=True).start()
        turn = next(self._turn)
        return _rotated(usable, turn) + _rotated(left_out, turn)

    def call(self, action: Callable[[Transport], T], deadline: float = math.inf) -> T:
        """Run a call that is safe to repeat on the first replica that takes it."""
        return self._call(lambda member: action(member.replica), deadline)

    def _call(self, action: Callable[[_Member], T], deadline: float) -> T:
        lost: ConnectionLost | None = None
        failures: list[Unavailable | NotFound] = []
        for pause in (*BACKOFF_S, None):
            members = self._in_turn(is_retry=bool(failures))
            failures = []
            for member in members:
                try:
                    return action(member)
                except NotFound as error:
                    failures.append(error)  # another replica may have loaded it already
                except TimedOut:
                    _leave_out(member, timed_out=True)
                    raise
                except Unavailable as error:
                    _leave_out(member, timed_out=False)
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


def _leave_out(member: _Member, timed_out: bool) -> None:
    """A replica whose model hangs still passes a probe, so each further timeout doubles its time out of use."""
    pause_s = LEAVE_OUT_S
    if timed_out and member.probe_at is None:
        pause_s = min(LEAVE_OUT_S * 2 ** min(member.timeouts, 10), LONGEST_LEAVE_OUT_S)
        member.timeouts += 1
    member.probe_at = max(member.probe_at or 0, time.monotonic() + pause_s)


def _rotated(members: list[_Member], turn: int) -> list[_Member]:
    start = turn % max(len(members), 1)
    return members[start:] + members[:start]


def _probe(member: _Member) -> None:
    """In the background, so that no caller waits for a replica that still hangs. A refusal is an answer too."""
    if is_up(member.replica):
        member.probe_at = None


def is_up(replica: Transport) -> bool:
    with contextlib.suppress(TritonError):
        try:
            once_more_if_lost(lambda: replica.ready(LEAVE_OUT_S))
        except (Unavailable, TimedOut):
            return False
    return True
