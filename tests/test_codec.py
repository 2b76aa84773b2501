import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.extra import pandas as frames
from support.models import assert_same
from support.values import VALUES, Answer, Point

from mlflow_triton.runtime import BadInput, codec

pytestmark = pytest.mark.core

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.dates() | st.datetimes()
NESTED = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("kind", VALUES)
def test_every_kind_round_trips(kind, binary):
    assert_same(codec.loads(codec.dumps(VALUES[kind], binary)), VALUES[kind])


@given(NESTED, st.booleans())
def test_python_values_round_trip(value, binary):
    assert_same(codec.loads(codec.dumps(value, binary)), value)


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)), st.booleans())
def test_arrays_round_trip_writable(array, transposed):
    array = array.T if transposed else array
    decoded = codec.loads(codec.dumps(array))
    assert_same(decoded, array)
    assert decoded.flags.writeable


@given(
    frames.data_frames(
        [frames.column("a", dtype=float), frames.column(0, st.text(), object), frames.column("c", dtype=int)]
    )
)
def test_frames_round_trip(frame):
    assert_same(codec.loads(codec.dumps(frame)), frame)


@given(st.data())
def test_a_damaged_message_decodes_or_is_bad_input(data):
    message = bytearray(codec.dumps(VALUES[data.draw(st.sampled_from(["matrix", "dict", "series", "others"]))]))
    cut = data.draw(st.integers(0, message.index(0) - 1))
    with pytest.raises(BadInput):
        codec.loads(message[:cut])


def test_classes_come_back_only_if_already_imported():
    assert codec.loads(codec.dumps(Point(1.0, ("a",)))) == Point(1.0, ("a",))
    assert type(codec.loads(codec.dumps(VALUES["pydantic"]))[0]) is Answer
    stranger = codec.loads(b'{"$":"pydantic","module":"this","class":"Answer","fields":{"label":"x"}}')
    assert (stranger.label, stranger.model_dump()) == ("x", {"label": "x"})
    assert codec.loads(b'{"$":"dataclass","module":"subprocess","class":"Popen","fields":{"args":1}}') == {"args": 1}


def test_sparse_matrices_keep_their_class():
    decoded = codec.loads(codec.dumps(scipy.sparse.csc_matrix(np.eye(3))))
    assert type(decoded) is scipy.sparse.csc_matrix
    assert_same(decoded.toarray(), np.eye(3, order="F"))


@pytest.mark.parametrize(
    "message",
    [
        b"[" * 400 + b"]" * 400,
        b"[" * 100_000,
        b'{"$":"ndarray","dtype":"<f8","shape":[9],"at":[0,72]}\0',
        b'{"$":"ndarray","dtype":"|O","shape":[1],"base64":"AAAAAAAAAAA="}',
        b'{"$":"pickle"}',
    ],
    ids=["deep", "very deep", "past the end", "pointers", "unknown tag"],
)
def test_bad_messages_are_refused(message):
    with pytest.raises(BadInput):
        codec.loads(message)


def test_what_cannot_be_sent_is_named():
    loop = []
    loop.append(loop)
    with pytest.raises(BadInput, match="nested more than 100"):
        codec.dumps(loop)
    with pytest.raises(BadInput, match=r"builtins\.object cannot be sent"):
        codec.dumps({"a": object()})
