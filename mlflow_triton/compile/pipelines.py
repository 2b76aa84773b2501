"""scikit-learn models and pipelines, converted so that each step computes what it computes in Python."""

from __future__ import annotations

import copy
import sys
from typing import Any

import numpy as np
import skl2onnx
from onnx import TensorProto, helper
from skl2onnx.common import shape_calculator
from skl2onnx.operator_converters.imputer_op import convert_sklearn_imputer
from skl2onnx.sklapi import CastTransformer
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Binarizer, KBinsDiscretizer, MaxAbsScaler, RobustScaler, StandardScaler

from . import trees
from .nodes import Nodes, element_type
from .samples import KnownValues

_TREES = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor, tree.ExtraTreeClassifier, tree.ExtraTreeRegressor)
_FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_FLOAT32_ONLY = (
    ensemble.GradientBoostingClassifier,
    ensemble.GradientBoostingRegressor,
    ensemble.HistGradientBoostingClassifier,
    ensemble.HistGradientBoostingRegressor,
    ensemble.IsolationForest,
)
_DEFAULT_TOKENS = CountVectorizer().token_pattern
_TEXT_LOCALE = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"


def convert(model: Any, types: list[tuple[str, Any]], opsets: dict[str, int], doubles: bool) -> Any:
    steps = _steps(model)
    if len(types) == 1:
        steps[0] = _by_position(steps[0])
    last = steps[-1]
    library = type(last).__module__.partition(".")[0]
    if library in ("xgboost", "lightgbm"):
        _register_boosted_trees(last, library)
    converters = {SimpleImputer: _imputer, Binarizer: _binarizer, KBinsDiscretizer: _bins}
    converters.update(dict.fromkeys(_TREES + _FORESTS, trees.forest))
    chain = []
    for step in steps[:-1]:
        chain.append(step)
        if doubles and any(hasattr(step, fitted) for fitted in ("transformers_", "categories_", "bin_edges_")):
            chain.append(CastTransformer(dtype=np.float64))  # encoders give float32 in ONNX
    if library in ("xgboost", "lightgbm") or isinstance(last, _FLOAT32_ONLY):
        chain.append(CastTransformer(dtype=np.float32))  # their converters take nothing else
    whole = Pipeline([(f"step{number}", step) for number, step in enumerate([*chain, last])])
    options = {id(step): _options(step) for step in _all_steps(whole) if _options(step)}
    if is_classifier(last):
        options[id(last)] = {"zipmap": False}
    graph = skl2onnx.convert_sklearn(
        whole, initial_types=types, target_opset=opsets, options=options, custom_conversion_functions=converters
    )
    splits = trees.splits_in_doubles(last)
    if splits:
        trees.restore_splits(graph, splits)
    if library == "xgboost" and len(steps) > 1 and _gives_sparse(steps[-2]):
        trees.take_zero_as_missing(graph)
    return graph


def _gives_sparse(step: Any) -> bool:
    return bool(getattr(step, "sparse_output_", getattr(step, "sparse_output", False)))


def _steps(model: Any) -> list[Any]:
    """What the data passes through, in order."""
    if hasattr(model, "best_estimator_"):
        return _steps(model.best_estimator_)
    if isinstance(model, Pipeline):
        return [inner for _, step in model.steps if step not in (None, "passthrough") for inner in _steps(step)]
    return [model]


def _all_steps(model: Any) -> list[Any]:
    found = []
    for step in _steps(model):
        branches = getattr(step, "transformers_", getattr(step, "transformer_list", []))
        found += [step, *(inner for branch in branches for inner in _all_steps(branch[1]))]
    return found


def _by_position(step: Any) -> Any:
    """A ColumnTransformer that picks columns by number, as one packed input needs."""
    if not hasattr(step, "transformers_"):
        return step
    step = copy.copy(step)
    positions = step._transformer_to_input_indices
    step.transformers_ = [(name, inner, list(positions[name])) for name, inner, _ in step.transformers_]
    return step


def known_values(model: Any, columns: list[Any]) -> dict[Any, KnownValues]:
    """The categories or words that the model's first step knows in each column."""
    steps = [step for step in _steps(model) if not isinstance(step, SimpleImputer)]
    first: Any = steps[0] if steps else None
    if hasattr(first, "transformers_"):
        names = list(getattr(first, "feature_names_in_", columns))
        found = {}
        for name, step, _ in first.transformers_:
            positions = first._transformer_to_input_indices[name]
            found.update(known_values(step, [names[position] for position in positions]))
        return found
    if hasattr(first, "categories_"):
        is_strict = getattr(first, "handle_unknown", None) == "error"
        return {column: KnownValues(values.tolist(), is_strict) for column, values in zip(columns, first.categories_)}
    if hasattr(first, "vocabulary_"):
        return {column: KnownValues(sorted(first.vocabulary_)) for column in columns}
    return {}


def _options(step: Any) -> dict[str, Any]:
    if isinstance(step, (StandardScaler, RobustScaler, MaxAbsScaler)):
        return {"div": "div"}  # multiplying by the inverse rounds otherwise
    if not isinstance(step, CountVectorizer):
        return {}
    options = {"locale": _TEXT_LOCALE}
    if step.analyzer == "word" and step.token_pattern == _DEFAULT_TOKENS:
        options["tokenexp"] = r"[\p{L}\p{N}_]{2,}"  # the converter's own choice knows only ASCII
    return options


def _imputer(scope: Any, operator: Any, container: Any) -> None:
    """ONNX's Imputer holds float32 values only."""
    imputer = operator.raw_operator
    input_type = element_type(operator.inputs[0])
    if helper.tensor_dtype_to_np_dtype(input_type).kind != "f":
        convert_sklearn_imputer(scope, operator, container)
        return
    nodes = Nodes(scope, container)
    values = nodes.add("Concat", *operator.input_full_names, axis=1)
    if isinstance(imputer.missing_values, (int, float)) and not np.isnan(imputer.missing_values):
        missing = nodes.add("Equal", values, nodes.constant(input_type, imputer.missing_values))
    else:
        missing = nodes.add("IsNaN", values)
    fill = nodes.constant(input_type, imputer.statistics_.astype(float))
    nodes.add("Where", missing, fill, values, output=operator.outputs[0].full_name)


def _binarizer(scope: Any, operator: Any, container: Any) -> None:
    """skl2onnx counts a double that equals the threshold as above it."""
    nodes = Nodes(scope, container)
    input_type = element_type(operator.inputs[0])
    values = nodes.add("Concat", *operator.input_full_names, axis=1)
    above = nodes.add("Greater", values, nodes.constant(input_type, float(operator.raw_operator.threshold)))
    nodes.add("Cast", above, to=input_type, output=operator.outputs[0].full_name)


def _bins(scope: Any, operator: Any, container: Any) -> None:
    """skl2onnx rounds the edges to float32. Here each bin is a test of its own column against its two edges."""
    step = operator.raw_operator
    output_type = element_type(operator.outputs[0])
    bins = [(column, number) for column, count in enumerate(step.n_bins_) for number in range(count)]
    edges = [[-np.inf, *each[1:-1], np.inf] for each in step.bin_edges_]
    nodes = Nodes(scope, container)
    values = nodes.add("Cast", nodes.add("Concat", *operator.input_full_names, axis=1), to=TensorProto.DOUBLE)
    values = nodes.add("Gather", values, nodes.constant(TensorProto.INT64, [column for column, _ in bins]), axis=1)
    low = nodes.constant(TensorProto.DOUBLE, [edges[column][number] for column, number in bins])
    high = nodes.constant(TensorProto.DOUBLE, [edges[column][number + 1] for column, number in bins])
    inside = nodes.add("And", nodes.add("GreaterOrEqual", values, low), nodes.add("Less", values, high))
    encoded = nodes.add("Cast", inside, to=output_type)
    if step.encode == "ordinal":
        weights = [[number if column == each else 0 for each in range(len(edges))] for column, number in bins]
        encoded = nodes.add("MatMul", encoded, nodes.constant(output_type, np.array(weights, float)))
    nodes.add("Identity", encoded, output=operator.outputs[0].full_name)


def _register_boosted_trees(estimator: Any, library: str) -> None:
    """skl2onnx converts a pipeline that ends in XGBoost or LightGBM only if told how."""
    if library == "xgboost":
        from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost as converter
    else:
        from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm as converter
    if hasattr(estimator, "classes_"):
        shapes = shape_calculator.calculate_linear_classifier_output_shapes
        options = {"nocl": [True, False], "zipmap": [True, False, "columns"]}
    else:
        shapes = shape_calculator.calculate_linear_regressor_output_shapes
        options = None
    skl2onnx.update_registered_converter(type(estimator), type(estimator).__name__, shapes, converter, options=options)
