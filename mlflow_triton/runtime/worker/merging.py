"""Answering the requests of one dynamic batch with as few calls of the model as is safe."""

from __future__ import annotations

import copy
import itertools
import sys
from dataclasses import dataclass
from typing import Any, Callable

from .. import codec, rows

MERGE_UP_TO_ROWS = 4096  # beyond this, a call's fixed cost no longer matters
MERGES_TO_VERIFY = 3


@dataclass
class ModelRequest:
    """What one caller asks of the model, and then its result or its error."""

    data: Any = None
    params: Any = None
    result: Any = None
    error: Exception | None = None


class Merger:
    def __init__(self, score: Callable[[Any, Any], Any], max_rows: int, rows_independent: bool) -> None:
        self._score = score
        self._max_rows = min(max_rows, MERGE_UP_TO_ROWS)
        # Unless the input example has shown that rows are independent, we compare with separate calls at first.
        self._merges_to_verify = 0 if rows_independent else MERGES_TO_VERIFY
        self._results_have_index = False

    def run(self, requests: list[ModelRequest]) -> None:
        """Set each request's result or error."""
        for group in self._groups(requests):
            parts = self._score_together(group) if len(group) > 1 else None
            if parts is not None and not self._merges_to_verify:
                for request, part in zip(group, parts):
                    request.result = part
                continue
            for request in group:
                try:
                    request.result = self._score(request.data, request.params)
                except Exception as error:
                    request.error = error
            if parts is not None:
                self._merges_to_verify -= 1
                if not all(map(_agrees, group, parts)):
                    self._turn_off("it changed an answer")

    def _turn_off(self, reason: str) -> None:
        print(f"mlflow-triton: merging is now off, because {reason}.", file=sys.stderr)
        self._max_rows = 0

    def _groups(self, requests: list[ModelRequest]) -> list[list[ModelRequest]]:
        if len(requests) == 1:
            return [requests]
        groups: list[list[ModelRequest]] = []
        open_groups: dict[Any, list[ModelRequest]] = {}
        free_rows: dict[Any, int] = {}
        for request in requests:
            size = rows.count(request.data) or 0
            key = self._merge_key(request) if 0 < size < self._max_rows else None
            if key is None or size > free_rows.get(key, 0):
                open_groups[key] = []
                free_rows[key] = self._max_rows
                groups.append(open_groups[key])
            open_groups[key].append(request)
            free_rows[key] -= size
        return groups

    def _merge_key(self, request: ModelRequest) -> Any:
        """What a request shares with those that it can be merged with, or None if it must run alone."""
        if not rows.is_plain(request.data) or (self._results_have_index and rows.has_own_index(request.data)):
            return None
        try:
            params = codec.dumps(request.params) if request.params else None
            key = (rows.structure(request.data), params)
            hash(key)
        except (TypeError, ValueError):  # a list as a label, or params that nest too deep to encode again
            return None
        return key

    def _score_together(self, group: list[ModelRequest]) -> list[Any] | None:
        """Each request's part of one merged call, or None if they must run apart."""
        inputs = [request.data for request in group]
        edges = [0, *itertools.accumulate(rows.count(data) or 0 for data in inputs)]
        try:
            joined = rows.join(inputs, keep_index=rows.has_own_index(inputs[0]))
            result = self._score(joined, copy.deepcopy(group[0].params))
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
