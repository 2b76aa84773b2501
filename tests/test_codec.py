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
from support.values import VALUES, WITH_MORE, Answer, Count, Pair, Point, Ranked, Report, Tagged, everything_in, holding

from mlflow_triton.runtime import DataError, casts, codec, rows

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
    with pytest.raises(DataError):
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
    with pytest.raises(DataError):
        codec.loads(message)


def test_what_cannot_be_sent_is_named():
    loop = []
    loop.append(loop)
    with pytest.raises(DataError, match="nested more than 100"):
        codec.dumps(loop)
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


def containers(inner):
    mappings = st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=3)
    return st.one_of(
        st.lists(inner, max_size=3),
        st.builds(Pair, inner, inner),
        mappings,
        mappings.map(collections.OrderedDict),
        st.builds(collections.defaultdict, st.sampled_from([None, int, list, lambda: 1]), mappings),
        st.builds(holding, mappings.map(Report), note=inner),
        st.builds(holding, st.lists(inner, max_size=3).map(Ranked), total=inner),
        st.builds(holding, st.text().map(Tagged), note=inner),
        st.builds(Point, inner, inner),
    )


SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
ZONES = st.none() | st.timezones() | st.just(dt.timezone(dt.timedelta(minutes=-90)))
ANYTHING = st.recursive(
    st.one_of(
        LEAVES,
        st.decimals(),
        st.complex_numbers(),
        st.integers().map(Count),
        st.times(timezones=ZONES),
        st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2100, 1, 1), timezones=ZONES),
        arrays.arrays(arrays.nested_dtypes(max_leaves=3) | arrays.array_dtypes(allow_subarrays=True), SHAPES),
        arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), SHAPES).flatmap(masked_arrays),
        st.sampled_from([*WITH_MORE.values(), *CANNOT_BE_WHOLE.values()]),
    ),
    containers,
    max_leaves=4,
)


@settings(max_examples=300)
@given(ANYTHING, st.booleans())
def test_a_value_crosses_the_wire_whole_or_is_refused(value, binary):
    try:
        message = codec.dumps(value, binary)
    except DataError:
        return
    assert everything_in(codec.loads(message)) == everything_in(value)


def without_its_class(value):
    return codec.loads(codec.dumps(value).replace(b"support.values", b"missing.module"))


def test_a_namedtuple_keeps_its_fields_without_its_class():
    assert without_its_class(Pair("x", 0.5))._asdict() == {"label": "x", "score": 0.5}


@pytest.mark.parametrize("kind", ["namedtuple", "dict subclass", "str subclass", "array subclass", "frame subclass"])
def test_a_stand_in_holds_what_the_object_did_even_after_pickling(kind):
    stand_in = pickle.loads(pickle.dumps(without_its_class(WITH_MORE[kind])))
    assert everything_in(stand_in)[1:] == everything_in(WITH_MORE[kind])[1:]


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
