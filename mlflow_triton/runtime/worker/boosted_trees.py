"""A few rows through XGBoost's trees in NumPy. Its own quickest call spends far longer before it reaches them.

The trees are read from XGBoost's documented JSON format.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

MAX_STEPS = 12_000
"""Rows times trees times depth. Beyond that, the library is quicker."""
MAX_MODEL_BYTES = 16 << 20
_OBJECTIVES = ("binary:logistic", "reg:squarederror")
_LARGEST_MARGIN = 80  # XGBoost clips those that are a little larger


class Trees:
    """All nodes in flat arrays. A node's number is doubled, so that adding 1 picks its right child."""

    def __init__(self, booster: Any) -> None:
        """Raises ValueError for a model that needs more than a sum of numeric trees."""
        from scipy.special import expit

        learner = json.loads(booster.save_config())["learner"]
        objective = learner["objective"]["name"]
        has_one_output = learner["learner_model_param"].get("num_target", "1") == "1"
        if objective not in _OBJECTIVES or learner["gradient_booster"]["name"] != "gbtree" or not has_one_output:
            raise ValueError
        if len(booster.save_raw("ubj")) > MAX_MODEL_BYTES:
            raise ValueError
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
        if any(any(tree["split_type"]) for tree in trees):
            raise ValueError

        def joined(key: str) -> np.ndarray:
            return np.concatenate([tree[key] for tree in trees])

        sizes = [len(tree["left_children"]) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        children = np.stack([joined("left_children"), joined("right_children")], axis=1)
        is_leaf = children[:, 0] < 0
        children += roots.repeat(sizes)[:, None]
        children[is_leaf] = np.flatnonzero(is_leaf)[:, None]  # so that a shallow tree waits for the deepest
        self._roots = 2 * roots[None]
        self._children = 2 * children.ravel()
        self._columns = np.where(is_leaf, 0, joined("split_indices")).repeat(2)
        self._values = joined("split_conditions").astype(np.float32).repeat(2)  # a threshold, or a leaf's value
        self._start = _starting_margin(booster)
        self._link = expit if objective == "binary:logistic" else None
        self._depth = 0
        level = roots
        while len(level := level[~is_leaf[level]]):
            level = children[level].ravel()
            self._depth += 1
        self.max_rows = MAX_STEPS // (len(trees) * max(self._depth, 1))

    def predict(self, matrix: np.ndarray) -> np.ndarray | None:
        """What the booster gives for finite numbers, or None if it must be asked."""
        cells = matrix.astype(np.float32).ravel()
        row_starts = np.arange(0, len(cells), matrix.shape[1])[:, None]
        nodes = self._roots.repeat(len(matrix), axis=0)
        for _ in range(self._depth):
            goes_right = cells.take(self._columns.take(nodes) + row_starts) >= self._values.take(nodes)
            nodes = self._children.take(nodes + goes_right)
        leaves = self._values.take(nodes)
        leaves[:, 0] += self._start
        margins = np.add.accumulate(leaves, axis=1)[:, -1].copy()  # one by one, as XGBoost adds. `sum` adds in pairs.
        if self._link is None:
            return margins
        return self._link(margins) if np.abs(margins).max() < _LARGEST_MARGIN else None


def _starting_margin(booster: Any) -> np.float32:
    """The booster's margin with leaves of zero, which has the very bits that it derives from `base_score`."""
    model = json.loads(booster[:1].save_raw("json"))
    for tree in model["learner"]["gradient_booster"]["model"]["trees"]:
        tree["split_conditions"] = [0.0] * len(tree["split_conditions"])
    flat = type(booster)(model_file=bytearray(json.dumps(model).encode()))
    row = np.zeros((1, booster.num_features()))
    return flat.inplace_predict(row, predict_type="margin", validate_features=False)[0]
