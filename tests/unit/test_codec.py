"""A value crosses the wire whole, or is refused with a reason."""

import collections
import datetime as dt
import pickle
import time

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.extra import pandas as frames
from support.models import assert_same
from support.values import (
    LEAVES,
    NESTED,
    VALUES,
    WITH_MORE,
    Answer,
    Count,
    Pair,
    Point,
    Ranked,
    Report,
    Tagged,
    everything_in,
    holding,
)

from mlflow_triton.runtime import DataError, codec

pytestmark = pytest.mark.core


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
def test_a_message_that_is_cut_short_is_refused(data):
    message = bytearray(codec.dumps(VALUES[data.draw(st.sampled_from(["matrix", "dict", "series", "others"]))]))
    cut = data.draw(st.integers(0, message.index(0) - 1))
    with pytest.raises(DataError):
        codec.loads(message[:cut])


def test_a_dataclass_that_is_imported_comes_back():
    assert codec.loads(codec.dumps(Point(1.0, ("a",)))) == Point(1.0, ("a",))


def test_a_pydantic_class_that_is_imported_comes_back():
    assert type(codec.loads(codec.dumps(VALUES["pydantic"]))[0]) is Answer


def test_a_pydantic_object_of_an_unknown_class_keeps_its_fields():
    stand_in = codec.loads(b'{"$":"pydantic","module":"this","class":"Answer","fields":{"label":"x"}}')
    assert stand_in.label == "x"
    assert stand_in.model_dump() == {"label": "x"}


def test_a_class_that_is_no_dataclass_is_not_built():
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
    with pytest.raises(DataError):
        codec.loads(message)


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(DataError, match="nested more than 100"):
        codec.dumps(loop)


def test_a_type_that_cannot_be_sent_is_named():
    with pytest.raises(DataError, match=r"builtins\.object cannot be sent"):
        codec.dumps({"a": object()})


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("kind", WITH_MORE)
def test_a_subclass_or_extra_state_arrives_whole(kind, binary):
    assert everything_in(codec.loads(codec.dumps(WITH_MORE[kind], binary))) == everything_in(WITH_MORE[kind])


class Day(dt.date):
    pass


CANNOT_BE_WHOLE = {
    "factory is a built-in": collections.defaultdict(lambda: 1),
    "attributes \\['source'\\]": holding(Report({}), source=object()),
    "attrs of a Series": holding(pd.Series([1]), attrs={"source": object()}),
    "Day cannot": Day(2024, 1, 1),
    "not among its items": time.gmtime(0),
    "no name and no fixed offset": dt.datetime(2024, 1, 1, tzinfo=dateutil.tz.tzstr("EST5EDT")),
    "frequency": pd.bdate_range("2024-01-01", periods=3, freq="C", holidays=["2024-12-25"]),
    "titles": np.ones(1, [(("A title", "a"), "f8")]),
    "metadata": np.ones(1, np.dtype(float, metadata={"unit": "kg"})),
    "masked matrix": np.ma.array(np.eye(2).view(np.matrix)),
}


@pytest.mark.parametrize("reason", CANNOT_BE_WHOLE)
def test_what_cannot_arrive_whole_is_refused_with_its_reason(reason):
    with pytest.raises(DataError, match=reason):
        codec.dumps(CANNOT_BE_WHOLE[reason])


def masked_arrays(array):
    return arrays.arrays(bool, array.shape).map(lambda mask: np.ma.array(array, mask=mask))


def has_no_titles(dtype):
    dtype = dtype.base
    if not dtype.names:
        return True
    return len(dtype.fields) == len(dtype.names) and all(has_no_titles(dtype[name]) for name in dtype.names)


def containers(inner):
    mappings = st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=3)
    return st.one_of(
        st.lists(inner, max_size=3),
        st.builds(Pair, inner, inner),
        mappings,
        mappings.map(collections.OrderedDict),
        st.builds(collections.defaultdict, st.sampled_from([None, int, list]), mappings),
        st.builds(holding, mappings.map(Report), note=inner),
        st.builds(holding, st.lists(inner, max_size=3).map(Ranked), total=inner),
        st.builds(holding, st.text().map(Tagged), note=inner),
        st.builds(Point, inner, inner),
    )


SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
ZONES = st.none() | st.timezones() | st.just(dt.timezone(dt.timedelta(minutes=-90)))
RECORD_TYPES = arrays.nested_dtypes(max_leaves=3) | arrays.array_dtypes(allow_subarrays=True)
SENDABLE = st.recursive(
    st.one_of(
        LEAVES,
        st.decimals(),
        st.complex_numbers(),
        st.integers().map(Count),
        st.times(timezones=ZONES),
        st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2100, 1, 1), timezones=ZONES),
        arrays.arrays(RECORD_TYPES.filter(has_no_titles), SHAPES),
        arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), SHAPES).flatmap(masked_arrays),
        st.sampled_from(list(WITH_MORE.values())),
    ),
    containers,
    max_leaves=4,
)


@settings(max_examples=300)
@given(SENDABLE, st.booleans())
def test_nested_values_of_any_kind_arrive_whole(value, binary):
    assert everything_in(codec.loads(codec.dumps(value, binary))) == everything_in(value)


HOLDERS = {
    "list": lambda item: [item],
    "dict": lambda item: {1: item},
    "namedtuple": lambda item: Pair(item, 0),
    "OrderedDict": lambda item: collections.OrderedDict(a=item),
    "attribute": lambda item: holding(Tagged("text"), note=item),
    "slot": lambda item: holding(Ranked([]), total=item),
    "dataclass": lambda item: Point(item, ()),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("reason", CANNOT_BE_WHOLE)
def test_what_cannot_arrive_whole_is_refused_inside_another_value(reason, holder):
    with pytest.raises(DataError, match=reason):
        codec.dumps(HOLDERS[holder](CANNOT_BE_WHOLE[reason]))


def without_its_class(value):
    return codec.loads(codec.dumps(value).replace(b"support.values", b"missing.module"))


def test_a_namedtuple_keeps_its_fields_without_its_class():
    assert without_its_class(Pair("x", 0.5))._asdict() == {"label": "x", "score": 0.5}


@pytest.mark.parametrize("kind", ["namedtuple", "dict subclass", "str subclass", "array subclass", "frame subclass"])
def test_a_stand_in_holds_what_the_object_did_even_after_pickling(kind):
    stand_in = pickle.loads(pickle.dumps(without_its_class(WITH_MORE[kind])))
    assert everything_in(stand_in)[1:] == everything_in(WITH_MORE[kind])[1:]
