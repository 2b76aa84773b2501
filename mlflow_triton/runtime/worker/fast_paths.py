"""Calling a model around its library's checks, which for a few rows cost far more than its arithmetic.

A fast path is used only if it has given the model's own bits on generated rows. If it raises, the model itself answers.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable

import numpy as np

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
_LIBRARIES = ("sklearn.", "xgboost.", "lightgbm.")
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
    works_in_place = getattr(first, "copy", True) is False  # the model could then not take over after a failure
    if works_in_place or estimators.labels_output(first) or _is_users_code(first):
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


def _is_users_code(step: Any) -> bool:
    """Such a step may be slow or call a service, so it must not get our generated rows."""
    try:
        parts = [step, *step.get_params(deep=True).values()] if hasattr(step, "get_params") else [step]
    except Exception:
        return True
    runs = [part for part in parts if hasattr(part, "fit") or (callable(part) and type(part) not in (type, np.ufunc))]
    return not all(str(getattr(part, "__module__", "")).startswith(_LIBRARIES) for part in runs)


def _after_columns(score: Scorer, path: str, first: Any, later: list[Any]) -> Step | None:
    try:
        frames = samples.frames(score, path, ROWS_TO_COMPARE, column_transformers.categories(first))
        transform = column_transformers.transform(first, frames[0])
        inputs = [each for each in map(score.prepare, frames) if each is not None]
    except Exception:  # columns that it cannot follow, or another version of the library
        return None

    def start(prepared: Any) -> Any:
        return transform(score.data_of(prepared))

    if not _agrees(start, _on_data(score, first.transform), inputs):
        return None
    return _checked_chain(score, start, later, inputs)


def _checked_chain(score: Scorer, start: Step, steps: list[Any], inputs: list[Any]) -> Step | None:
    model, method = raw_model(score)
    own_from = next((position for position, step in enumerate(steps) if _is_users_code(step)), None)
    tables = _checked_transforms(start, steps[: -1 if own_from is None else own_from], inputs)
    if own_from is not None:  # if the user's code gets the same bits, the rest needs no check
        head = _chain(start, steps[:own_from], tables, "transform")
        if not _agrees(head, _on_data(score, model[: own_from - len(steps)].transform), inputs):
            return None
        return _chain(start, steps, tables + [{}] * (len(steps) - own_from), method)

    known = estimators.methods(steps[-1])
    # Under a version that computes otherwise, the last step's own method can still be spared the frame.
    unknown: Methods = {}
    for last in (known, unknown) if known else (unknown,):
        chain = _chain(start, steps, [*tables, last], method)
        if not _agrees(chain, _on_data(score, lambda data: score(data, None)), inputs):
            continue
        finest = next(iter(last), method)
        finer = _chain(start, steps, [*tables, last], finest)
        if finest == method or _agrees(finer, _on_data(score, getattr(model, finest)), inputs):
            return chain
    return None


def _checked_transforms(start: Step, steps: list[Any], inputs: list[Any]) -> list[Methods]:
    """Each is compared where it stands, since a later step, such as a tree, could hide a difference on these rows."""
    tables: list[Methods] = []
    for count, step in enumerate(steps, 1):
        table = estimators.methods(step)
        quick = _chain(start, steps[:count], [*tables, table], "transform")
        own = _chain(start, steps[:count], [*tables, {}], "transform")
        tables.append(table if table and _agrees(quick, own, inputs) else {})
    return tables


def _on_data(score: Scorer, method: Callable[[Any], Any]) -> Step:
    return lambda prepared: method(score.data_of(prepared))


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


def _agrees(candidate: Step, own: Step, inputs: list[Any]) -> bool:
    """Whether it gives the same bits wherever it answers, answers nothing that the model refuses, and answers some."""
    answered = False
    for prepared in inputs:
        try:
            got = candidate(prepared.copy())
        except Exception:
            continue
        try:
            expected = own(prepared.copy())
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
