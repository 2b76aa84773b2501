"""Answering the requests of one dynamic batch with as few calls of the model as is safe."""

from __future__ import annotations

import copy
import itertools
import sys
from dataclasses import dataclass
from typing import Any, Callable

from .. import codec, rows

MERGE_UP_TO_ROWS = 4096  # beyond this, a call's fixed cost no longer matters
PROBATION = 3

Score = Callable[[Any, Any], Any]


@dataclass
class Job:
    data: Any = None
    params: Any = None
    result: Any = None
    error: Exception | None = None


class Merger:
    def __init__(self, score: Score, max_rows: int, proven: bool) -> None:
        self._score = score
        self._max_rows = min(max_rows, MERGE_UP_TO_ROWS)
        # With no input example to prove it on, the first merges are checked against separate calls.
        self._to_check = 0 if proven else PROBATION
        self._labels_results = False

    def run(self, jobs: list[Job]) -> None:
        """Set each job's result or error."""
        for group in self._groups(jobs):
            merged = self._together(group) if len(group) > 1 else None
            if merged is not None and not self._to_check:
                for job, result in zip(group, merged):
                    job.result = result
                continue
            for job in group:
                try:
                    job.result = self._score(job.data, job.params)
                except Exception as error:
                    job.error = error
            if merged is not None:
                self._to_check -= 1
                if not all(map(_agrees, group, merged)):
                    self._turn_off("it changed an answer")

    def _turn_off(self, reason: str) -> None:
        print(f"mlflow-triton: merging is now off, because {reason}.", file=sys.stderr)
        self._max_rows = 0

    def _groups(self, jobs: list[Job]) -> list[list[Job]]:
        if len(jobs) == 1:
            return [jobs]
        groups: list[list[Job]] = []
        filling: dict[Any, tuple[list[Job], int]] = {}
        for job in jobs:
            key, size = self._key(job)
            if key is None:
                groups.append([job])
                continue
            group, held = filling.get(key, ([], 0))
            if not group or held + size > self._max_rows:
                group, held = [], 0
                groups.append(group)
            group.append(job)
            filling[key] = group, held + size
        return groups

    def _key(self, job: Job) -> tuple[Any, int]:
        """What a job shares with those that it can join, or None if it runs alone; and its rows."""
        if not self._max_rows or not rows.is_plain(job.data):
            return None, 0
        size = rows.count(job.data)
        if not size or size >= self._max_rows or (self._labels_results and rows.has_own_index(job.data)):
            return None, 0
        try:
            key = rows.structure(job.data), codec.dumps(job.params) if job.params else None
            hash(key)
        except (TypeError, ValueError):  # a list as a label, or params that nest too deep to send again
            return None, 0
        return key, size

    def _together(self, group: list[Job]) -> list[Any] | None:
        """Each job's part of one merged call, or None if they must run apart."""
        edges = [0, *itertools.accumulate(rows.count(job.data) or 0 for job in group)]
        try:
            data = rows.join([job.data for job in group], keep_index=rows.has_own_index(group[0].data))
            result = self._score(data, copy.deepcopy(group[0].params))
        except Exception:
            return None  # apart, only the request at fault fails
        if rows.count(result) and not rows.is_plain(result):
            self._turn_off("the model's result holds more than rows")
            return None
        self._labels_results = rows.is_labelled(result)
        if rows.count(result) != edges[-1] or rows.has_own_index(result):
            return None
        if self._labels_results and any(rows.has_own_index(job.data) for job in group):
            return None
        return [rows.cut(result, start, stop) for start, stop in zip(edges, edges[1:])]


def _agrees(job: Job, part: Any) -> bool:
    try:
        return job.error is None and rows.agree(job.result, part)
    except Exception:  # the result's own __eq__
        return False
