"""Calling a model around its library's checks, which for a few rows cost far more than its arithmetic.

A fast path is used only if it has given the model's own bits on generated rows. If it raises, the model itself answers.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np

from . import estimators, samples
from .estimators import Methods, Step
from .scoring import Scorer

ROWS_TO_COMPARE = 48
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
    model, method = raw_model(score)
    if model is None or score.numbers is None:
        return None
    is_pipeline = estimators.name_of(model) == "sklearn.Pipeline"
    steps = [step for _, step in model.steps] if is_pipeline else [model]
    if not _starts_from_array(steps[0]):
        return None
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the odd values that we try
        matrices = samples.matrices(score, path, ROWS_TO_COMPARE)
        known = [_methods(step) for step in steps]
        # Under a version that computes otherwise, the steps' own methods can still be spared the frame.
        unknown: list[Methods] = [{}] * len(steps)
        for tables in (known, unknown) if any(known) else (unknown,):
            chain = functools.partial(_chain, steps, tables, score.numbers.is_frame)
            finest = next(iter(tables[-1]), method)
            if not agrees(chain(method), lambda data: score(data, None), score, matrices):
                continue
            if finest == method or agrees(chain(finest), getattr(model, finest), score, matrices):
                return chain(method)
    return None


def _starts_from_array(step: Any) -> bool:
    is_known = type(step).__module__ in _ARRAY_FIRST or estimators.name_of(step) in estimators.TABLE
    return is_known and not _labels_output(step)


def _labels_output(step: Any) -> bool:
    """Whether it gives the next step a frame, with labels that it takes from its input."""
    if not hasattr(step, "set_output"):
        return False
    import sklearn

    everywhere = sklearn.get_config().get("transform_output", "default") != "default"
    return everywhere or bool(getattr(step, "_sklearn_output_config", None))


def _methods(step: Any) -> Methods:
    build = estimators.TABLE.get(estimators.name_of(step))
    try:
        return build(step) if build and not _labels_output(step) else {}
    except Exception:  # another version of the library
        return {}


def _chain(steps: list[Any], tables: list[Methods], from_frame: bool, method: str) -> Step:
    """Each step by the table where it can be, and else by its own method."""
    names = ["transform"] * (len(steps) - 1) + [method]
    stages = [
        (table.get(name), step, name)
        for step, table, name in zip(steps, tables, names)
        if step is not None and not isinstance(step, str)  # "passthrough"
    ]
    # A frame's array lies column by column in memory, and BLAS rounds by layout.
    by_columns = from_frame and not estimators.name_of(steps[0]).startswith(_IGNORE_LAYOUT)

    def predict(data: Any) -> Any:
        if by_columns:
            data = np.asfortranarray(data)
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


def agrees(candidate: Step, own: Step, score: Scorer, matrices: list[np.ndarray]) -> bool:
    """Whether it gives the same bits wherever it answers, answers nothing that the model refuses, and answers some."""
    assert score.numbers is not None
    answered = False
    for matrix in matrices:
        try:
            got = candidate(matrix.copy())
        except Exception:
            continue
        try:
            expected = own(score.numbers.data(matrix.copy()))
        except Exception:
            return False
        if not _same_bits(got, expected):
            return False
        answered = True
    return answered


def _same_bits(got: Any, expected: Any) -> bool:
    if type(got) is not np.ndarray or type(expected) is not np.ndarray:
        return False
    if got.dtype != expected.dtype or got.shape != expected.shape:
        return False
    return got.tolist() == expected.tolist() if got.dtype.hasobject else got.tobytes() == expected.tobytes()
