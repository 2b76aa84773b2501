"""A program that tries whether an ONNX graph answers each row alone as it does among others.

It has a process of its own, because rows that a model was not made for can crash ONNX Runtime or fill the memory.
It is run by its path, and imports nothing of this package, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import json
import pickle
import sys
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np

MAX_MERGED_BYTES = 128 << 20
MAX_MERGED_ROWS = 1024
MIN_MERGED_ROWS = 4
TRIED_ROWS = 16
MAX_PROCESS_BYTES = 2 << 30
_TOLERANCES = {2: 5e-3, 4: 1e-4, 8: 1e-9}  # by a float's bytes: sums are rounded differently for each batch size
_WORDS = np.array(["0", "1", "2", "a", "b", "some more words"], object)

Tensors = dict[str, np.ndarray]


class Task(TypedDict):
    model: bytes
    """A graph whose outputs include each tensor that it computes from its inputs."""
    inputs: dict[str, tuple[np.dtype, tuple[int, ...]]]
    """The type of each input, and the shape of one of its rows."""
    outputs: list[str]
    """The outputs that callers get."""
    origins: dict[str, frozenset[str]]
    """For each of those tensors, the inputs whose values reach it."""
    example: Tensors | None


class Doubt(Exception):
    """The message completes "Dynamic batching is off, because ..."."""


class Trial:
    def __init__(self, task: Task) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        self.session = onnxruntime.InferenceSession(task["model"], options, ["CPUExecutionProvider"])
        self.task = task

    def merged_rows(self) -> int:
        """The rows that a merged batch may have. Raises Doubt unless the rows prove independent."""
        limit = MAX_MERGED_ROWS
        evidence = None
        for feed in _feeds(self.task):
            first = self._run(_take(feed, [0]))
            if first is None:
                continue
            limit = min(limit, _rows_that_fit([*first.values(), *_take(feed, [0]).values()]))
            tried = _take(feed, range(min(_count(feed), limit)))
            if self._compare(tried):
                evidence = tried
        if evidence is None:
            raise Doubt("no rows were found to which it gives different answers. Log an input example of several rows")
        self._check_full_batch(evidence, limit)
        self._check_row_counts(evidence)
        return limit

    def _run(self, feed: Tensors) -> Tensors | None:
        """Every tensor, or None if the graph refuses these rows."""
        try:
            arrays = self.session.run(None, feed)
        except Exception:
            return None
        return {output.name: array for output, array in zip(self.session.get_outputs(), arrays)}

    def _compare(self, feed: Tensors) -> bool:
        """Raises Doubt if the rows interact. Returns whether they tell anything, which equal answers do not."""
        together = self._run(feed)
        alone = [answer for row in range(_count(feed)) if (answer := self._run(_take(feed, [row])))]
        if (together is not None) != (len(alone) == _count(feed)):
            raise Doubt("whether it takes a row depends on the other rows")
        if together is None:
            return False
        for name, whole in together.items():
            parts = [answer[name] for answer in alone]
            if name in self.task["outputs"]:
                is_independent = _is_stack_of(whole, parts)
            else:  # a step can mix rows in a way that shows in the outputs only for rare values
                is_independent = not self.task["origins"][name] or _step_keeps_rows(whole, parts)
            if not is_independent:
                raise Doubt(f"a row's answer can depend on the other rows, through the tensor {name!r}")
        return any(_varies(together[name]) for name in self.task["outputs"])

    def _check_full_batch(self, feed: Tensors, limit: int) -> None:
        repeated = np.arange(limit) % _count(feed)
        few = self._run(feed)
        many = self._run(_take(feed, repeated))
        if not (few and many and all(_agree(many[name], few[name][repeated]) for name in self.task["outputs"])):
            raise Doubt("a row's answer depends on the number of rows")

    def _check_row_counts(self, feed: Tensors) -> None:
        """Under batching, Triton refuses a request whose inputs differ in their first dimension."""
        groups = {*self.task["origins"].values(), *(frozenset([name]) for name in feed)}
        for group in groups - {frozenset(), frozenset(feed)}:
            for inside, outside in ((1, 2), (2, 1)):
                uneven = {name: array[: inside if name in group else outside] for name, array in feed.items()}
                if self._run(uneven):
                    raise Doubt("it takes inputs with different numbers of rows, which Triton would then refuse")


def _feeds(task: Task) -> Iterator[Tensors]:
    """The example, generated rows of several ranges, and the example among generated rows."""
    random = np.random.default_rng(0)
    generated = [
        {name: _generate(random, *port, low, high) for name, port in task["inputs"].items()}
        for low, high in ((0, 2), (-3, 4), (1, 100))
    ]
    yield from generated
    if example := task["example"]:
        yield example
        # The example may hold the only integers and words that the graph takes.
        repeated = _take(example, np.arange(TRIED_ROWS) % _count(example))
        for name, array in repeated.items():
            if array.dtype.kind == "f":
                array[1::2] = generated[0][name][1::2]
        yield repeated


def _generate(random: np.random.Generator, dtype: np.dtype, row: tuple[int, ...], low: int, high: int) -> np.ndarray:
    shape = (TRIED_ROWS, *row)
    if dtype.kind == "O":
        return random.choice(_WORDS, shape)
    if dtype.kind == "f":
        return (low + (high - low) * random.random(shape, np.float32)).astype(dtype)
    return random.integers(0, 2 if dtype.kind == "b" else high, shape, dtype)


def _count(feed: Tensors) -> int:
    return len(next(iter(feed.values())))


def _take(feed: Tensors, rows: Any) -> Tensors:
    return {name: array[list(rows)] for name, array in feed.items()}


def _rows_that_fit(tensors_of_a_row: list[np.ndarray]) -> int:
    rows = MAX_MERGED_BYTES // sum(array.nbytes for array in tensors_of_a_row)
    if rows < MIN_MERGED_ROWS:
        raise Doubt(f"one row needs more than {MAX_MERGED_BYTES // MIN_MERGED_ROWS >> 20} MB of memory")
    return rows


def _step_keeps_rows(whole: np.ndarray, parts: list[np.ndarray]) -> bool:
    """Inside a graph, rows can lie along any dimension. Only the size is then compared."""
    if any(part.size * len(parts) != whole.size for part in parts):
        return False
    has_rows_first = whole.shape[:1] == (len(parts),) and parts[0].shape[:1] == (1,)
    return not has_rows_first or _is_stack_of(whole, parts)


def _is_stack_of(whole: np.ndarray, parts: list[np.ndarray]) -> bool:
    return all(part.shape == (1, *whole.shape[1:]) for part in parts) and _agree(whole, np.concatenate(parts))


def _agree(left: np.ndarray, right: np.ndarray) -> bool:
    if left.shape != right.shape or left.dtype.kind != "f":
        return np.array_equal(left, right)
    largest = float(np.abs(left[np.isfinite(left)]).max(initial=0))
    return np.allclose(left, right, rtol=0, atol=_TOLERANCES[left.itemsize] * largest, equal_nan=True)


def _varies(answers: np.ndarray) -> bool:
    if answers.dtype.kind == "f":
        answers = np.nan_to_num(answers)
    return bool((answers != answers[0]).any())


def main() -> None:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_PROCESS_BYTES, MAX_PROCESS_BYTES))
    try:
        print(json.dumps({"rows": Trial(pickle.load(sys.stdin.buffer)).merged_rows()}))
    except Doubt as doubt:
        print(json.dumps({"doubt": str(doubt)}))


if __name__ == "__main__":
    main()
