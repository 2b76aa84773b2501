"""No row of a CSV file vanishes, and none changes its meaning."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlflow_triton import text
from mlflow_triton.files import readers
from mlflow_triton.files.chunks import ReadOptions
from mlflow_triton.inference.spec import ModelSpec
from mlflow_triton.runtime import DataError
from mlflow_triton.schema import ModelKind

TEXT, NUMBERS, DATES = {"text": "string"}, {"a": "double", "b": "double"}, {"d": "datetime"}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives the frame; a number as a key means an unnamed column. `read.warnings` has the last warnings."""
    folder = tmp_path_factory.mktemp("files")

    def read(content, kinds, name="f.csv", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        columns = [{"type": kind} | ({"name": key} if isinstance(key, str) else {}) for key, kind in kinds.items()]
        signature = {"inputs": columns}
        model, read.warnings = ModelSpec("m", {}, {}, model_kind=ModelKind.PYFUNC, signature=signature), []
        return readers.read_whole(folder / name, ReadOptions(model, warn=read.warnings.append, **options))[0]

    return read


WORDS = st.sampled_from(["text", "Text!", "a", "b", "NA", "1", "=1", " ", ",", ";", "\t", "|", '"', "\n", "é", "я"])
CELLS = {
    "string": st.none() | st.lists(WORDS, min_size=1, max_size=3).map("".join),
    "double": st.none() | st.floats(allow_nan=False),
    "long": st.integers(-(2**63), 2**63 - 1),
    "boolean": st.booleans(),
}


@st.composite
def tables(draw):
    kinds = dict(zip(["text", "a", "b"], draw(st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=3))))
    return kinds, draw(st.lists(st.tuples(*(CELLS[kind] for kind in kinds.values())), min_size=1, max_size=8))


@settings(max_examples=300)
@given(
    tables(),
    st.fixed_dictionaries(
        {
            "index": st.booleans(),
            "sep": st.sampled_from(",;\t|"),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        }
    ),
    st.sampled_from([120, 1 << 20]),
)
def test_a_table_that_pandas_writes_gives_one_record_for_each_row(read, table, options, max_bytes):
    kinds, rows = table
    frame = pd.DataFrame(rows, columns=list(kinds), dtype=object)
    content = frame.to_csv(**options)
    # Empty rows at the very end look like a spreadsheet's padding. They are left out, and counted.
    padding = content.count("\n", len(content.rstrip(f"{options['sep']} \t\r\n"))) - 1
    got = read(content, kinds, max_bytes=max_bytes)
    records = [tuple(None if pd.isna(cell) else cell for cell in row) for row in got.itertuples(index=False)]
    assert records == rows[: len(rows) - padding]
    assert [int(warning.split()[1]) for warning in read.warnings] == ([padding] if padding else [])


@pytest.mark.parametrize("max_bytes", [8, 1 << 20])
def test_a_row_without_values_keeps_its_place(read, max_bytes):
    frame = pd.DataFrame({"a": [np.nan, 1, *[np.nan] * 9, 3], "b": [np.nan, 1, *[np.nan] * 9, 3]})
    pd.testing.assert_frame_equal(read(frame.to_csv(index=False), NUMBERS, max_bytes=max_bytes), frame)


def test_a_first_row_without_values_keeps_its_place_without_a_header(read):
    assert read(",\n1,2\n", NUMBERS).fillna(0).to_numpy().tolist() == [[0, 0], [1, 2]]


@pytest.mark.parametrize(
    ("content", "kinds", "options"),
    [
        ("a,b\n1,1\n3,3\n,\n,\n", NUMBERS, {"max_bytes": 5}),
        ("a,b\n1,1\n,\n,\n3,3\n", {"a": "long", "b": "double"}, {}),
        ("a,b\n1,1\n,\n,\n3,3\n", NUMBERS, {"model_takes": lambda data: data.notna().all(axis=None)}),
    ],
    ids=["at the end", "against the signature", "refused by the model"],
)
def test_lines_without_values_that_are_skipped_are_counted(read, content, kinds, options):
    assert read(content, kinds, **options)["a"].tolist() == [1, 3]
    assert "Skipped 2 lines without values" in read.warnings[0]


def test_blank_lines_in_one_column_are_counted(read):
    assert read('text\n\na\n\n"b\n\nc"\n\n', TEXT)["text"].tolist() == ["a", "b\n\nc"]
    assert "Skipped 2 lines without values" in read.warnings[0]


def test_a_stray_quote_swallows_no_records(read):
    with pytest.raises(DataError, match="quote that opens at line 2 closes in the middle of a cell"):
        read('id\ttext\n1\t"Best film\n2\tboring\n3\tthe "end"\n4\tfine\n', TEXT, "f.tsv")


def test_a_first_row_that_only_resembles_the_name_is_named(read):
    read("Text!\nok\n", TEXT)
    assert "['Text!'], was taken for the header" in read.warnings[0]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_in_another_script(read, encoding):
    rows = ["Привет мир как дела сегодня"] * 50
    assert read("\n".join(["text", *rows]).encode(encoding), TEXT)["text"].tolist() == rows


@pytest.mark.parametrize("content", ['a,b\n"1,234.5","12,000"\n', "a;b\n1.234,5;12.000\n"])
def test_a_number_with_both_marks_shows_what_a_lone_mark_means(read, content):
    assert read(content, NUMBERS).to_numpy().tolist() == [[1234.5, 12000]]


def test_a_delimiter_may_end_each_line_of_a_file_without_a_header(read):
    assert read("1,2,\n3,4,\n", NUMBERS).to_numpy().tolist() == [[1, 2], [3, 4]]
    assert "the empty column 3 was left out" in read.warnings[0]


def test_a_late_value_after_such_a_delimiter_is_refused(read):
    with pytest.raises(DataError, match="At line 2001: It has 3 cells, not 2"):
        read("1,2,\n" * 2000 + "3,4,5\n", NUMBERS)


def test_a_json_document_that_is_named_as_json_lines_is_called_one(read):
    with pytest.raises(DataError, match="At line 1: .* name it .json"):
        read(json.dumps([{"text": "a"}], indent=1), TEXT, "f.jsonl")


def test_a_first_missing_value_is_no_header(read):
    assert read('""\n1.5\n', {"a": "double"})["a"].fillna(0).tolist() == [0, 1.5]


@pytest.mark.parametrize(("content", "role"), [("0,1\n2,3\n", "a record"), ("0,1\n2.5,3\n", "the header")])
def test_a_first_row_that_could_be_pandas_column_numbers_is_named(read, content, role):
    read(content, {0: "double", 1: "double"})
    assert f"was taken for {role}" in read.warnings[0]


@pytest.mark.parametrize("header", [None, True])
def test_one_column_of_another_name_beside_pandas_index(read, header):
    assert read(",x\n0,1.5\n1,2.5\n", {0: "double"}, header=header)[0].tolist() == [1.5, 2.5]


def test_a_carriage_return_does_not_make_two_records_of_one(read):
    with pytest.raises(DataError, match="Line 2002 has a carriage return outside quotes"):
        read("text\n" + "a\n" * 2000 + "b\rc\n", TEXT)


def test_a_given_header_is_the_first_row_even_if_a_record_looks_like_one(read):
    got = read("comment\ngreat\nawful\nText!\nok\n", TEXT, header=True)
    assert got["text"].tolist() == ["great", "awful", "Text!", "ok"]


@pytest.mark.parametrize(
    ("content", "kinds"),
    [
        ("comment\ngreat\nawful\nText!\nok\n", TEXT),
        ("great\ntext\nok\n", TEXT),
        ("id,comment\n1,great\n2,text\n3,ok\n", TEXT),
        (",comment\n0,text\n1,ok\n", TEXT),
        ("1,2\n3,4\na,b\n5,6\n", NUMBERS),
    ],
)
def test_a_header_below_possible_records_is_refused(read, content, kinds):
    with pytest.raises(DataError, match="could be the header, but the lines above it could be records"):
        read(content, kinds)


def column_of_another_name(cells):
    return pd.DataFrame({"comment": ["first", *cells, "last"]}, dtype=object).to_csv(index=False)


def holds_no_name(cell):
    return cell is None or "text" not in re.split(r"\W", cell)


@settings(max_examples=300)
@given(st.lists(CELLS["string"].filter(holds_no_name), min_size=2, max_size=6))
@example(["great", "awful", "plain;text", "ok;fine"])
def test_no_row_of_a_column_of_another_name_vanishes(read, cells):
    assert len(read(column_of_another_name(cells), TEXT, header=True)) == len(cells) + 2


@pytest.mark.parametrize("before", [[], ["great"], ["great", None], ["great", " "], [None, "great", None]], ids=str)
def test_the_models_name_inside_such_a_column_is_refused(read, before):
    with pytest.raises(DataError, match="could be the header, but the lines above it could be records"):
        read(column_of_another_name([*before, "text", "ok"]), TEXT, header=True)


def test_a_record_that_resembles_several_names_stays_a_record(read):
    content = "x,y\nfoo,bar\nText!,Title?\nok,fine\n"
    with pytest.raises(DataError, match="needs the columns"):
        read(content, {"text": "string", "title": "string"}, header=True)


@pytest.mark.parametrize("title", ["Reviews\n\n", 'Reviews\n""\n', "# Exported: today\n# Source: shop\n"])
def test_a_title_that_is_set_apart_is_skipped_with_a_warning(read, title):
    assert read(f"{title}text\ngreat\n", TEXT)["text"].tolist() == ["great"]
    assert "header is on line 3" in read.warnings[0]


@pytest.mark.parametrize("rows_before", [0, 50_000])
@pytest.mark.parametrize(
    ("value", "encoding"),
    [
        ("Привет мир", "Windows-1251"),
        ("Да или нет? Конечно же отлично", "Windows-1251"),
        ("ação", "Windows-1252"),
        ("こんにちは世界", "CP932"),
        *((value, "Windows-1252") for value in ("José", "€5", "ñ", "25°C £3", "çà et là", "ÄÖÜ äöü ß")),
        *((value, "Windows-1252") for value in ("••••1234", "——————", "££££", "hea öö", "Çà va")),
    ],
)
def test_a_code_page_is_guessed_and_named(read, value, encoding, rows_before):
    content = "text\n" + "plain text\n" * rows_before + value
    assert read(content.encode(encoding), TEXT)["text"].iloc[-1] == value
    assert f"read as {encoding}" in read.warnings[0]


@pytest.mark.parametrize(
    ("name", "content"), [("f.csv", "text\nŁódź"), ("f.jsonl", '{"text": "Łódź"}'), ("f.json", '[{"text": "Łódź"}]')]
)
def test_a_named_encoding_is_used(read, name, content):
    assert read(content.encode("cp1250"), TEXT, name, encoding="cp1250")["text"].tolist() == ["Łódź"]


def test_one_stray_byte_does_not_garble_a_utf8_file(read):
    with pytest.raises(DataError, match="At line 52, the text is not utf-8"):
        read(("text\n" + "café Müller\n" * 50).encode() + b"it\x92s\n", TEXT)


def test_a_cell_cannot_choose_the_encoding(read):
    cell = "<meta charset=windows-1251> é"
    assert read(f"text\n{cell}\n", TEXT)["text"].tolist() == [cell]


def test_bytes_of_another_encoding_are_refused_with_their_line(read):
    with pytest.raises(DataError, match="At line 200002, the text is not utf-8"):
        read(("text\n" + "été\n" * 200_000).encode() + "été\n".encode("cp1252"), TEXT)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_whole_file_is_decoded(encoding):
    assert text.decode("name: café\r\n".encode(encoding), "f") == "name: café\r\n"


@pytest.mark.parametrize("name", ["f.xlsx", "f.csv"])
def test_a_spreadsheet_is_called_one(read, name):
    with pytest.raises(DataError, match="It is a spreadsheet .*Save"):
        read(b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x81\x8d", TEXT, name)


@pytest.mark.parametrize("name", ["f.csv", "f.jsonl"])
@pytest.mark.parametrize(("proof", "meant"), [("15/01/2023", "2021-07-04"), ("01/15/2023", "2021-04-07")])
def test_a_column_shows_whether_the_day_is_first_however_late(read, name, proof, meant):
    values = ["04/07/2021"] * 30 + [proof]
    lines = ["d", *values] if name == "f.csv" else [json.dumps({"d": value}) for value in values]
    got = read("\n".join(lines), DATES, name, max_bytes=100)
    assert got["d"].tolist() == [pd.Timestamp(meant)] * 30 + [pd.Timestamp("2023-01-15")]


@pytest.mark.parametrize(
    "written",
    [
        "Sun Jan 15 2023 10:00:00 GMT+0200 (Eastern European Time)",
        "2023-01-15 10:00 UTC+2",
        "15/01/2023 03:00 GMT-05:00",
    ],
)
def test_an_offset_after_gmt_counts_east(read, written):
    assert read(f"d\n{written}\n", DATES)["d"].tolist() == [pd.Timestamp("2023-01-15 08:00")]


def test_minutes_in_the_place_of_the_month_are_refused(read):
    with pytest.raises(DataError, match="the month is %m"):
        read("d\n04/07/2021\n", DATES, date_format="%d/%M/%Y")


def test_an_impossible_date_is_no_proof(read):
    with pytest.raises(DataError, match="'04/07/2021': the date is ambiguous"):
        read("d\n04/07/2021\n31/02/2021\n", DATES)


def test_one_column_is_no_proof_for_another(read):
    with pytest.raises(DataError, match="'e' holds '04/07/2021': the date is ambiguous"):
        read("d,e\n15/01/2023,04/07/2021\n", {"d": "datetime", "e": "datetime"})


def test_a_column_that_contradicts_itself_is_refused(read):
    with pytest.raises(DataError, match="^The column 'd' has the day first in '15/01/2023' and the month first in"):
        read("d\n15/01/2023\n" + "2020-01-01\n" * 30 + "01/15/2023\n", DATES, max_bytes=100)


def test_a_date_in_a_json_request_must_be_iso(read):
    content = json.dumps({"dataframe_records": [{"d": "2023-01-14"}, {"d": "15/01/2023"}]})
    with pytest.raises(DataError, match="'d' takes dates written as YYYY-MM-DD .* row 1 holds '15/01/2023'"):
        read(content, DATES, "f.json")


def test_times_of_different_zones_in_a_json_request_become_utc(read):
    content = json.dumps([{"d": "2023-01-14T12:00+01:00"}, {"d": "2023-01-14T13:00+02:00"}])
    assert {moment.timestamp() for moment in read(content, DATES, "f.json")["d"]} == {1673694000}


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_kept_column_does_not_hide_the_delimiter_when_the_model_has_no_signature(read, delimiter):
    frame = read("id,a,b\n7,1,2\n".replace(",", delimiter), {}, keep=["id"])
    assert frame.to_dict("list") == {"a": [1], "b": [2]}
