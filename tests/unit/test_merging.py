"""Merging requests into one call of the model changes no answer."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from support.models import assert_same
from support.values import Ranked, everything_in, holding

from mlflow_triton.runtime.worker.merging import Merger, ModelRequest

DAYS = pd.date_range("2024-01-01", periods=2)


class Unobserved:
    def starting(self, group):
        return group

    def calling(self, group):
        return contextlib.nullcontext()

    def finished(self, group):
        pass


def answers(merger, score, inputs, params=None):
    requests = [ModelRequest(score, *each) for each in zip(inputs, params or [None] * len(inputs))]
    for group in merger.groups(requests):
        merger.run(group)
    return [request.result for request in requests]


def new_merger(max_rows=8, rows_independent=True):
    return Merger(max_rows, rows_independent, Unobserved())


def sizes_of_calls(inputs, params=None, merger=None):
    sizes = []

    def echo(data, params):
        sizes.append(len(data))
        return data

    answers(merger or new_merger(), echo, inputs, params)
    return sizes


def test_requests_are_merged_up_to_the_limit():
    assert sizes_of_calls([[0] * size for size in (3, 5, 1, 8, 2)]) == [8, 3, 8]


def test_nothing_is_merged_if_batching_is_off():
    assert sizes_of_calls([[0], [0]], merger=new_merger(max_rows=0)) == [1, 1]


def test_no_more_rows_are_merged_than_fit_in_the_time():
    merger = new_merger()
    merger.limit_time(max_seconds=3, seconds_a_row=1)
    assert sizes_of_calls([[0]] * 7, merger=merger) == [3, 3, 1]


def test_only_requests_with_the_same_params_are_merged():
    assert sizes_of_calls([[0]] * 3, [{"times": times} for times in (1, 2, 1)]) == [2, 1]


def test_without_an_example_the_first_merges_are_checked():
    sizes = []

    def share(data, params):
        sizes.append(len(data))
        return data / data.sum()

    merger = new_merger(rows_independent=False)
    for _ in range(2):
        assert_same(answers(merger, share, [np.array([1.0]), np.array([3.0])]), [np.ones(1), np.ones(1)])
    assert sizes == [2, 1, 1, 1, 1]


def test_merging_keeps_each_callers_index_and_categories():
    def codes(data, params):
        return data.c.cat.codes

    frames = [
        pd.DataFrame({"c": pd.Categorical(["a"], order)}, index)
        for order in (["a", "b"], ["b", "a"])
        for index in (None, None, ["k"])
    ]
    assert_same(answers(new_merger(), codes, frames), [codes(frame, None) for frame in frames])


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
    merged = answers(new_merger(), score, inputs)
    assert everything_in(merged) == everything_in([score(data, None) for data in inputs])
