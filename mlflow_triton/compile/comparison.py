"""Comparing a converted model with the original, on the given rows and on generated ones."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Callable

import numpy as np
import onnxruntime
import pandas as pd

from ..runtime import DataError, recipes, rows
from ..runtime.worker.scoring import Scorer
from . import agreement, converters, samples
from .agreement import Reference
from .exchange import Refused, Task
from .samples import Columns

ROWS_PER_SAMPLE = 1000
FEWEST_ROWS_PER_SAMPLE = 8
VALUES_PER_SAMPLE = 1_000_000
NETWORK_BYTES_TIMES_ROWS = 100_000_000
ROWS_TRIED_ALONE = 50
TIE = 1e-6
_PROBES = {"missing": np.nan, "infinite": np.inf, "fractional": 0.5, "negative": -1}


class ConvertedModel:
    """A converted model, called as the client and the server will call it."""

    def __init__(self, graph: Any, recipe: recipes.Recipe) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        self._recipe = recipe

    def __call__(self, data: Any) -> np.ndarray:
        try:
            return np.asarray(recipes.run(self._session, data, self._recipe))
        except DataError as error:
            raise Refused(str(error)) from error


class Comparison:
    """What the original model answers and refuses, and whether a converted one does the same."""

    def __init__(
        self, score: Scorer, task: Task, table: samples.Table, expected: np.ndarray, gives_labels: bool
    ) -> None:
        self._score = score
        self._task = task
        self._gives_labels = gives_labels
        self.table = table
        self._fixed_rows = max(task["inputs"][0]["shape"][0], 0) if task["inputs"] else 0
        self.rows_per_sample = self._fixed_rows or self._affordable_rows(expected)
        self._ordinary = rows.cut(table.columns, 0, self._fixed_rows or 1)
        known = converters.known_values(score.model, task["flavor"], list(table.columns))
        self._known = {name: values for name, values in known.items() if name in table.columns}
        self.refused = {kind: self._columns_refusing(kind) for kind in _PROBES}
        """For each kind of number, the columns in which the compiled model must refuse it."""

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """The categories of each column in which the original refuses any other value."""
        return {
            name: known.values
            for name, known in self._known.items()
            if known.is_strict and (self.table.columns[name].dtype == object or _are_whole(known.values))
        }

    def _columns_refusing(self, kind: str) -> list[Any]:
        def raises(names: list[Any]) -> bool:
            changed = {name: samples.with_value(self._ordinary[name], _PROBES[kind]) for name in names}
            return self._original(self.table.data({**self._ordinary, **changed})) is None

        names = self.table.numeric
        encoded = []
        if kind == "fractional":  # ONNX's encoders would cut the fraction off
            encoded = [name for name in names if name in self._known and _are_whole(self._known[name].values)]
        if kind in ("fractional", "negative"):
            names = [name for name in names if name not in self._known]
        if not names or not raises(names):
            return encoded
        return encoded + [name for name in names if len(names) > samples.MAX_COLUMNS or raises([name])]

    def _original(self, data: Any) -> np.ndarray | None:
        return _or_none(self._score, copy.deepcopy(data), None)

    def slack(self, expected: np.ndarray, floor: float = 1) -> np.ndarray:
        """How far each answer may be off. The tolerance is relative for answers larger than `floor`."""
        if self._gives_labels or expected.dtype.kind != "f":
            return np.zeros(expected.shape)
        size = np.abs(np.where(np.isfinite(expected), expected, 0)).astype(float)
        return self._task["tolerance"] * np.maximum(floor, size)

    def _reference(self, columns: Columns) -> Reference | None:
        """What the original answers to generated rows, or None if it refuses them."""
        data = self.table.data(columns)
        expected = self._original(data)
        if expected is None:
            return None
        if self._gives_labels:
            return Reference(data, expected, np.where(self._near_ties(data, expected), np.inf, 0))
        # An answer near zero can be a sum of large terms, and keeps their rounding.
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0) if expected.dtype.kind == "f" else 0
        return Reference(data, expected, self.slack(expected, max(1, float(largest) / 10)))

    def _near_ties(self, data: Any, labels: np.ndarray) -> np.ndarray:
        """Where rounding picks the original's label. An exact tie has a rule, which the compiled model must keep."""
        model = converters.raw_model(self._score.model)
        if labels.ndim > 1 or isinstance(data, dict) or not hasattr(model, "predict_proba"):
            return np.zeros(labels.shape, bool)
        ranked = np.sort(model.predict_proba(copy.deepcopy(data)), axis=1)
        lead = np.ptp(ranked[:, -2:], axis=1)
        return (lead > 0) & (lead <= TIE)

    def _affordable_rows(self, expected: np.ndarray) -> int:
        count = VALUES_PER_SAMPLE // sum(values[:1].size for values in [*self.table.columns.values(), expected])
        if self._task["flavor"] == "pytorch":  # each row passes through every weight
            size = sum(path.stat().st_size for path in Path(self._task["model"]).glob("data/*"))
            count = min(count, NETWORK_BYTES_TIMES_ROWS // max(size, 1))
        return min(max(count, FEWEST_ROWS_PER_SAMPLE), ROWS_PER_SAMPLE)

    def on_generated_rows(self, converted: ConvertedModel) -> list[Reference]:
        """Raise if the answers differ. Returns what was compared, and may add to `refused`."""
        generate = samples.Generator(self.table, self.rows_per_sample, self._known, self.refused)
        # A network's rounding grows with its input, far more than its answers do.
        factors = (0, -1, 0.1, 10) if self._task["flavor"] == "pytorch" else (0, -1, 1e-3, 0.1, 10, 1e3)
        generated = {
            "recombined": generate.recombined(),
            "nearby": generate.nearby(),
            "missing": generate.containing("missing", np.nan),
            "unseen": generate.unseen(),
            "scaled": generate.scaled(factors),
            "infinite": generate.containing("infinite", np.inf),
        }
        references = []
        for kind, columns in generated.items():
            if columns is None:
                continue
            reference = self._reference(columns)
            row = self._first_wrong_row(converted, columns, reference)
            if row is None:
                if reference:
                    references.append(reference)
            elif kind == "infinite" or (kind == "missing" and _answers_nan(reference, row)):
                self.refused[kind] = self.table.numeric  # an error costs callers no real answer here
            else:
                raise self._refusal(converted, _row(columns, row))
        return references

    def _first_wrong_row(self, converted: ConvertedModel, columns: Columns, reference: Reference | None) -> int | None:
        got = _or_none(converted, self.table.data(columns))
        if reference and got is not None:
            return next(iter(agreement.wrong_rows(got, reference)), None)
        count = rows.count(columns) or 0
        if count == 1 or self._fixed_rows:
            return None if reference is None and got is None else 0
        # One of the two raised, which says nothing about the other rows.
        for row in range(count if reference else min(count, ROWS_TRIED_ALONE)):
            if self._differs(converted, _row(columns, row)):
                return row
        return 0 if reference else None

    def _differs(self, converted: ConvertedModel, row: Columns) -> bool:
        return self._first_wrong_row(converted, row, self._reference(row)) is not None

    def _refusal(self, converted: ConvertedModel, row: Columns) -> Refused:
        """Name the columns at fault: those that cannot be set back to the first given row's values."""
        blamed = []
        for name in list(row)[: samples.MAX_COLUMNS]:
            simpler = {**row, name: self._ordinary[name][:1]}
            if self._differs(converted, simpler):
                row = simpler
            else:
                blamed.append(name)
        data = self.table.data(row)
        got = _first_row_as_text(_or_none(converted, data))
        expected = _first_row_as_text(self._original(data))
        values = " and ".join(f"column {name!r} is {repr(row[name].tolist()[0])[:80]}" for name in blamed[:5])
        where = f", where {values}" if values else ""
        return Refused(
            f"The answers differ on a generated row{where}. "
            f"It gets {got} instead of {expected}, and tolerance={self._task['tolerance']:g}."
        )


def _or_none(model: Callable[..., Any], *arguments: Any) -> np.ndarray | None:
    """A model's answer, or None if it raises."""
    try:
        return np.asarray(model(*arguments))
    except Exception:
        return None


def _first_row_as_text(answer: np.ndarray | None) -> str:
    if answer is None:
        return "an error"
    return str(answer[0].tolist() if answer.ndim > 1 else answer[0])[:200]


def _answers_nan(reference: Reference | None, row: int) -> bool:
    return reference is not None and bool(np.any(pd.isna(reference.expected[row])))


def _row(columns: Columns, row: int) -> Columns:
    return rows.cut(columns, row, row + 1)


def _are_whole(values: list[Any]) -> bool:
    return all(not isinstance(value, str) and (pd.isna(value) or value == int(value)) for value in values)
