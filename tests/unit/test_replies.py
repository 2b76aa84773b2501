"""A reply whose JSON is kept from an earlier one is the same as any other message."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.models import assert_same

from mlflow_triton.runtime import codec
from mlflow_triton.runtime.codec import replies

pytestmark = pytest.mark.core

DTYPES = st.sampled_from(["?", "i1", "<i8", ">i4", "<u2", "<f2", "<f4", "<f8", "<c8", "<U2", "<M8[s]"])
ARRAYS = hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0, max_side=3))


@given(ARRAYS, st.booleans(), st.sampled_from(["r1", "r2"]))
def test_its_bytes_are_the_encodings(array, transposed, release):
    array = array.T if transposed else array
    assert replies.dumps(array, release) == codec.dumps({"predictions": array, "release": release})


@given(ARRAYS, st.booleans(), st.sampled_from(["r1", "r2"]))
def test_it_is_read_alike_the_second_time(array, transposed, release):
    array = array.T if transposed else array
    replies.loads(replies.dumps(np.zeros_like(array), release))
    reply = replies.loads(replies.dumps(array, release))
    assert_same(reply["predictions"], array)
    assert reply["release"] == release


def test_each_caller_gets_an_array_of_its_own():
    message = replies.dumps(np.ones(2), "r1")
    for _ in range(2):
        replies.loads(message)["predictions"][0] = 5
    assert replies.loads(message)["predictions"].tolist() == [1, 1]


def test_an_array_with_a_mask_keeps_it_the_second_time():
    message = replies.dumps(np.ma.array([1.0, 2.0], fill_value=7), "r1")
    replies.loads(message)
    assert replies.loads(message)["predictions"].fill_value == 7
