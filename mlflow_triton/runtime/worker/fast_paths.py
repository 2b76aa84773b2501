"""When a model may be given a frame's array, which spares scikit-learn's checks of each column."""

from __future__ import annotations

import warnings
from typing import Any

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
)


def takes_array(model: Any, names: list[Any]) -> bool:
    """Whether a frame of floats with exactly these columns gives the same answer as its array."""
    if model.metadata.flavors["python_function"]["loader_module"] != "mlflow.sklearn":
        return False
    import sklearn

    first: Any = getattr(model._model_impl, "sklearn_model", None)  # MLflow 2.9 has no get_raw_model
    while type(first).__module__ == "sklearn.pipeline" and hasattr(first, "steps"):
        first = first.steps[0][1]
    if (
        type(first).__module__ not in _ARRAY_FIRST
        or list(getattr(first, "feature_names_in_", ())) != names
        or getattr(first, "_sklearn_output_config", None)  # it would label its output like its input
        or sklearn.get_config().get("transform_output", "default") != "default"
    ):
        return False
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    return True
