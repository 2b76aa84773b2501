"""A request on its way through the host, and the replies that the host gives by itself."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from .. import secrets

Reply = dict[str, Any]
"""It has "tensors", "encoded" or "error". An error may have a "code", which is one of Triton's.

It has "is_question" if the request was a question of our client's, and so no traffic.
"""

OK = "ok"
BAD_INPUT = "bad_input"
ERROR = "error"
OUTCOMES = (OK, BAD_INPUT, ERROR)

# Clients know these two by Triton's own words.
QUEUE_FULL: Reply = {"error": "Exceeds maximum queue size", "code": "UNAVAILABLE"}
EXPIRED: Reply = {"error": "Request timeout expired", "code": "UNAVAILABLE"}
CANCELLED: Reply = {"error": "The request was cancelled.", "code": "CANCELLED"}

_ids = itertools.count()


class Finished(NamedTuple):
    """A request that has had its reply, and has failed or is for the request log."""

    id: str
    ended: float
    """In seconds since 1970."""
    seconds: float
    outcome: str
    message: dict[str, Any]
    reply: Reply
    is_for_log: bool


def outcome_of(reply: Reply) -> str:
    if "error" not in reply:
        return OK
    return BAD_INPUT if reply.get("code") == "INVALID_ARG" else ERROR


class Job:
    """One request. A subclass knows its caller."""

    is_over = False
    """Whether the caller has had its last reply."""
    has_parts = False
    is_suspect = False
    """Whether it was among several in a call that crashed or hung. It then runs alone, to find the one at fault."""

    def __init__(self, request: dict[str, Any], expires: float = math.inf) -> None:
        self.id = next(_ids)
        self.request = request
        self.expires = expires

    @property
    def is_stream(self) -> bool:
        return "stream" in self.request

    def deliver(self, reply: Reply | None, is_last: bool) -> None:
        raise NotImplementedError

    def is_cancelled(self) -> bool:
        raise NotImplementedError

    def detach(self) -> bool:
        """Prepare to be answered after `Supervisor.run` has returned, and say whether that is possible."""
        raise NotImplementedError

    def add_part(self, reply: Reply) -> None:
        if not self.is_over:
            self.has_parts = True
            self.deliver(reply, False)

    def finish(self, reply: Reply | None) -> None:
        if not self.is_over:
            self.is_over = True
            if reply and "error" in reply:
                reply = {**reply, "error": secrets.hidden(reply["error"])}
            self.deliver(reply, True)

    def drop_if_unwanted(self, now: float) -> bool:
        """Finish it if nobody waits for it any more, and say whether that has just happened."""
        if self.is_over:
            return False
        if now >= self.expires:
            self.finish(EXPIRED)
        elif self.is_cancelled():
            self.finish(CANCELLED)
        return self.is_over
