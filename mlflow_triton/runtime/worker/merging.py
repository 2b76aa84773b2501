"""Answering the requests of one dynamic batch with as few calls of the model as is safe."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import sys
import time
from typing import Any, Callable, Protocol

from .. import codec, rows

MERGE_UP_TO_ROWS = 4096  # beyond this, a call's fixed cost no longer matters
MERGES_TO_VERIFY = 3


class ModelRequest:
    """What one caller asks of the model, and then its result or its error."""

    result: Any = None
    error: Exception | None = None
    can_merge = True
    size = 0
    """Its rows, if it has come with other requests."""

    def __init__(self, score: Callable[[Any, Any], Any], data: Any = None, params: Any = None) -> None:
        self.score = score
        self.data = data
        self.params = params


Group = list[ModelRequest]


class Observer(Protocol):
    def starting(self, group: Group) -> Group:
        """A call is about to start. Returns the requests that are still wanted."""

    def calling(self, group: Group) -> contextlib.AbstractContextManager[None]:
        """It surrounds the call."""

    def finished(self, group: Group) -> None:
        """Each of these has its result or its error."""


class Merger:
    def __init__(self, max_rows: int, rows_independent: bool, observer: Observer) -> None:
        self._max_rows = min(max_rows, MERGE_UP_TO_ROWS)
        self._observer = observer
        # Unless the input example has shown that rows are independent, we compare with separate calls at first.
        self._merges_to_verify = 0 if rows_independent else MERGES_TO_VERIFY
        self._results_have_index = False
        self._max_seconds = math.inf
        self._seconds_a_row = 0.0

    def limit_time(self, max_seconds: float, seconds_a_row: float) -> None:
        """Merge no more rows than fit in this time, at the pace of recent calls. A large batch is then no hang."""
        self._max_seconds = max_seconds
        self._seconds_a_row = seconds_a_row

    def groups(self, requests: list[Any]) -> list[list[Any]]:
        """The requests that can share a call."""
        if len(requests) == 1:
            return [requests]
        max_rows = min(self._max_rows, self._max_seconds / max(self._seconds_a_row, 1e-9))
        groups: list[Group] = []
        open_groups: dict[Any, Group] = {}
        free_rows: dict[Any, float] = {}
        for request in requests:
            size = request.size = rows.count(request.data) or 0
            key = self._merge_key(request) if 0 < size < max_rows and request.can_merge else None
            if key is None or size > free_rows.get(key, 0):
                open_groups[key] = []
                free_rows[key] = max_rows
                groups.append(open_groups[key])
            open_groups[key].append(request)
            free_rows[key] -= size
        return groups

    def run(self, group: Group) -> None:
        """Answer one of the groups."""
        parts = None
        if len(group) > 1:
            group = self._observer.starting(group)
            parts = self._score_together(group) if len(group) > 1 else None
        if parts is not None and self._merges_to_verify <= 0:
            for request, part in zip(group, parts):
                request.result = part
            self._observer.finished(group)
            return
        agreed = []
        for position, request in enumerate(group):
            if self._observer.starting([request]):
                self._score_alone(request)
                agreed.append(parts is None or _agrees(request, parts[position]))
                self._observer.finished([request])
        if parts is not None and len(agreed) == len(parts):
            self._merges_to_verify -= 1
        if not all(agreed):
            self._turn_off("it changed an answer")

    def _turn_off(self, reason: str) -> None:
        print(f"WARNING Merging is now off, because {reason}.", file=sys.stderr)
        self._max_rows = 0

    def _merge_key(self, request: ModelRequest) -> Any:
        """What a request shares with those that it can be merged with, or None if it must run alone."""
        if not rows.is_plain(request.data) or (self._results_have_index and rows.has_own_index(request.data)):
            return None
        try:
            params = codec.dumps(request.params) if request.params else None
            key = (request.score, rows.structure(request.data), params)
            hash(key)
        except (TypeError, ValueError):  # a list as a label, or params that nest too deep to encode again
            return None
        return key

    def _score(self, group: Group, data: Any, params: Any) -> Any:
        size = rows.count(data) if self._max_rows else None
        start = time.perf_counter()
        with self._observer.calling(group):
            result = group[0].score(data, params)
        if size:
            pace = (time.perf_counter() - start) / size
            # One quick call must not erase what a slow one has shown.
            self._seconds_a_row = pace if self._seconds_a_row == math.inf else max(pace, self._seconds_a_row / 2)
        return result

    def _score_alone(self, request: ModelRequest) -> None:
        try:
            if request.error is None:
                request.result = self._score([request], request.data, request.params)
        except Exception as error:
            request.error = error

    def _score_together(self, group: Group) -> list[Any] | None:
        """Each request's part of one merged call, or None if they must run apart."""
        inputs = [request.data for request in group]
        edges = [0, *itertools.accumulate(rows.count(data) or 0 for data in inputs)]
        try:
            joined = rows.join(inputs, keep_index=rows.has_own_index(inputs[0]))
            result = self._score(group, joined, copy.deepcopy(group[0].params))
        except Exception:
            return None  # apart, only the request at fault fails
        if rows.count(result) and not rows.is_plain(result):
            self._turn_off("the model's result holds more than rows")
            return None
        self._results_have_index = rows.is_labelled(result)
        if rows.count(result) != edges[-1] or rows.has_own_index(result):
            return None
        if self._results_have_index and any(map(rows.has_own_index, inputs)):
            return None
        return [rows.cut(result, start, stop) for start, stop in zip(edges, edges[1:])]


def _agrees(request: ModelRequest, part: Any) -> bool:
    try:
        return request.error is None and rows.agree(request.result, part)
    except Exception:  # the result's own __eq__ may raise
        return False
