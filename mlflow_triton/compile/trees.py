"""Trees that take the same branch in ONNX as in their own library.

The usual converters round thresholds to float32 and forget where a missing value goes. A value that many rows
share, such as an imputed mean, can then fall on the other side of a split.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from .exchange import Refused
from .nodes import Nodes, element_type

Split = tuple[float, bool]
"""A threshold, and whether a missing value goes left."""


def forest(scope: Any, operator: Any, container: Any) -> None:
    """A skl2onnx converter for scikit-learn's trees and forests.

    It adds up whole votes and divides at the end, as scikit-learn does, so a tie goes to the same class.
    """
    model = operator.raw_operator
    classifies = hasattr(model, "classes_")
    trees = [each.tree_ for each in getattr(model, "estimators_", [model])]
    nodes = Nodes(scope, container)
    doubles = nodes.add("Cast", *operator.input_full_names, to=TensorProto.DOUBLE)
    attributes = _forest_attributes(trees, classifies)
    sums = nodes.add("TreeEnsembleRegressor", doubles, op_domain="ai.onnx.ml", op_version=3, **attributes)
    total = nodes.add("Cast", sums, to=TensorProto.DOUBLE)
    mean = nodes.add("Div", total, nodes.constant(TensorProto.DOUBLE, len(trees)))
    nodes.add("Cast", mean, to=element_type(operator.outputs[-1]), output=operator.outputs[-1].full_name)
    if classifies:
        _pick_labels(nodes, model, sums, operator.outputs[0].full_name)


def _pick_labels(nodes: Nodes, model: Any, votes: str, output: str) -> None:
    """For each of the model's outputs, the first class with the most votes."""
    several = model.n_outputs_ > 1
    classes = model.classes_ if several else [model.classes_]
    width = max(map(len, classes))
    labels = [label for each in classes for label in np.resize(each, width)]  # no vote goes to the padding
    if isinstance(labels[0], str):
        table = nodes.constant(TensorProto.STRING, np.array([label.encode() for label in labels], object))
    else:
        table = nodes.constant(TensorProto.INT64, [int(label) for label in labels])
    dims = [-1, len(classes), width] if several else [-1, width]
    grouped = nodes.add("Reshape", votes, nodes.constant(TensorProto.INT64, dims))
    best = nodes.add("ArgMax", grouped, axis=len(dims) - 1, keepdims=0)
    starts = nodes.constant(TensorProto.INT64, range(0, len(labels), width))
    nodes.add("Gather", table, nodes.add("Add", best, starts), output=output)


def _forest_attributes(trees: list[Any], classifies: bool) -> dict[str, Any]:
    tree_ids = np.concatenate([np.full(tree.node_count, number) for number, tree in enumerate(trees)])
    node_ids = np.concatenate([np.arange(tree.node_count) for tree in trees])
    nodes = np.concatenate([tree.__getstate__()["nodes"] for tree in trees])
    is_leaf = nodes["left_child"] < 0
    values = np.concatenate([tree.value for tree in trees])[is_leaf]
    if classifies:  # before scikit-learn 1.4, these are counts
        values = values / values.sum(axis=2, keepdims=True)
    values = values.reshape(len(values), -1)
    leaves, targets = np.nonzero(values if classifies else np.ones_like(values))
    missing_left = nodes["missing_go_to_left"] if "missing_go_to_left" in (nodes.dtype.names or ()) else 0
    return {
        "n_targets": values.shape[1],
        "nodes_treeids": tree_ids.tolist(),
        "nodes_nodeids": node_ids.tolist(),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        "nodes_featureids": np.where(is_leaf, 0, nodes["feature"]).tolist(),
        "nodes_truenodeids": np.where(is_leaf, 0, nodes["left_child"]).tolist(),
        "nodes_falsenodeids": np.where(is_leaf, 0, nodes["right_child"]).tolist(),
        "nodes_values_as_tensor": numpy_helper.from_array(_before_rounding(nodes["threshold"])),
        "nodes_missing_value_tracks_true": np.where(is_leaf, 0, missing_left).tolist(),
        "target_treeids": tree_ids[is_leaf][leaves].tolist(),
        "target_nodeids": node_ids[is_leaf][leaves].tolist(),
        "target_ids": targets.tolist(),
        "target_weights_as_tensor": numpy_helper.from_array(values[leaves, targets]),
    }


def _before_rounding(thresholds: np.ndarray) -> np.ndarray:
    """scikit-learn asks whether float32(x) <= threshold. These are the largest doubles for which that holds."""
    below = thresholds.astype(np.float32)
    below = np.where(below > thresholds, np.nextafter(below, np.float32(-np.inf)), below)
    middle = (below.astype(float) + np.nextafter(below, np.float32(np.inf))) / 2
    return np.where(middle.astype(np.float32) > below, np.nextafter(middle, -np.inf), middle)


def splits_in_doubles(model: Any) -> list[list[Split]] | None:
    """Each tree's splits on numbers, from the root and left first, if the model's library compares doubles."""
    if type(model).__module__.startswith("lightgbm."):
        trees = getattr(model, "booster_", model).dump_model()["tree_info"]
        return [list(_lightgbm_splits(tree["tree_structure"])) for tree in trees]
    if type(model).__name__.startswith("HistGradientBoosting"):
        return [list(_histogram_splits(tree.nodes)) for iteration in model._predictors for tree in iteration]
    return None


def _lightgbm_splits(root: dict[str, Any]) -> Iterator[Split]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if "left_child" not in node:
            continue
        waiting += [node["right_child"], node["left_child"]]
        if node["decision_type"] == "<=":
            threshold = np.inf if node["threshold"] >= 1e300 else node["threshold"]  # as the dump writes infinity
            missing_is_zero = node["missing_type"] == "None"  # so it is for a feature that had none in training
            yield threshold, (threshold >= 0 if missing_is_zero else node["default_left"])


def _histogram_splits(nodes: np.ndarray) -> Iterator[Split]:
    waiting = [0]
    while waiting:
        node = nodes[waiting.pop()]
        if not node["is_leaf"]:
            waiting += [node["right"], node["left"]]
            yield node["num_threshold"], node["missing_go_to_left"]


def restore_splits(graph: Any, splits: list[list[Split]]) -> None:
    """Give a converted ensemble the model's own splits, and its input before that was rounded to float32."""
    ensemble = _last_ensemble(graph)
    attributes = {each.name: helper.get_attribute_value(each) for each in ensemble.attribute}
    thresholds = np.array(attributes.pop("nodes_values"), float)
    missing_left = attributes["nodes_missing_value_tracks_true"]
    node_ids = zip(attributes["nodes_treeids"], attributes["nodes_nodeids"])
    positions = {node_id: position for position, node_id in enumerate(node_ids)}
    for tree, own in enumerate(splits):
        converted = list(_converted_splits(attributes, positions, tree))
        if len(converted) != len(own):
            raise Refused(f"The converter gave tree {tree} {len(converted)} splits instead of {len(own)}.")
        for position, (threshold, goes_left) in zip(converted, own):
            thresholds[position] = threshold
            missing_left[position] = int(goes_left)
    attributes["nodes_values_as_tensor"] = numpy_helper.from_array(thresholds)
    del ensemble.attribute[:]
    ensemble.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items() if value != [])
    rounding = [node for node in graph.graph.node if node.op_type == "Cast" and node.output[0] == ensemble.input[0]]
    source = rounding[0].input[0] if rounding else ensemble.input[0]
    _insert_before(graph, ensemble, [helper.make_node("Cast", [source], ["tree_input"], to=TensorProto.DOUBLE)])


def _converted_splits(attributes: dict[str, Any], positions: dict[tuple[int, int], int], tree: int) -> Iterator[int]:
    waiting = [0]
    seen = set()
    while waiting:
        position = positions[tree, waiting.pop()]
        mode = attributes["nodes_modes"][position]
        if mode == b"LEAF" or position in seen:  # the nodes of one split on categories share their left branch
            continue
        seen.add(position)
        waiting += [attributes["nodes_falsenodeids"][position], attributes["nodes_truenodeids"][position]]
        if mode == b"BRANCH_LEQ":
            yield position


def take_zero_as_missing(graph: Any) -> None:
    """That is how XGBoost reads a sparse matrix."""
    ensemble = _last_ensemble(graph)
    features = ensemble.input[0]
    nodes = [
        helper.make_node("Constant", [], ["tree_zero"], value_float=0.0),
        helper.make_node("Constant", [], ["tree_missing"], value_float=np.nan),
        helper.make_node("Equal", [features, "tree_zero"], ["tree_absent"]),
        helper.make_node("Where", ["tree_absent", "tree_missing", features], ["tree_input"]),
    ]
    _insert_before(graph, ensemble, nodes)


def _last_ensemble(graph: Any) -> Any:
    return [node for node in graph.graph.node if node.op_type.startswith("TreeEnsemble")][-1]


def _insert_before(graph: Any, ensemble: Any, nodes: list[Any]) -> None:
    """Put nodes before the ensemble, which then reads the last one's output."""
    ensemble.input[0] = nodes[-1].output[0]
    position = next(position for position, node in enumerate(graph.graph.node) if node.output == ensemble.output)
    for node in reversed(nodes):
        graph.graph.node.insert(position, node)
