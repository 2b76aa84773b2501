"""A message cannot take much memory, open a file, or run a class's code."""

import base64
import contextlib
import dataclasses
import enum
import gc
import json
import shutil
import tracemalloc

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from support.values import VALUES, WITH_MORE, Answer, Pair, Point

from mlflow_triton.runtime import DataError, casts, codec
from mlflow_triton.runtime.codec import classes, limits
from mlflow_triton.runtime.worker import tensors

pytestmark = pytest.mark.core


@contextlib.contextmanager
def bounded(max_bytes):
    arrow_before = pa.default_memory_pool().max_memory()
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + pa.default_memory_pool().max_memory() - arrow_before < max_bytes


def array(values, dtype="<i8", shape=None):
    return {"$": "ndarray", "dtype": dtype, "shape": shape or [len(values)], "values": values}


def labels(count):
    return {"$": "range", "range": [0, count, 1], "name": None}


def sparse(kind, shape, data=(), indices=(), starts=(0, 0)):
    return {"$": "sparse", "class": kind, "shape": shape, "csr": [array(data, "<f8"), array(indices), array(starts)]}


def arrow(column, **options):
    table = pa.table({"": column})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return {"$": "arrow", "ipc": base64.b64encode(sink.getvalue()).decode()}


def views_of_one_text(count, size):
    one = pa.array(["x" * size], pa.string_view())
    views = pa.py_buffer(one.buffers()[1].to_pybytes()[:16] * count)
    return pa.Array.from_buffers(pa.string_view(), count, [None, views, one.buffers()[2]])


COLLIDING = [n * (2**61 - 1) for n in range(2000)]
BOMBS = {
    "wide text": array([""], "<U400000000"),
    "wide bytes": array([""], "|S2000000000"),
    "wide void": array([{"$": "bytes", "base64": ""}], "|V2000000000"),
    "text as wide as its widest": array([""] * 20_000 + ["x" * 20_000], "U"),
    "subarray type": array([0], "(1000000000,)f8"),
    "endless empty rows": {"$": "ndarray", "dtype": "<f8", "shape": [10**12, 0], "base64": ""},
    "padded records": {"$": "records", "fields": {"a": array([1])}, "offsets": [0], "itemsize": 2**31 - 1},
    "wide sparse": sparse("csr_matrix", [1, 10**9]),
    "many sparse by column": [sparse("csc_matrix", [1, 2**20])] * 100,
    "sparse diagonals": sparse("dia_matrix", [1, 2**24], [1] * 50, list(range(50)), [0, 50]),
    "sparse rows out of order": sparse("csc_matrix", [2, 2], starts=[0, 10**9, 0]),
    "range": {"$": "frame", "columns": [], "arrays": [], "index": labels(10**10)},
    "range as items": {"$": "tuple", "values": labels(10**6)},
    "scalar block": {"$": "frame", "columns": labels(10**5), "index": labels(10**5), "block": 0},
    "one row for all": {"$": "frame", "columns": labels(10**3), "index": labels(10**6), "block": [[0] * 10**3]},
    "ragged block": {"$": "frame", "columns": labels(10**4), "block": [[0] * 10**4] + [[]] * 10**4},
    "scalar columns": {"$": "frame", "columns": labels(10**4 + 1), "arrays": [[0] * 10**4] + [0] * 10**4},
    "overlapping strings": {
        "$": "strings",
        "dtype": "string[python]",
        "utf8": array([65] * 20_000, "|u1"),
        "offsets": array([0, 20_000] * 10_000),
        "missing": array([False] * 19_999, "|b1"),
    },
    "compressed Arrow": arrow(pa.array(np.zeros(10**6)), compression="zstd"),
    "compressed Arrow dictionary": arrow(pa.array(["x" * 10**6]).dictionary_encode(), compression="lz4"),
    "Arrow nulls": arrow(pa.Array.from_buffers(pa.null(), 2**31 - 1, [None])),
    "Arrow runs": arrow(pa.RunEndEncodedArray.from_arrays([2**31 - 1], [1])),
    "Arrow views": arrow(views_of_one_text(10_000, 100_000)),
    "decimal": {"$": "decimal", "value": "1e999999999"},
    "colliding keys": {"$": "dict", "keys": COLLIDING, "values": COLLIDING},
    "colliding items": {"$": "frozenset", "values": COLLIDING},
    "colliding categories": {"$": "category", "codes": [0], "categories": COLLIDING, "ordered": False},
    "many classes": [{"$": "pydantic", "module": "", "class": f"C{n}", "fields": {}} for n in range(10_000)],
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_small_message_that_would_expand_is_refused(kind):
    message = json.dumps(BOMBS[kind]).encode()
    with bounded(100 << 20), pytest.raises(DataError) as caught:
        codec.loads(message)
    assert "not valid in the encoding" not in str(caught.value)  # refused by a check, not by running out


def test_a_buffer_cannot_be_named_many_times():
    text = json.dumps([{"$": "bytes", "at": [0, 10**5]}] * 10**4).encode()
    with pytest.raises(DataError, match="more raw bytes than it holds"):
        codec.loads(text + bytes(16 - len(text) % 16) + bytes(10**5))


def test_the_json_cells_of_a_request_share_one_limit():
    port = {"tensor": "x", "name": "x", "kind": "json", "dtype": "object", "shape": [-1], "required": True}
    cells = np.array([json.dumps(labels(10**6)).encode()] * 100, object)
    with pytest.raises(DataError, match="may expand to 64 MiB"):
        tensors.to_model_input({"x": cells}, [port], False, ())


def test_one_long_text_does_not_widen_a_whole_tensor():
    port = {"tensor": "x", "name": "x", "kind": "tensor", "dtype": "str", "shape": [-1], "required": True}
    with pytest.raises(DataError, match="fixed-width text"):
        tensors.to_model_input({"x": np.array([b""] * 20_000 + [b"x" * 20_000], object)}, [port], False, ())


def test_one_long_text_does_not_widen_a_list_of_numbers():
    with bounded(10 << 20):
        assert casts.from_python([0] * 20_000 + ["x" * 20_000], "x").dtype == object


@pytest.mark.parametrize(
    "data",
    [[{str(n): 0} for n in range(10**4)], {"rows": [0] * 10**4, **dict.fromkeys(range(10**4), 0)}],
    ids=["a key for each record", "scalars beside a column"],
)
def test_a_table_that_is_nearly_all_gaps_is_refused(data):
    with pytest.raises(DataError, match="a table of"):
        limits.check_table(data)


HONEST = {
    "hashed features": lambda: scipy.sparse.csr_matrix(([1.0], [5], [0, 1]), (1, 2**24)),
    "a sparse vector in each row": lambda: [scipy.sparse.csr_matrix((1, 2**20))] * 200,
    "many flags": lambda: pd.Series(np.zeros(20_000_000, bool)),
    "no images": lambda: np.empty((0, 3, 4096, 4096)),
    "numbers as keys": lambda: dict.fromkeys(range(10**4)),
    "repeated labels": lambda: pd.Series(0, pd.Index([1, "a"] * 500)),
    "Arrow text": lambda: pd.Series(["a", None] * 500, dtype=pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
}


@pytest.mark.parametrize("kind", HONEST)
def test_large_and_sparse_inputs_pass(kind):
    value = HONEST[kind]()
    assert np.shape(codec.loads(codec.dumps(value))) == np.shape(value)


@pytest.mark.parametrize(("values", "dtype"), [([1.5], "<i8"), (["abc"], "<U2"), ([300], "|u1")])
def test_values_that_do_not_fit_their_type_are_refused(values, dtype):
    with pytest.raises(DataError):
        codec.loads(json.dumps(array(values, dtype)).encode())


def slots_of(node):
    """Each container and key in a JSON tree."""
    for key in node if isinstance(node, dict) else range(min(len(node), 4)):
        yield node, key
        if isinstance(node[key], (dict, list)):
            yield from slots_of(node[key])


SEEDS = [codec.dumps([value]) for value in (*VALUES.values(), *WITH_MORE.values())]
NUMBERS = [-1, 0, 2**24, 10**9, 2**31 - 1, 10**12, 2**63, 1e308]
TYPES = ["<U400000000", "|S0", "|V999999999", "O", "csc_matrix", "dia_array", "999999999h"]
REPLACEMENTS = st.sampled_from([*NUMBERS, *TYPES, None, "", [], {}, labels(10**9), labels(10**6)])


@pytest.mark.slow
@settings(max_examples=600)
@given(st.data())
def test_a_mutated_message_stays_within_the_memory_limit(data):
    """Some mutations leave a valid message. Any other error than DataError fails the test too."""
    seed = data.draw(st.sampled_from(SEEDS))
    end = seed.index(0)
    tree = json.loads(seed[:end])
    tail = bytearray(seed[end + 16 - end % 16 :])
    found = list(slots_of(tree))
    parts = st.sampled_from([json.dumps(node[key]) for node, key in found]).map(json.loads)
    for node, key in data.draw(st.lists(st.sampled_from(found), min_size=1, max_size=3)):
        node[key] = data.draw(REPLACEMENTS | parts)
    if tail:
        for position in data.draw(st.lists(st.integers(0, len(tail) - 1), max_size=3)):
            tail[position] = 0x7F
    text = json.dumps(tree).encode()
    with bounded(2 * limits.FREE_BYTES), contextlib.suppress(DataError):
        codec.loads(text + bytes(16 - len(text) % 16) + tail, hinted=())


@pytest.fixture
def zone_file(tmp_path):
    """A real zone, so that a message which reached it would decode."""
    return shutil.copy(dateutil.tz.gettz("Europe/Berlin")._filename, tmp_path / "zone")


@pytest.mark.parametrize("form", ["dateutil/{}", "dateutil/:{}", "dateutil/../../..{}", "{}"])
@pytest.mark.parametrize("tag", ["zoned", "datetime", "time", "arrow", "period", "strings"])
def test_a_zone_is_never_a_path(zone_file, tag, form):
    zone = form.format(zone_file)
    nodes = {
        "zoned": {"utc": array([0], "<M8[ns]"), "zone": zone},
        "datetime": {"value": "2024-01-01T00:00:00+00:00", "zone": zone},
        "time": {"value": "00:00:00", "zone": zone},
        "arrow": arrow(pa.array([0], pa.timestamp("s", zone))),
        "period": {"ordinals": array([0]), "dtype": f"datetime64[ns, {zone}]"},
        "strings": {"values": ["2024-01-01"], "dtype": f"datetime64[ns, {zone}]"},
    }
    reason = "not one of the encoding" if "dtype" in nodes[tag] else "not a name in the tz database"
    with pytest.raises(DataError, match=reason):
        codec.loads(json.dumps({"$": tag, **nodes[tag]}).encode())


def test_a_zone_of_dateutil_passes():
    moments = pd.Series(pd.date_range("2024-01-01", periods=1, tz="dateutil/Europe/Berlin"))
    assert codec.loads(codec.dumps(moments)).dtype == moments.dtype


RAN = []


class Hooked(pydantic.BaseModel):
    notes: list = pydantic.Field(default_factory=lambda: RAN.append("default_factory"))

    def model_post_init(self, context):
        RAN.append("model_post_init")


class Serializing(pydantic.BaseModel):
    @pydantic.computed_field
    def ran(self) -> None:
        RAN.append("computed_field")


class Colour(enum.Enum):
    RED = 1

    @classmethod
    def _missing_(cls, value):
        RAN.append("_missing_")


@dataclasses.dataclass
class Handle:
    path: str

    def __hash__(self):
        RAN.append("__hash__")
        return 0

    def __del__(self):
        RAN.append("__del__")


class Cache(dict):
    def items(self):
        RAN.append("items")


class Quantity(np.ndarray):
    def __array_finalize__(self, source):
        RAN.append("__array_finalize__")


NAMING = {
    "Hooked": {"$": "pydantic", "fields": {}},
    "Serializing": {"$": "pydantic", "fields": {}},
    "Colour": {"$": "enum", "value": 2},
    "Handle": {"$": "dataclass", "fields": {"path": "x"}},
    "Cache": {"$": "enum", "base": "dict", "value": {}},
    "Quantity": {"$": "enum", "base": "ndarray", "value": array([1])},
}


def request_naming(kind, in_a_set):
    node = {**NAMING[kind], "module": __name__, "class": kind}
    return json.dumps({"$": "set", "values": [node]} if in_a_set else node).encode()


@pytest.fixture
def ran():
    RAN.clear()
    return RAN


@pytest.mark.parametrize(
    ("kind", "in_a_set"),
    [*((kind, False) for kind in ("Hooked", "Serializing", "Handle", "Cache", "Quantity")), ("Handle", True)],
)
def test_decoding_and_returning_an_object_runs_no_code_of_its_class(ran, kind, in_a_set):
    codec.dumps(codec.loads(request_naming(kind, in_a_set), hinted=()), result=True)
    gc.collect(0)
    assert ran == []


@pytest.mark.parametrize(
    ("kind", "in_a_set"),
    [*((kind, True) for kind in ("Hooked", "Serializing", "Colour", "Cache", "Quantity")), ("Colour", False)],
)
def test_refusing_an_object_runs_no_code_of_its_class(ran, kind, in_a_set):
    with pytest.raises(DataError):
        codec.loads(request_naming(kind, in_a_set), hinted=())
    gc.collect(0)
    assert ran == []


@pytest.mark.parametrize("value", [Answer(label="x", scores=[]), Point(1.0, ()), Pair(1, 2), Colour.RED])
def test_a_request_keeps_a_class_that_has_no_hooks(value):
    assert type(codec.loads(codec.dumps(value), hinted=())) is type(value)


def test_a_request_keeps_a_class_that_the_models_hint_asks_for():
    class Query(pydantic.BaseModel):
        part: Serializing | None

    assert type(codec.loads(codec.dumps(Serializing()), hinted=classes.in_hint(list[Query]))) is Serializing
