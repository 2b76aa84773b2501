"""The gateway's quick reader of JSON tables gives MLflow's frame, or leaves the request to MLflow."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow.models.utils import _enforce_schema
from mlflow.pyfunc.scoring_server import infer_and_parse_data
from mlflow.types import ColSpec, Schema

from mlflow_triton.gateway.tables import plain_frame

pytestmark = pytest.mark.core

WHOLE = st.integers(-(2**65), 2**65) | st.integers(-5, 5)
CELLS = {
    "double": st.floats() | WHOLE,
    "float": st.floats(-1e30, 1e30) | WHOLE,
    "long": WHOLE,
    "integer": st.integers(-(2**32), 2**32),
    "boolean": st.booleans(),
    "string": st.text("a7é", max_size=2),
}


@st.composite
def requests(draw):
    kinds = draw(st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=3))
    names = [f"c{position}" for position in range(len(kinds))]
    has_strays = draw(st.sampled_from([False, False, True]))
    cells = [CELLS[kind] | st.sampled_from([None, "1", True, [1]]) if has_strays else CELLS[kind] for kind in kinds]
    rows = draw(st.lists(st.tuples(*cells).map(list), min_size=1, max_size=3))
    forms = [
        {"dataframe_records": [dict(zip(names[::-1], row[::-1])) for row in rows]},
        {"dataframe_split": {"columns": names, "data": rows}},
        {"dataframe_split": {"columns": names, "data": rows, "index": [0, 1, 5][: len(rows)]}},
    ]
    return draw(st.sampled_from(forms)), Schema(list(map(ColSpec, kinds, names)))


@settings(max_examples=300)
@given(requests())
def test_a_frame_that_it_gives_is_mlflows(case):
    document, schema = case
    ours = plain_frame(document, schema.to_dict())
    if ours is not None:
        theirs = _enforce_schema(infer_and_parse_data(document, schema), schema)
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


@pytest.mark.parametrize("row", [{"a": 1.5, "b": 2}, {"a": 1, "b": "x", "c": True}])
def test_it_takes_a_plain_row(row):
    types = {int: "long", float: "double", str: "string", bool: "boolean"}
    columns = [{"name": name, "type": types[type(cell)]} for name, cell in row.items()]
    assert plain_frame({"dataframe_records": [row], "params": {}}, columns).to_dict("records") == [row]
