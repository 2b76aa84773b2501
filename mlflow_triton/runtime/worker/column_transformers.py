"""scikit-learn's ColumnTransformer without its bookkeeping, which takes longer than its transformers do."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import pandas as pd

from ..codec.frames import column_arrays
from . import estimators
from .estimators import Doubt

Part = Callable[[pd.DataFrame, "list[Any]"], Any]
"""One transformer's output, from the frame and the arrays of its columns."""

_AS_FLOAT64 = {np.dtype(name) for name in ("float64", "int64", "int32")}


def transform(step: Any, sample: pd.DataFrame) -> Callable[[pd.DataFrame], Any]:
    """Its `transform`, for frames with the columns and types of `sample`. Raises Doubt if there is none."""
    from scipy import sparse

    if step.transformer_weights or list(step.feature_names_in_) != list(sample.columns):
        raise Doubt
    parts = [_part(transformer, labels, sample) for transformer, labels in _transformers(step)]

    def stacked(frame: pd.DataFrame) -> Any:
        arrays = column_arrays(frame)
        blocks = [part(frame, arrays) for part in parts]
        if not step.sparse_output_:
            return np.hstack([block.toarray() if sparse.issparse(block) else block for block in blocks])
        return sparse.hstack([block if sparse.issparse(block) else np.asarray(block) for block in blocks]).tocsr()

    return stacked


def categories(step: Any) -> dict[Any, list[Any]]:
    """The values that its encoders know, by column."""
    known: dict[Any, list[Any]] = {}
    for transformer, labels in _transformers(step):
        encoder = estimators.steps_of(transformer)[-1]
        known.update(zip(labels, map(list, getattr(encoder, "categories_", ()))))
    return known


def _transformers(step: Any) -> list[tuple[Any, Any]]:
    """Each transformer that has an output, with its column's label or a list of labels."""

    def label(column: Any) -> str:
        if isinstance(column, str):
            return column
        if type(column) is bool or not isinstance(column, (int, np.integer)):  # a mask or a slice
            raise Doubt
        return step.feature_names_in_[column]

    found = []
    for _, transformer, columns in step.transformers_:
        labels = list(map(label, columns)) if pd.api.types.is_list_like(columns) else label(columns)
        if labels != [] and not (isinstance(transformer, str) and transformer == "drop"):
            found.append((transformer, labels))
    return found


def _part(transformer: Any, labels: Any, sample: pd.DataFrame) -> Part:
    if isinstance(transformer, str):  # "passthrough"
        return lambda frame, arrays: frame[labels]
    if isinstance(labels, list):
        positions = sample.columns.get_indexer(labels).tolist()
        stages = [estimators.methods(each).get("transform") for each in estimators.steps_of(transformer)]
        if all(stages) and set(sample.dtypes.iloc[positions]) <= _AS_FLOAT64:
            return _on_numbers(stages, positions)
        if estimators.name_of(transformer) == "sklearn.OneHotEncoder" and _is_plain_encoder(transformer):
            return _one_hot(transformer, positions)
    return lambda frame, arrays: transformer.transform(frame[labels])


def _on_numbers(stages: list[Any], positions: list[int]) -> Part:
    def part(frame: pd.DataFrame, arrays: list[Any]) -> np.ndarray:
        matrix = np.array([arrays[position] for position in positions], np.float64).T
        for stage in stages:
            matrix = stage(matrix)
        return matrix

    return part


def _is_plain_encoder(encoder: Any) -> bool:
    """Whether it has one column for each category, and they are text."""
    folds = encoder.drop is not None or encoder.min_frequency or encoder.max_categories
    return not (folds or estimators.labels_output(encoder)) and all(
        each.dtype == object for each in encoder.categories_
    )


def _one_hot(encoder: Any, positions: list[int]) -> Part:
    from scipy import sparse

    def key(value: Any) -> Any:
        return np.nan if isinstance(value, float) and np.isnan(value) else value  # a dict finds this NaN by identity

    tables = []
    width = 0
    for known in encoder.categories_:
        tables.append({key(value): width + place for place, value in enumerate(known)})
        width += len(known)

    def place_of(value: Any, table: dict[Any, int]) -> int:
        if type(value) is str:
            return table.get(value, -1)
        if key(value) is not np.nan or np.nan not in table:
            raise Doubt
        return table[np.nan]

    def part(frame: pd.DataFrame, arrays: list[Any]) -> Any:
        columns = [np.asarray(arrays[position], object) for position in positions]
        places = np.array([[place_of(value, table) for value in column] for column, table in zip(columns, tables)]).T
        is_known = places >= 0
        if encoder.handle_unknown != "ignore" and not is_known.all():
            raise Doubt
        ends = np.concatenate([[0], is_known.sum(axis=1).cumsum()])
        matrix = sparse.csr_matrix((np.ones(ends[-1], encoder.dtype), places[is_known], ends), (len(places), width))
        return matrix if encoder.sparse_output else matrix.toarray()

    return part
