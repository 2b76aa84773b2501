"""Calling a model around its library's checks, which for a few rows cost far more than its arithmetic.

A fast path is used only if it has given the model's own bits on generated rows. If it raises, the model itself answers.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable

import numpy as np
import pandas as pd

from . import column_transformers, estimators, samples
from .estimators import Methods, Step
from .scoring import Scorer

ROWS_TO_COMPARE = 48
SINGLE_ROWS_TO_COMPARE = 12
_RAW_MODELS = {"mlflow.sklearn": "sklearn_model", "mlflow.xgboost": "xgb_model", "mlflow.lightgbm": "lgb_model"}
# These turn a frame into its array before anything else. Subclasses and meta-estimators may not.
_ARRAY_FIRST = (
    "sklearn.preprocessing._data",
    "sklearn.linear_model._base",
    "sklearn.linear_model._coordinate_descent",
    "sklearn.linear_model._logistic",
    "sklearn.linear_model._ridge",
    "sklearn.ensemble._forest",
    "sklearn.tree._classes",
    "sklearn.decomposition._pca",
    "sklearn.impute._base",
    "lightgbm.sklearn",
    "lightgbm.basic",
)
_IGNORE_LAYOUT = ("xgboost.", "lightgbm.", "sklearn.RandomForest", "sklearn.ExtraTrees")


def raw_model(score: Scorer) -> tuple[Any, str]:
    """The library's own object, or None for other flavors, and the name of the method that pyfunc calls."""
    flavor = score.model.metadata.flavors["python_function"]
    attribute = _RAW_MODELS.get(flavor["loader_module"], "")  # MLflow 2.9 has no get_raw_model
    return getattr(score.model._model_impl, attribute, None), flavor.get("predict_fn", "predict")


def checked(score: Scorer, path: str) -> Step | None:
    """The fast path of this model, if it has one that passes. It takes what `score.prepare` gives."""
    model, _ = raw_model(score)
    if model is None:
        return None
    first, *later = steps = estimators.steps_of(model)
    if estimators.labels_output(first):
        return None
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the odd values that we try
        if estimators.name_of(first) == "sklearn.ColumnTransformer" and later:
            return _after_columns(score, path, first, later)
        if score.numbers is None or not _starts_from_array(first):
            return None
        # A frame's array lies column by column in memory, and BLAS rounds by layout.
        by_columns = score.numbers.is_frame and not estimators.name_of(first).startswith(_IGNORE_LAYOUT)
        start: Step = np.asfortranarray if by_columns else np.asarray
        matrices = samples.matrices(score, path, ROWS_TO_COMPARE)
        single_rows = list(matrices[0][:SINGLE_ROWS_TO_COMPARE, None])  # these can take another way than many do
        return _checked_chain(score, start, steps, matrices + single_rows)


def _starts_from_array(step: Any) -> bool:
    return type(step).__module__ in _ARRAY_FIRST or estimators.name_of(step) in estimators.TABLE


def _after_columns(score: Scorer, path: str, first: Any, later: list[Any]) -> Step | None:
    try:
        frames = samples.frames(score, path, ROWS_TO_COMPARE, column_transformers.categories(first))
        transform = column_transformers.transform(first, frames[0])
    except Exception:  # columns that it cannot follow, or another version of the library
        return None

    def start(prepared: Any) -> Any:
        return transform(score.data_of(prepared))

    inputs = [each for each in map(score.prepare, frames) if each is not None]
    # A later step, such as a tree, could hide a difference on these rows.
    return _checked_chain(score, start, later, inputs) if _agrees(start, first.transform, score, inputs) else None


def _checked_chain(score: Scorer, start: Step, steps: list[Any], inputs: list[Any]) -> Step | None:
    model, method = raw_model(score)
    known = [estimators.methods(step) for step in steps]
    # Under a version that computes otherwise, the steps' own methods can still be spared the frame.
    unknown: list[Methods] = [{}] * len(steps)
    for tables in (known, unknown) if any(known) else (unknown,):
        chain = _chain(start, steps, tables, method)
        if not _agrees(chain, lambda data: score(data, None), score, inputs):
            continue
        finest = next(iter(tables[-1]), method)
        if finest == method or _agrees(_chain(start, steps, tables, finest), getattr(model, finest), score, inputs):
            return chain
    return None


def _chain(start: Step, steps: list[Any], tables: list[Methods], method: str) -> Step:
    """Each step by the table where it can be, and else by its own method."""
    names = ["transform"] * (len(steps) - 1) + [method]
    stages = [
        (table.get(name), step, name)
        for step, table, name in zip(steps, tables, names)
        if step is not None and not isinstance(step, str)  # "passthrough"
    ]

    def predict(data: Any) -> Any:
        data = start(data)
        for quick, step, name in stages:
            if quick and type(data) is np.ndarray and data.dtype.char in "df" and data.ndim == 2:
                try:
                    data = quick(data)
                    continue
                except estimators.Doubt:
                    pass
            data = getattr(step, name)(data)
        return data

    return predict


def _agrees(candidate: Step, own: Callable[[pd.DataFrame], Any], score: Scorer, inputs: list[Any]) -> bool:
    """Whether it gives the same bits wherever it answers, answers nothing that the model refuses, and answers some."""
    answered = False
    for prepared in inputs:
        try:
            got = candidate(prepared.copy())
        except Exception:
            continue
        try:
            expected = own(score.data_of(prepared.copy()))
        except Exception:
            return False
        if not _same_bits(got, expected):
            return False
        answered = True
    return answered


def _same_bits(got: Any, expected: Any) -> bool:
    if type(got) is not type(expected) or getattr(got, "shape", None) != getattr(expected, "shape", None):
        return False
    if getattr(got, "format", None) == "csr":
        return all(_same_bits(getattr(got, part), getattr(expected, part)) for part in ("data", "indices", "indptr"))
    if type(got) is not np.ndarray or got.dtype != expected.dtype:
        return False
    return got.tolist() == expected.tolist() if got.dtype.hasobject else got.tobytes() == expected.tobytes()
