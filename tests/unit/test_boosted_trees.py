"""XGBoost's trees in NumPy give the booster's own bits."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from support.models import assert_same

from mlflow_triton.runtime.worker.boosted_trees import Trees

pytestmark = pytest.mark.core

ROWS = np.random.default_rng(0).normal(size=(2000, 5)).round(2)  # so that many lie exactly on a split
LABELS = ROWS[:, 0] + ROWS[:, 1] * ROWS[:, 2] > 0.3


def train(rounds=40, labels=LABELS, **params):
    return xgboost.train({"nthread": 1, **params}, xgboost.DMatrix(ROWS, labels), rounds)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"objective": "binary:logistic"},
        {"objective": "binary:logistic", "base_score": 0.123, "max_depth": 1},
        {"num_parallel_tree": 3, "subsample": 0.5},
        {"tree_method": "exact", "gamma": 2},
        {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 40},
        {"gamma": 1e9},
    ],
    ids=["regression", "classes", "stumps", "a forest", "pruned", "uneven", "only leaves"],
)
@pytest.mark.parametrize("order", "CF")
def test_the_bits_are_the_boosters(params, order):
    booster = train(**params)
    assert_same(Trees(booster).predict(np.asarray(ROWS, order=order)), booster.inplace_predict(ROWS))


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "count:poisson"},
        {"objective": "multi:softprob", "num_class": 2},
        {"booster": "dart", "rate_drop": 0.5},
        {"labels": ROWS[:, :2]},
    ],
    ids=["another link", "several classes", "dart", "two targets"],
)
def test_other_models_are_left_to_the_library(options):
    with pytest.raises(ValueError):
        Trees(train(4, **options))


def test_splits_on_categories_are_left_to_the_library():
    frame = pd.DataFrame({"kind": pd.Categorical(np.where(LABELS, "a", "b"))})
    with pytest.raises(ValueError):
        Trees(xgboost.train({}, xgboost.DMatrix(frame, LABELS, enable_categorical=True), 2))
