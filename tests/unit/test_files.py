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
from support.recordio import framed

from mlflow_triton.files import readers, recordio
from mlflow_triton.files.chunks import ReadOptions
from mlflow_triton.inference.spec import ModelSpec
from mlflow_triton.runtime import DataError
from mlflow_triton.schema import ModelKind

TYPES = {"zip code": "string", "amount": "double", "count": "long", "member": "boolean", "since": "datetime"}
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


def model_of(types):
    signature = {"inputs": [{"name": name, "type": each} for name, each in types.items()]}
    return ModelSpec("m", {}, {}, model_kind=ModelKind.PYFUNC, signature=signature)


def read(tmp_path, content, types=TYPES, **options):
    (tmp_path / "f.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return readers.read_whole(tmp_path / "f.csv", ReadOptions(model_of(types), **options))[0]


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
        ("count,", "amount,count,", "The column 'amount' is there twice"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, old, new, said):
    with pytest.raises(DataError, match=said):
        read(tmp_path, CLEAN.replace(old, new))


def test_a_date_format_decides_an_ambiguous_date(tmp_path):
    dated = read(tmp_path, "d\n01/02/2024", {"d": "datetime"}, date_format="%d/%m/%Y")
    assert dated["d"].tolist() == [pd.Timestamp("2024-02-01")]


def test_a_first_line_of_text_that_could_be_a_header_is_refused(tmp_path):
    with pytest.raises(DataError, match="could be a header or data"):
        read(tmp_path, "review\ngood", {"text": "string"})


@pytest.mark.parametrize(("header", "texts"), [(True, ["good"]), (False, ["review", "good"])])
def test_the_header_option_decides_what_such_a_line_is(tmp_path, header, texts):
    assert read(tmp_path, "review\ngood", {"text": "string"}, header=header)["text"].tolist() == texts


def test_a_record_that_is_larger_than_a_chunk_is_refused(tmp_path):
    with pytest.raises(DataError, match="record at line 3 is larger than"):
        read(tmp_path, CLEAN.replace("é", "e" * 500), max_bytes=100)


def test_a_recordio_payload_may_hold_the_magic_number():
    payload = b"abcd" + recordio.MAGIC + b"e"
    assert list(recordio.records(io.BytesIO(framed(payload, b"")), 99)) == [payload, b""]


def test_recordio_that_is_cut_short_is_refused():
    with pytest.raises(DataError, match="ends in the middle of record 2"):
        list(recordio.records(io.BytesIO(framed(b"whole", b"cut short")[:-6]), 99))


ROWS = st.lists(
    st.tuples(st.text('ab ,;"\né', min_size=1, max_size=8), st.floats(allow_nan=False)), min_size=1, max_size=20
)


@given(ROWS, st.integers(60, 200), st.sampled_from(["csv", "jsonl", "json"]), st.booleans())
def test_no_cut_between_chunks_changes_a_value(rows, max_bytes, file_format, untidy):
    records = [json.dumps({"s": s, "x": x}, ensure_ascii=False) for s, x in rows]
    table = io.StringIO()
    untidy_rows = [("", "", "")] if untidy else []  # such a row has its chunk read cell by cell
    csv.writer(table, lineterminator="\n").writerows([("s", "x"), *untidy_rows, *rows])
    content = {"csv": table.getvalue(), "jsonl": "\n".join(records), "json": f"[{', '.join(records)}]"}[file_format]
    model = model_of({"s": "string", "x": "double"})
    chunks = readers.read_chunks(io.BytesIO(content.encode()), file_format, ReadOptions(model, max_bytes))
    parsed = [chunk() for chunk in chunks]
    frames = [readers.model_input(each.data, model) for each in parsed if each.count]
    assert_same(pd.concat(frames, ignore_index=True), pd.DataFrame(rows, columns=["s", "x"]))
