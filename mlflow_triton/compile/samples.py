"""Rows to compare on, generated from the given ones: the kinds of row that a small example leaves out."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .. import recipes

MAX_COLUMNS = 500
"""More columns than this are not told apart: what one of them refuses, all refuse."""
WHOLE_TENSOR = "input"
UNSEEN_WORDS = ["unseen", "a", "I", "it's", "42", "Ünïcode", "ПРИВЕТ", "!?", " ", ""]

Columns = dict[Any, np.ndarray]


class Table:
    """The given data as columns, whether it came as a frame or as a tensor."""

    def __init__(self, data: Any, inputs: list[dict[str, Any]]) -> None:
        first = inputs[0]
        self._is_frame = "columns" in first or "column" in first
        self._key = first.get("key")
        if self._is_frame:
            labels = first.get("columns") or [entry["key"] for entry in inputs]
            self.columns = {label: _values(data[label]) for label in labels}
            return
        array = np.asarray(data[self._key] if isinstance(data, dict) else data)
        if array.dtype == object:
            (array,) = recipes.feed(data, {"inputs": inputs}).values()
        by_column = array.ndim == 2 and array.shape[1] <= MAX_COLUMNS
        self.columns = dict(enumerate(array.T)) if by_column else {WHOLE_TENSOR: array}

    @property
    def numeric(self) -> list[Any]:
        return [label for label, values in self.columns.items() if values.dtype != object]

    def head(self, count: int) -> Columns:
        return {label: values[:count] for label, values in self.columns.items()}

    def data(self, columns: Columns) -> Any:
        """Columns in the form of the given data."""
        if self._is_frame:
            return pd.DataFrame(columns)
        array = columns[WHOLE_TENSOR] if WHOLE_TENSOR in columns else np.stack(list(columns.values()), axis=1)
        return array if self._key is None else {self._key: array}


def _values(column: pd.Series) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(object)
    return column.to_numpy(float, na_value=np.nan) if column.hasnans and column.dtype.kind != "f" else column.to_numpy()


def with_value(values: np.ndarray, value: float, where: Any = True) -> np.ndarray:
    """Floats keep their type. Integers become floats, as they do in a frame."""
    return np.where(where, value, values).astype(values.dtype if values.dtype.kind == "f" else float)


class Generator:
    """Each method gives one kind of rows, and none holds a value that the model refuses."""

    def __init__(
        self, table: Table, count: int, known: dict[Any, tuple[list[Any], bool]], refused: dict[str, list[Any]]
    ) -> None:
        self._table, self._count, self._known = table, count, known
        self._refused = {kind: set(labels) for kind, labels in refused.items()}
        self._random = np.random.default_rng(0)
        # Wide rows change in a few columns each, so that most of a row stays ordinary.
        self._share = min(0.3, 5 / sum(values[:1].size for values in table.columns.values()))

    def recombined(self) -> Columns:
        return {label: self._draw(label) for label in self._table.columns}

    def nearby(self) -> Columns:
        columns = self.recombined()
        for label in self._quantities():
            given = self._table.columns[label].astype(float)
            given = given[np.isfinite(given)]
            spread = (given.std() or abs(given[0]) or 1) if given.size else 1
            moved = columns[label] + 2 * spread * self._random.standard_normal(columns[label].shape)
            # Real numbers have few digits, so they land exactly on the splits that they made in training.
            rounded = moved.round(1 - int(np.floor(np.log10(spread))))
            columns[label] = self._fitted(label, np.where(self._random.random(moved.shape) < 0.5, rounded, moved))
        return columns

    def scaled(self, factors: tuple[float, ...]) -> Columns:
        columns = self.nearby()
        for label in self._quantities():
            values = columns[label]
            factor = np.where(self._some(values), self._random.choice(factors, values.shape), 1)
            with np.errstate(invalid="ignore"):
                columns[label] = self._fitted(label, np.where(np.isfinite(values), values * factor, values))
        return columns

    def holding(self, kind: str, value: float) -> Columns | None:
        labels = [label for label in self._table.numeric if label not in self._refused[kind]]
        columns = self.nearby()
        for label in labels:
            columns[label] = with_value(columns[label], value, self._some(columns[label]))
        return columns if labels else None

    def unseen(self) -> Columns | None:
        columns, changed = self.nearby(), False
        for label, values in columns.items():
            known, is_strict = self._known.get(label, ([], False))
            if values.dtype == object and not is_strict:
                columns[label] = np.where(self._random.random(len(values)) < 0.5, self._texts(label), values)
            elif known and not is_strict and values.dtype.kind != "b":
                columns[label] = self._fitted(label, values + self._random.integers(0, 2 * len(known), len(values)))
            changed = changed or columns[label] is not values
        return columns if changed else None

    def _quantities(self) -> list[Any]:
        columns = self._table.columns
        return [label for label in self._table.numeric if label not in self._known and columns[label].dtype != bool]

    def _some(self, values: np.ndarray) -> np.ndarray:
        return self._random.random(values.shape) < self._share

    def _draw(self, label: Any) -> np.ndarray:
        """Values of the column, and categories that the model knows and the example lacks."""
        given = self._table.columns[label]
        places = self._random.integers(len(given), size=(self._count, *given.shape[1:]))
        drawn = np.take_along_axis(given, places, axis=0)
        known = [value for value in self._known.get(label, ([], False))[0] if not pd.isna(value)]
        if not known:
            return drawn
        others = self._random.choice(np.array(known, given.dtype), self._count)
        return np.where(self._random.random(self._count) < 0.5, others, drawn)

    def _texts(self, label: Any) -> np.ndarray:
        words = [word for text in self._draw(label) for word in str(text).split()[:50]]
        words += UNSEEN_WORDS * (1 + len(words) // 40)
        texts = []
        for _ in range(self._count):
            text = " ".join(words[place] for place in self._random.integers(len(words), size=self._random.integers(9)))
            texts.append(text.upper() if self._random.random() < 0.2 else text)
        return np.array(texts, object)

    def _fitted(self, label: Any, values: np.ndarray) -> np.ndarray:
        """Numbers that the column can hold."""
        dtype = self._table.columns[label].dtype
        if label in self._refused["negative"]:
            values = np.abs(values)
        if label in self._refused["fractional"] or dtype.kind != "f":
            values = values.round()
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        # The largest 64-bit integer rounds up as a float, and would overflow.
        return values.clip(float(limits.min), np.nextafter(float(limits.max), 0)).astype(dtype)
