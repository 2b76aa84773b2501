"""Files as people save them read like clean ones, or fail with the cause."""

import csv
import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.models import assert_same

from mlflow_triton.files import readers
from mlflow_triton.files.chunks import ReadOptions
from mlflow_triton.inference.spec import ModelSpec
from mlflow_triton.runtime import DataError
from mlflow_triton.schema import ModelKind

KINDS = {"zip code": "string", "amount": "double", "count": "long", "member": "boolean", "since": "datetime"}
CLEAN = 'zip code,amount,count,member,since\n007,1234.5,3,true,2024-01-31\n"é\nx",,9007199254740993,false,2024-12-13\n'
EXPECTED = pd.DataFrame(
    {
        "zip code": ["007", "é\nx"],
        "amount": [1234.5, np.nan],
        "count": [3, 2**53 + 1],
        "member": [True, False],
        "since": pd.to_datetime(["2024-01-31", "2024-12-13"]).as_unit("ns"),
    }
)


def read(tmp_path, content, kinds=KINDS, name="f.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    model = ModelSpec(
        "m",
        {},
        {},
        model_kind=ModelKind.PYFUNC,
        signature={"inputs": [{"name": key, "type": kind} for key, kind in kinds.items()]},
    )
    return readers.read_whole(tmp_path / name, ReadOptions(model, **options))[0]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1234.5", "1.234,5"),
        CLEAN.replace(",", ";").replace(".5", ",5"),
        CLEAN.replace(",", "\t"),
        "Customers, March\n\n" + CLEAN.replace("31\n", "31\n\n,,,,\n") + "\n \n",
        CLEAN.replace("zip code,amount", " ZIP_Code , Amount"),
        EXPECTED.assign(extra="a,b").iloc[:, ::-1].to_csv(),
        EXPECTED.iloc[:, ::-1].to_csv(index=False).replace(",", ", "),
        CLEAN.partition("\n")[2],
        CLEAN.replace(",,", ", N/A ,").replace("true", "Yes").replace("false", "N").replace(",3,", ", 3.0 ,"),
        CLEAN.replace("1234.5", '"1,234.50"')
        .replace("2024-01-31", "31/01/2024")
        .replace("2024-12-13", '"Dec 13, 2024"'),
    ],
    ids=lambda content: repr(content[:14]),
)
def test_the_same_table_however_it_was_saved(tmp_path, content):
    assert_same(read(tmp_path, content), EXPECTED)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("2024-12-13", "01/02/2024", "At line 3: The column 'since' holds '01/02/2024': the date is ambiguous"),
        ("1234.5", '"1,234"', "At line 2: .*decimal mark or a thousands mark"),
        (",3,", ",3.5,", "not a whole number"),
        (",3,", ",0x10,", "not a number"),
        (",3,", ",,", "no missing value"),
        ("true,", "true,,", "It has 6 cells, not 5"),
        ('x"', "x", "quote that opens at line 3 never closes"),
        ("amount", "sum", r"needs the columns \['amount'\]"),
        ("count,", "Amount,amount,count,", "there twice|cells"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, old, new, said):
    with pytest.raises(DataError, match=said):
        read(tmp_path, CLEAN.replace(old, new))


def test_options_settle_what_is_ambiguous(tmp_path):
    dated = read(tmp_path, "d\n01/02/2024", {"d": "datetime"}, date_format="%d/%m/%Y")
    assert dated["d"].tolist() == [pd.Timestamp("2024-02-01")]
    with pytest.raises(DataError, match="could be a header or data"):
        read(tmp_path, "review\ngood", {"text": "string"})
    assert [len(read(tmp_path, "review\ngood", {"text": "string"}, header=each)) for each in (True, False)] == [1, 2]
    with pytest.raises(DataError, match="record at line 3 is larger than"):
        read(tmp_path, CLEAN.replace("é", "e" * 500), max_bytes=100)


ROWS = st.lists(
    st.tuples(st.text('ab ,;"\né', min_size=1, max_size=8), st.floats(allow_nan=False)), min_size=1, max_size=20
)


@given(ROWS, st.integers(60, 200), st.sampled_from(["csv", "jsonl", "json"]), st.booleans())
def test_no_cut_between_pieces_changes_a_value(tmp_path_factory, rows, max_bytes, kind, untidy):
    text, frame = io.StringIO(), pd.DataFrame(rows, columns=["s", "x"])
    if kind == "csv":  # an untidy row sends its piece cell by cell
        csv.writer(text, lineterminator="\n").writerows([("s", "x"), *[("", "", "")] * untidy, *rows])
    else:
        records = [json.dumps({"s": s, "x": x}, ensure_ascii=False) for s, x in rows]
        text.write("\n".join(records) if kind == "jsonl" else f"[{', '.join(records)}]")
    model = ModelSpec(
        "m",
        {},
        {},
        model_kind=ModelKind.PYFUNC,
        signature={"inputs": [{"name": "s", "type": "string"}, {"name": "x", "type": "double"}]},
    )
    pieces = [
        piece()
        for piece in readers.read_chunks(io.BytesIO(text.getvalue().encode()), kind, ReadOptions(model, max_bytes))
    ]
    assert_same(
        pd.concat([readers.model_input(each.data, model) for each in pieces if each.count], ignore_index=True), frame
    )
