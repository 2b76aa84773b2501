"""Merging requests into one call of the model changes no answer."""

import numpy as np
import pandas as pd
import pytest
from support.models import assert_same
from support.values import Ranked, everything_in, holding

from mlflow_triton.runtime.worker.merging import Merger, ModelRequest

DAYS = pd.date_range("2024-01-01", periods=2)


def sizes_of_calls(requests, max_rows=8):
    sizes = []

    def echo(data, params):
        sizes.append(len(data))
        return data

    Merger(echo, max_rows, rows_independent=True).run(requests)
    return sizes


def test_requests_are_merged_up_to_the_limit():
    assert sizes_of_calls([ModelRequest([0] * size) for size in (3, 5, 1, 8, 2)]) == [8, 3, 8]


def test_nothing_is_merged_if_batching_is_off():
    assert sizes_of_calls([ModelRequest([0]), ModelRequest([0])], max_rows=0) == [1, 1]


def test_only_requests_with_the_same_params_are_merged():
    assert sizes_of_calls([ModelRequest([0], {"times": times}) for times in (1, 2, 1)]) == [2, 1]


def test_without_an_example_the_first_merges_are_checked():
    sizes = []

    def share(data, params):
        sizes.append(len(data))
        return data / data.sum()

    merger = Merger(share, 8, rows_independent=False)
    for _ in range(2):
        requests = [ModelRequest(np.array([1.0])), ModelRequest(np.array([3.0]))]
        merger.run(requests)
        assert [request.result.tolist() for request in requests] == [[1], [1]]
    assert sizes == [2, 1, 1, 1, 1]


def test_merging_keeps_each_callers_index_and_categories():
    def codes(data, params):
        return data.c.cat.codes

    frames = [
        pd.DataFrame({"c": pd.Categorical(["a"], order)}, index)
        for order in (["a", "b"], ["b", "a"])
        for index in (None, None, ["k"])
    ]
    requests = [ModelRequest(frame) for frame in frames]
    Merger(codes, 8, rows_independent=True).run(requests)
    assert_same([request.result for request in requests], [codes(frame, None) for frame in frames])


@pytest.mark.parametrize(
    ("score", "inputs"),
    [
        (lambda data, _: np.ma.filled(data, 0), [np.ma.masked_equal([n], 2) for n in (1, 2)]),
        (lambda data, _: holding(Ranked(data), total=sum(data)), [[1], [2]]),
        (lambda data, _: [data.attrs["unit"]] * len(data), [holding(pd.Series([1]), attrs={"unit": u}) for u in "ab"]),
        (lambda data, _: data.index.to_numpy(), [pd.DataFrame({"x": [1.0]}, [day]) for day in DAYS]),
        (lambda data, _: [data.index.name] * len(data), [pd.Series([1], pd.Index([0], name=n)) for n in "ab"]),
    ],
    ids=["a mask", "a result's attribute", "attrs", "an index that the model reads", "index names"],
)
def test_merging_loses_nothing_that_a_caller_would_have_alone(score, inputs):
    requests = [ModelRequest(data) for data in inputs]
    Merger(score, 8, rows_independent=True).run(requests)
    assert everything_in([request.result for request in requests]) == everything_in(
        [score(data, None) for data in inputs]
    )
