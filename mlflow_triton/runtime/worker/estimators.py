"""The table of estimators whose answer we can compute without their library's checks.

Each function takes a fitted estimator, reads only its public attributes, and gives a function for each of its methods.
Those take a matrix of floats of the right width, and do the library's own arithmetic in the library's own order. They
raise Doubt at any value that the library might refuse or treat specially.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from . import boosted_trees

Step = Callable[[np.ndarray], Any]
Methods = dict[str, Step]
"""The first method has the finest answer, so it is the best one to compare."""

LARGEST = 3e38  # trees compute in float32
FEW_ROWS = 64
"""Up to here, waking a pool of threads costs more than it saves."""


class Doubt(Exception):
    """The model itself must answer."""


def finite(matrix: np.ndarray) -> np.ndarray:
    if not (np.maximum.reduce(matrix, None) < LARGEST and np.minimum.reduce(matrix, None) > -LARGEST):
        raise Doubt
    return matrix


def finite_or_missing(matrix: np.ndarray) -> np.ndarray:
    if np.fmax.reduce(matrix, None) > LARGEST or np.fmin.reduce(matrix, None) < -LARGEST:
        raise Doubt
    return matrix


def _standard_scaler(scaler: Any) -> Methods:
    def transform(matrix: np.ndarray) -> np.ndarray:
        finite_or_missing(matrix)
        matrix = matrix - scaler.mean_.astype(matrix.dtype, copy=False) if scaler.with_mean else matrix.copy("K")
        if scaler.with_std:
            matrix /= scaler.scale_.astype(matrix.dtype, copy=False)
        return matrix

    return {"transform": transform}


def _min_max_scaler(scaler: Any) -> Methods:
    def transform(matrix: np.ndarray) -> np.ndarray:
        matrix = finite_or_missing(matrix).copy("K")
        matrix *= scaler.scale_
        matrix += scaler.min_
        return matrix

    return {} if scaler.clip else {"transform": transform}


def _simple_imputer(imputer: Any) -> Methods:
    def transform(matrix: np.ndarray) -> np.ndarray:
        matrix = finite_or_missing(matrix).copy("K")
        np.copyto(matrix, imputer.statistics_, where=np.isnan(matrix))
        return matrix

    fills_gaps = np.isnan(imputer.missing_values) and np.isfinite(imputer.statistics_).all()
    return {"transform": transform} if fills_gaps and not imputer.add_indicator else {}


def _linear_regression(model: Any) -> Methods:
    return {"predict": lambda matrix: finite(matrix) @ model.coef_.T + model.intercept_}


def _logistic_regression(model: Any) -> Methods:
    from scipy.special import expit

    def scores(matrix: np.ndarray) -> np.ndarray:
        values = finite(matrix) @ model.coef_.T + model.intercept_
        return values.reshape(-1) if is_binary else values

    def labels(matrix: np.ndarray) -> np.ndarray:
        return model.classes_.take((scores(matrix) > 0).astype(np.intp) if is_binary else scores(matrix).argmax(1))

    def chances(matrix: np.ndarray) -> np.ndarray:
        if is_binary:
            return _both_classes(expit(scores(matrix)))
        values = scores(matrix)
        values = np.exp(values - values.max(1)[:, None])
        return values / values.sum(1)[:, None]

    is_binary = len(model.coef_) == 1
    return {"decision_function": scores, "predict": labels, "predict_proba": chances}


def _forest(forest: Any) -> Methods:
    trees = [tree.tree_.predict for tree in forest.estimators_]

    def mean(matrix: np.ndarray) -> np.ndarray:
        if len(matrix) > FEW_ROWS and forest.n_jobs not in (None, 1):
            raise Doubt
        matrix = np.ascontiguousarray(finite(matrix), np.float32)
        total = trees[0](matrix) + 0.0  # the library starts from zero, which turns -0.0 into 0.0
        for predict in trees[1:]:
            total += predict(matrix)
        return total / len(trees)

    if forest.n_outputs_ != 1:
        return {}
    if hasattr(forest, "classes_"):
        return {"predict_proba": mean, "predict": lambda matrix: forest.classes_.take(mean(matrix).argmax(1))}
    return {"predict": lambda matrix: mean(matrix).reshape(-1)}


def xgboost_trees(model: Any) -> Any:
    """The booster that a model predicts with. After early stopping, only an estimator leaves later trees out."""
    if not hasattr(model, "get_booster"):
        return model
    best = getattr(model, "best_iteration", None)
    return model.get_booster() if best is None else model.get_booster()[: best + 1]


def xgboost_methods(model: Any, values: Step) -> Methods:
    """An XGBoost model's methods, from a function that gives what its booster gives."""

    def chances(matrix: np.ndarray) -> np.ndarray:
        found = values(matrix)
        return _both_classes(found) if found.ndim == 1 else found

    def labels(matrix: np.ndarray) -> np.ndarray:
        found = values(matrix)
        return (found > 0.5).astype(np.int_) if found.ndim == 1 else found.argmax(1)

    return {"predict_proba": chances, "predict": labels} if hasattr(model, "n_classes_") else {"predict": values}


def _xgboost(model: Any) -> Methods:
    threaded = xgboost_trees(model)
    single = threaded.copy()
    single.set_param({"nthread": 1})
    missing = getattr(model, "missing", np.nan)
    try:
        trees = boosted_trees.Trees(single) if np.isnan(missing) else None
    except (ValueError, KeyError):
        trees = None

    def values(matrix: np.ndarray) -> np.ndarray:
        if trees and len(matrix) <= trees.max_rows and np.abs(matrix).max() < LARGEST:  # which a NaN is not
            found = trees.predict(matrix)
            if found is not None:
                return found
        booster = single if len(matrix) <= FEW_ROWS else threaded
        return booster.inplace_predict(finite_or_missing(matrix), missing=missing, validate_features=False)

    return xgboost_methods(model, values)


def _lightgbm(model: Any) -> Methods:
    booster = getattr(model, "booster_", model)

    def values(matrix: np.ndarray) -> np.ndarray:
        if len(matrix) > FEW_ROWS:
            raise Doubt
        return booster.predict(finite_or_missing(matrix), num_threads=1)

    def chances(matrix: np.ndarray) -> np.ndarray:
        found = values(matrix)
        return _both_classes(found) if found.ndim == 1 else found

    if not hasattr(model, "classes_"):
        return {"predict": values}
    return {"predict_proba": chances, "predict": lambda matrix: model.classes_.take(chances(matrix).argmax(1))}


def _both_classes(chance: np.ndarray) -> np.ndarray:
    return np.stack([1 - chance, chance], axis=1)


TABLE: dict[str, Callable[[Any], Methods]] = {
    "sklearn.StandardScaler": _standard_scaler,
    "sklearn.MinMaxScaler": _min_max_scaler,
    "sklearn.SimpleImputer": _simple_imputer,
    "sklearn.LinearRegression": _linear_regression,
    "sklearn.Ridge": _linear_regression,
    "sklearn.Lasso": _linear_regression,
    "sklearn.ElasticNet": _linear_regression,
    "sklearn.LogisticRegression": _logistic_regression,
    "sklearn.RandomForestClassifier": _forest,
    "sklearn.RandomForestRegressor": _forest,
    "sklearn.ExtraTreesClassifier": _forest,
    "sklearn.ExtraTreesRegressor": _forest,
    "xgboost.XGBClassifier": _xgboost,
    "xgboost.XGBRegressor": _xgboost,
    "xgboost.Booster": _xgboost,
    "lightgbm.LGBMClassifier": _lightgbm,
    "lightgbm.LGBMRegressor": _lightgbm,
    "lightgbm.Booster": _lightgbm,
}


def name_of(estimator: Any) -> str:
    """Its key in the table. A subclass has another, since it may compute otherwise."""
    return f"{type(estimator).__module__.partition('.')[0]}.{type(estimator).__name__}"


def methods(estimator: Any) -> Methods:
    """Its methods by the table, or none."""
    build = TABLE.get(name_of(estimator))
    try:
        return build(estimator) if build and not labels_output(estimator) else {}
    except Exception:  # another version of the library
        return {}


def steps_of(model: Any) -> list[Any]:
    return [step for _, step in model.steps] if name_of(model) == "sklearn.Pipeline" else [model]


def labels_output(step: Any) -> bool:
    """Whether it gives the next step a frame, with labels that it takes from its input."""
    if not hasattr(step, "set_output"):
        return False
    import sklearn

    everywhere = sklearn.get_config().get("transform_output", "default") != "default"
    return everywhere or bool(getattr(step, "_sklearn_output_config", None))
