"""Rows to compare on, generated from the given ones: the kinds of row that a small example leaves out."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..runtime import recipes

MAX_COLUMNS = 500
"""More columns than this are not told apart: what one of them refuses, all refuse."""
WHOLE_TENSOR = "input"
UNSEEN_WORDS = ["unseen", "a", "I", "it's", "42", "Ünïcode", "ПРИВЕТ", "!?", " ", ""]

Columns = dict[Any, np.ndarray]


class KnownValues(NamedTuple):
    """The categories or words that a model knows in one column."""

    values: list[Any]
    is_strict: bool = False
    """Whether it raises on any other."""


class Table:
    """The given data as columns, whether it came as a frame or as a tensor."""

    def __init__(self, data: Any, inputs: list[recipes.InputRecipe]) -> None:
        first = inputs[0]
        self._is_frame = "columns" in first or "column" in first
        self._key = first.get("key")
        if self._is_frame:
            names = first.get("columns") or [entry["key"] for entry in inputs]
            self.columns = {name: _values(data[name]) for name in names}
            return
        array = np.asarray(data[self._key] if isinstance(data, dict) else data)
        if array.dtype == object:
            (array,) = recipes.feed(data, {"inputs": inputs}).values()
        by_column = array.ndim == 2 and array.shape[1] <= MAX_COLUMNS
        self.columns = dict(enumerate(array.T)) if by_column else {WHOLE_TENSOR: array}

    @property
    def numeric(self) -> list[Any]:
        return [name for name, values in self.columns.items() if values.dtype != object]

    def data(self, columns: Columns) -> Any:
        """Columns in the form of the given data."""
        if self._is_frame:
            return pd.DataFrame(columns)
        array = columns[WHOLE_TENSOR] if WHOLE_TENSOR in columns else np.stack(list(columns.values()), axis=1)
        return array if self._key is None else {self._key: array}


def _values(column: pd.Series) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(object)
    needs_floats = column.hasnans and column.dtype.kind != "f"
    return column.to_numpy(float, na_value=np.nan) if needs_floats else column.to_numpy()


def with_value(values: np.ndarray, value: float, where: Any = True) -> np.ndarray:
    """Floats keep their type. Integers become floats, as they do in a frame."""
    return np.where(where, value, values).astype(values.dtype if values.dtype.kind == "f" else float)


class Generator:
    """Each method gives one sample of rows, and none holds a value that the model refuses."""

    def __init__(self, table: Table, count: int, known: dict[Any, KnownValues], refused: dict[str, list[Any]]) -> None:
        self._table = table
        self._count = count
        self._known = known
        self._refused = {kind: set(names) for kind, names in refused.items()}
        self._random = np.random.default_rng(0)
        # Wide rows change in a few columns each, so that most of a row stays ordinary.
        self._share = min(0.3, 5 / sum(values[:1].size for values in table.columns.values()))

    def recombined(self) -> Columns:
        return {name: self._draw(name) for name in self._table.columns}

    def nearby(self) -> Columns:
        columns = self.recombined()
        for name in self._quantities():
            given = self._table.columns[name].astype(float)
            given = given[np.isfinite(given)]
            spread = (given.std() or abs(given[0]) or 1) if given.size else 1
            moved = columns[name] + 2 * spread * self._random.standard_normal(columns[name].shape)
            # Real numbers have few digits, so they land exactly on the splits that they made in training.
            rounded = moved.round(1 - int(np.floor(np.log10(spread))))
            columns[name] = self._fitted(name, np.where(self._random.random(moved.shape) < 0.5, rounded, moved))
        return columns

    def scaled(self, factors: tuple[float, ...]) -> Columns:
        columns = self.nearby()
        for name in self._quantities():
            values = columns[name]
            factor = np.where(self._some(values), self._random.choice(factors, values.shape), 1)
            with np.errstate(invalid="ignore"):
                columns[name] = self._fitted(name, np.where(np.isfinite(values), values * factor, values))
        return columns

    def containing(self, kind: str, value: float) -> Columns | None:
        names = [name for name in self._table.numeric if name not in self._refused[kind]]
        columns = self.nearby()
        for name in names:
            columns[name] = with_value(columns[name], value, self._some(columns[name]))
        return columns if names else None

    def unseen(self) -> Columns | None:
        columns = self.nearby()
        changed = False
        for name, values in columns.items():
            known, is_strict = self._known.get(name, KnownValues([]))
            if values.dtype == object and not is_strict:
                columns[name] = np.where(self._random.random(len(values)) < 0.5, self._texts(name), values)
            elif known and not is_strict and values.dtype.kind != "b":
                columns[name] = self._fitted(name, values + self._random.integers(0, 2 * len(known), len(values)))
            changed = changed or columns[name] is not values
        return columns if changed else None

    def _quantities(self) -> list[Any]:
        """The columns whose numbers measure something, and are no categories."""
        columns = self._table.columns
        return [name for name in self._table.numeric if name not in self._known and columns[name].dtype != bool]

    def _some(self, values: np.ndarray) -> np.ndarray:
        return self._random.random(values.shape) < self._share

    def _draw(self, name: Any) -> np.ndarray:
        """Values of the column, and categories that the model knows and the example lacks."""
        given = self._table.columns[name]
        positions = self._random.integers(len(given), size=(self._count, *given.shape[1:]))
        drawn = np.take_along_axis(given, positions, axis=0)
        known = [value for value in self._known.get(name, KnownValues([])).values if not pd.isna(value)]
        if not known:
            return drawn
        others = self._random.choice(np.array(known, given.dtype), self._count)
        return np.where(self._random.random(self._count) < 0.5, others, drawn)

    def _texts(self, name: Any) -> np.ndarray:
        words = [word for text in self._draw(name) for word in str(text).split()[:50]]
        words += UNSEEN_WORDS * (1 + len(words) // 40)
        texts = []
        for _ in range(self._count):
            positions = self._random.integers(len(words), size=self._random.integers(9))
            text = " ".join(words[position] for position in positions)
            texts.append(text.upper() if self._random.random() < 0.2 else text)
        return np.array(texts, object)

    def _fitted(self, name: Any, values: np.ndarray) -> np.ndarray:
        """Numbers that the column can hold."""
        dtype = self._table.columns[name].dtype
        if name in self._refused["negative"]:
            values = np.abs(values)
        if name in self._refused["fractional"] or dtype.kind != "f":
            values = values.round()
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        # The largest 64-bit integer rounds up as a float, and would overflow.
        return values.clip(float(limits.min), np.nextafter(float(limits.max), 0)).astype(dtype)
