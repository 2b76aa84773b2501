"""Comparing a converted model with the original, on the given rows and on generated ones."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd

from .. import recipes
from ..runtime import rows
from ..runtime.worker.scoring import Scorer
from . import Refused, agreement, flavors, samples
from .agreement import Reference
from .samples import Columns

ROWS_OF_A_KIND = 1000
FEWEST_ROWS_OF_A_KIND = 8
VALUES_OF_A_KIND = 1_000_000
NETWORK_BYTES_TIMES_ROWS = 100_000_000
ROWS_TRIED_ALONE = 50
TIE = 1e-6
_PROBES = {"missing": np.nan, "infinite": np.inf, "fractional": 0.5, "negative": -1}


class Compiled:
    """A converted model, called as the client and the server will call it."""

    def __init__(self, graph: Any, recipe: recipes.Recipe) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        self._recipe = recipe

    def __call__(self, data: Any) -> np.ndarray:
        arrays = recipes.feed(data, self._recipe)
        for name, array in arrays.items():
            if array.dtype == object and pd.isna(array).any():
                raise Refused(f"The column {name!r} has missing text, which ONNX cannot take.")
        (output,) = self._session.run(None, arrays)
        return np.asarray(recipes.result({self._recipe["result"]["output"]: output}, data, self._recipe))


class Proof:
    def __init__(
        self, score: Scorer, job: dict[str, Any], table: samples.Table, expected: np.ndarray, gives_labels: bool
    ) -> None:
        self._score, self._job, self._table, self._gives_labels = score, job, table, gives_labels
        first_dimension = job["inputs"][0]["shape"][0] if job["inputs"] else -1
        self._fixed_rows = max(first_dimension, 0)
        self.rows_of_a_kind = self._fixed_rows or self._affordable_rows(expected)
        self._ordinary = table.head(self._fixed_rows or 1)
        known = flavors.known_values(score.model, job["flavor"], list(table.columns))
        self._known = {label: values for label, values in known.items() if label in table.columns}
        self.refused = {kind: self._refusing(kind) for kind in _PROBES}
        """For each kind of number, the columns in which the compiled model must refuse it."""

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """Of the columns in which the original refuses any other value."""
        return {
            label: values
            for label, (values, is_strict) in self._known.items()
            if is_strict and (self._table.columns[label].dtype == object or _are_whole(values))
        }

    def _refusing(self, kind: str) -> list[Any]:
        def raises(labels: list[Any]) -> bool:
            changed = {label: samples.with_value(self._ordinary[label], _PROBES[kind]) for label in labels}
            return self._original(self._table.data({**self._ordinary, **changed})) is None

        labels, codes = self._table.numeric, []
        if kind in ("fractional", "negative"):
            if kind == "fractional":  # ONNX's encoders would cut the fraction off
                codes = [label for label in labels if label in self._known and _are_whole(self._known[label][0])]
            labels = [label for label in labels if label not in self._known]
        if not labels or not raises(labels):
            return codes
        return codes + [label for label in labels if len(labels) > samples.MAX_COLUMNS or raises([label])]

    def _original(self, data: Any) -> np.ndarray | None:
        try:
            return np.asarray(self._score(copy.deepcopy(data), None))
        except Exception:
            return None

    def given(self, data: Any, expected: np.ndarray) -> Reference:
        return Reference(data, expected, self._slack(expected, 1))

    def _slack(self, expected: np.ndarray, floor: float) -> np.ndarray:
        if self._gives_labels or expected.dtype.kind != "f":
            return np.zeros(expected.shape)
        size = np.abs(np.where(np.isfinite(expected), expected, 0)).astype(float)
        return self._job["tolerance"] * np.maximum(floor, size)

    def _generated(self, columns: Columns) -> Reference | None:
        """None if the original refuses these rows."""
        data = self._table.data(columns)
        expected = self._original(data)
        if expected is None:
            return None
        if self._gives_labels:
            return Reference(data, expected, np.where(self._near_ties(data, expected), np.inf, 0))
        # An answer near zero can be a sum of large terms, and keeps their rounding.
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0) if expected.dtype.kind == "f" else 0
        return Reference(data, expected, self._slack(expected, max(1, float(largest) / 10)))

    def _near_ties(self, data: Any, labels: np.ndarray) -> np.ndarray:
        """Where rounding picks the original's label. An exact tie has a rule, which the compiled model must keep."""
        model = flavors.raw_model(self._score.model)
        if labels.ndim > 1 or isinstance(data, dict) or not hasattr(model, "predict_proba"):
            return np.zeros(labels.shape, bool)
        ranked = np.sort(model.predict_proba(copy.deepcopy(data)), axis=1)
        lead = ranked[:, -1] - ranked[:, -2:][:, 0]
        return (lead > 0) & (lead <= TIE)

    def _affordable_rows(self, expected: np.ndarray) -> int:
        count = VALUES_OF_A_KIND // sum(values[:1].size for values in [*self._table.columns.values(), expected])
        if self._job["flavor"] == "pytorch":  # each row passes through every weight
            size = sum(path.stat().st_size for path in Path(self._job["model"]).glob("data/*"))
            count = min(count, NETWORK_BYTES_TIMES_ROWS // max(size, 1))
        return min(max(count, FEWEST_ROWS_OF_A_KIND), ROWS_OF_A_KIND)

    def on_generated_rows(self, compiled: Compiled) -> list[Reference]:
        """Raise if the answers differ. Returns what was compared, and may add to `refused`."""
        generate = samples.Generator(self._table, self.rows_of_a_kind, self._known, self.refused)
        # A network's rounding grows with its input, far more than its answers do.
        factors = (0, -1, 0.1, 10) if self._job["flavor"] == "pytorch" else (0, -1, 1e-3, 0.1, 10, 1e3)
        kinds = {
            "recombined": generate.recombined(),
            "nearby": generate.nearby(),
            "missing": generate.holding("missing", np.nan),
            "unseen": generate.unseen(),
            "scaled": generate.scaled(factors),
            "infinite": generate.holding("infinite", np.inf),
        }
        references = []
        for kind, columns in kinds.items():
            if columns is None:
                continue
            reference = self._generated(columns)
            row = self._first_wrong_row(compiled, columns, reference)
            if row is None:
                references += [reference] if reference else []
            elif kind == "infinite" or (kind == "missing" and _answers_nan(reference, row)):
                self.refused[kind] = self._table.numeric  # an error costs callers no real answer here
            else:
                raise self._refusal(compiled, _row(columns, row))
        return references

    def _first_wrong_row(self, compiled: Compiled, columns: Columns, reference: Reference | None) -> int | None:
        got = _answer(compiled, self._table.data(columns))
        if reference and got is not None:
            return next(iter(agreement.wrong_rows(got, reference)), None)
        count = rows.count(columns) or 0
        if count == 1 or self._fixed_rows:
            return None if reference is None and got is None else 0
        # One of the two raised, which says nothing about the other rows.
        for row in range(count if reference else min(count, ROWS_TRIED_ALONE)):
            if self._differs(compiled, _row(columns, row)):
                return row
        return 0 if reference else None

    def _differs(self, compiled: Compiled, row: Columns) -> bool:
        return self._first_wrong_row(compiled, row, self._generated(row)) is not None

    def _refusal(self, compiled: Compiled, row: Columns) -> Refused:
        """Name the columns at fault: those that cannot be set back to the first given row's values."""
        blamed = []
        for label in list(row)[: samples.MAX_COLUMNS]:
            simpler = {**row, label: self._ordinary[label][:1]}
            if self._differs(compiled, simpler):
                row = simpler
            else:
                blamed.append(label)
        data = self._table.data(row)
        got, expected = (
            "an error" if answer is None else str(answer[0].tolist() if answer.ndim > 1 else answer[0])[:200]
            for answer in (_answer(compiled, data), self._original(data))
        )
        values = " and ".join(f"column {label!r} is {repr(row[label].tolist()[0])[:80]}" for label in blamed[:5])
        return Refused(
            f"The answers differ on a generated row{f', where {values}' if values else ''}. "
            f"It gets {got} instead of {expected}, and tolerance={self._job['tolerance']:g}."
        )


def _answer(compiled: Compiled, data: Any) -> np.ndarray | None:
    try:
        return compiled(data)
    except Exception:
        return None


def _answers_nan(reference: Reference | None, row: int) -> bool:
    return reference is not None and bool(np.any(pd.isna(reference.expected[row])))


def _row(columns: Columns, row: int) -> Columns:
    return {label: values[row : row + 1] for label, values in columns.items()}


def _are_whole(values: list[Any]) -> bool:
    return all(not isinstance(value, str) and (pd.isna(value) or value == int(value)) for value in values)
