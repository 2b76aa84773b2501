"""Cutting, joining and casting rows loses nothing."""

import collections

import numpy as np
import pandas as pd
import pytest
from support.values import WITH_MORE, Ranked, everything_in, holding

from mlflow_triton.runtime import DataError, casts, rows

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    "value",
    [
        WITH_MORE["masked"],
        WITH_MORE["np.matrix"],
        holding(Ranked([1, 2]), total=9),
        collections.OrderedDict(a=np.arange(2)),
        holding(pd.DataFrame({"a": [1, 2]}), attrs={"unit": "kg"}),
    ],
    ids=["masked", "matrix", "list", "dict", "attrs"],
)
def test_cutting_and_joining_loses_nothing(value):
    assert everything_in(rows.join([rows.cut(value, 0, 1), rows.cut(value, 1, 3)])) == everything_in(value)


@pytest.mark.parametrize(
    "pieces",
    [["ab", "cd"], [(np.ones(1),), (np.ones(1),)], [holding(Ranked([1]), total=n) for n in (1, 2)], [{"a": [1]}, {}]],
    ids=["text", "tuples", "attributes", "keys"],
)
def test_pieces_that_are_more_than_rows_are_not_joined(pieces):
    with pytest.raises(DataError, match="cannot be joined"):
        rows.join(pieces)


def test_joined_frames_line_up_by_name():
    joined = rows.join([pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]})])
    assert joined.a.tolist() == [1, 1]


def test_a_cast_keeps_the_mask_and_ignores_what_it_hides():
    assert casts.to_numbers(np.ma.masked_invalid([1.0, np.nan]), np.dtype(int), "x").tolist() == [1, None]


def test_masked_rows_in_a_list_are_refused():
    with pytest.raises(DataError, match="has masked values"):
        casts.from_python([WITH_MORE["masked"]], "x")
