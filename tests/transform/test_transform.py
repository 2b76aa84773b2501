"""`mlflow-triton transform` on one machine: formats, options, bad records and reruns."""

import gzip
import io
import json
import types

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.forks import cli
from support.models import THIS_PYTHON, save_pyfunc, write_files
from support.proxy import proxy
from support.recordio import framed, protobuf_record
from support.stores import Bucket

from mlflow_triton import Settings, transform
from mlflow_triton.errors import InvalidInput, NotFound

FRAME = pd.DataFrame(
    {"id": [f"{n:03}" for n in range(200)], "text": ["=1+1", "-2", *["a"] * 198], "x": np.arange(200) / 8}
)
DOUBLED = pd.DataFrame({"id": FRAME.id, "said": FRAME.text, "twice": FRAME.x * 2}).to_dict("records")
DOUBLER = """
assert (model_input.x >= 0).all(), 'negative'
return pd.DataFrame({'said': model_input.text, 'twice': model_input.x * 2})
"""
TWO_ROWS = "1,2,3\n4,5,6\n"


@pytest.fixture(scope="module")
def doubler(zoo, tmp_path_factory):
    path = save_pyfunc(tmp_path_factory.mktemp("model"), DOUBLER.strip(), input_example=FRAME[["text", "x"]][2:4])
    return zoo.client().create_deployment("doubler", path, config=THIS_PYTHON)["name"]


def strict_json(content):
    return json.loads(content, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def json_lines(path):
    return [strict_json(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def every_format(zoo, doubler, tmp_path_factory):
    """The command's run on a file of each format, in many chunks, with the output inside the input."""
    files = {
        "a.csv": FRAME.to_csv(index=False),
        "deep/b.tsv.gz": gzip.compress(FRAME.to_csv(sep="\t", index=False).encode()),
        "c.jsonl": "\n".join(map(json.dumps, FRAME.to_dict("records"))),
        "d.json": json.dumps(FRAME.to_dict("records"), indent=1),
        "e.parquet": FRAME.to_parquet(),
        "empty.csv": "",
        "_SUCCESS": "",
    }
    source = write_files(tmp_path_factory.mktemp("formats"), files)
    flags = ["--input", source, "--output", source / "out", "--keep", "id", "--max-payload-mb", 0.001]
    printed = cli("mlflow-triton", "transform", doubler, *flags, env=zoo.env).stdout
    return types.SimpleNamespace(out=source / "out", printed=printed)


def test_the_command_reports_the_rows_and_the_files(every_format):
    assert every_format.printed.startswith("Scored 1,000 rows in 6 files")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("c.jsonl.out", json_lines),
        ("d.json.out", lambda path: strict_json(path.read_text())),
        ("e.parquet.out", lambda path: pd.read_parquet(path).to_dict("records")),
    ],
    ids=["jsonl", "json", "parquet"],
)
def test_an_output_has_the_format_the_order_and_the_ids_of_its_input(every_format, name, read):
    assert read(every_format.out / name) == DOUBLED


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv.out", ","), ("deep/b.tsv.gz.out", "\t")])
def test_a_delimited_output_has_them_too_and_no_formula(every_format, name, delimiter):
    written = pd.read_csv(every_format.out / name, sep=delimiter, dtype={"id": str})
    assert written.to_dict("records") == [{**DOUBLED[0], "said": "'=1+1"}, *DOUBLED[1:]]


def test_a_rerun_scores_only_the_file_that_has_changed(run):
    run("rows", {"a.csv": TWO_ROWS, "b.csv": TWO_ROWS})
    summary = run("rows", {"b.csv": "7,8,9\n"})
    assert {file.path: file.skipped for file in summary.files} == {"a.csv": True, "b.csv": False}
    assert summary.rows == 1


def test_a_rerun_replaces_an_output_that_was_cut_short(run, out):
    run("rows", {"a.csv": TWO_ROWS})
    (out / "a.csv.out").write_text("1,2")
    run("rows", {})
    assert (out / "a.csv.out").read_text() == TWO_ROWS


def test_another_encoding_scores_the_file_again(run, out):
    run("table", {"a.csv": "in_n,in_x,in_s\n1,1,Łódź\n".encode("cp1250")})
    run("table", {}, encoding="cp1250")
    assert "Łódź" in (out / "a.csv.out").read_text()


@pytest.mark.parametrize("output", [".", "out"])
def test_an_output_inside_the_input_is_no_input(zoo, tmp_path, output):
    write_files(tmp_path, {"a.csv": TWO_ROWS})
    options = {"target": f"triton://{zoo.address}", "content_type": "csv"}
    transform("rows", tmp_path, tmp_path / output, **options)
    assert [file.path for file in transform("rows", tmp_path, tmp_path / output, **options).files] == ["a.csv"]


def test_settings_give_the_address_and_the_credentials(run, zoo):
    with proxy(zoo.address) as front:
        run("rows", {"a.csv": TWO_ROWS}, target="triton", settings=Settings(url=front.address, token="ours"))
    assert {headers["Authorization"] for _, headers, *_ in front.seen} == {"Bearer ours"}


def test_a_model_that_is_not_served_is_not_waited_for(run):
    with pytest.raises(NotFound, match="absent"):
        run("absent", {"a.csv": TWO_ROWS})


WITH_BAD_RECORDS = {"a.csv": 'id,text,x\n1,"two\nlines",1\n2,b,-1\n3,c,oops\n\n4,d,4\n'}


def test_the_first_bad_record_stops_the_job_and_leaves_no_file(run, doubler, out):
    with pytest.raises(InvalidInput, match="a.csv: At line 4: The model raised AssertionError: negative"):
        run(doubler, WITH_BAD_RECORDS)
    assert not [path for path in out.rglob("*") if path.is_file()]


def test_skipped_records_are_counted(run, doubler):
    summary = run(doubler, WITH_BAD_RECORDS, on_error="skip")
    assert summary.rows == 4
    assert summary.rejected == 2


def test_skipped_records_leave_rows_without_values(run, doubler, out):
    run(doubler, WITH_BAD_RECORDS, on_error="skip", keep="id")
    assert (out / "a.csv.out").read_text() == 'id,said,twice\n"1","two\nlines",2\n"2",,\n"3",,\n"4","d",8\n'


def test_skipped_records_are_listed_with_their_lines(run, doubler, out):
    run(doubler, WITH_BAD_RECORDS, on_error="skip")
    listed = {each["at"]: each["record"] for each in json_lines(out / "a.csv.rejects")}
    assert listed == {"line 4": "2,b,-1", "line 5": "3,c,oops"}


def test_records_that_are_skipped_before_any_result_keep_their_rows(run, doubler, out):
    files = {"b.jsonl": '{"text": 1\n{"text": "a", "x": "no"}\n{"text": "a", "x": 1}\n'}
    run(doubler, files, on_error="skip", max_payload_mb=30 / 2**20, accept="application/x-parquet")
    assert pd.read_parquet(out / "b.jsonl.out")["twice"].fillna(-1).tolist() == [-1, -1, 2]


def test_a_row_without_values_is_scored(run):
    assert run("rows", {"a.csv": "1,2,3\n,,\n4,5,6\n"}).rows == 3


@pytest.mark.parametrize(
    ("options", "requests"),
    [({}, 1), ({"strategy": "single"}, 2), ({"max_payload_mb": 7 / 2**20}, 2), ({"split": "none"}, 1)],
    ids=str,
)
def test_the_options_decide_how_many_requests_a_file_takes(run, zoo, options, requests):
    with proxy(zoo.address) as front:
        run("rows", {"a.csv": TWO_ROWS}, target=f"triton://{front.address}", **options)
    assert sum("infer" in path for path, *_ in front.seen) == requests


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({}, TWO_ROWS),
        ({"split": "none", "accept": "text/tab-separated-values"}, "1\t2\t3\n4\t5\t6\n"),
        (
            {"strategy": "single", "assemble_with": "none", "accept": "application/json"},
            '[{"out":[1.0,2.0,3.0]},{"out":[4.0,5.0,6.0]}]',
        ),
        (
            {"max_payload_mb": 7 / 2**20, "accept": "json", "assemble_with": "line"},
            '[{"out":[1.0,2.0,3.0]}]\n[{"out":[4.0,5.0,6.0]}]\n',
        ),
    ],
    ids=["default", "tsv", "no newline", "a list for each reply"],
)
def test_the_options_shape_the_output(run, out, options, written):
    run("rows", {"data": TWO_ROWS}, content_type="text/csv", **options)
    assert (out / "data.out").read_text() == written


@pytest.mark.parametrize(
    ("split", "said"), [(None, "The record at line 1 is larger than"), ("none", ".* it is one record, and larger than")]
)
def test_a_record_above_the_payload_limit_is_refused(run, split, said):
    with pytest.raises(InvalidInput, match=f"a.csv: {said}"):
        run("rows", {"a.csv": TWO_ROWS}, split=split, max_payload_mb=4 / 2**20)


def test_recordio_may_hold_dense_sparse_and_csv_records(run, out):
    dense = protobuf_record(float32={"values": [1, 2, 3]})
    sparse = protobuf_record(int32={"values": [7], "keys": [2], "shape": [3]})
    run("rows", {"a.rec": framed(dense, sparse, b"4,5,6")})
    assert [each["out"] for each in json_lines(out / "a.rec.out")] == [[1, 2, 3], [0, 0, 7], [4, 5, 6]]


def grey_image():
    file = io.BytesIO()
    Image.new("L", (8, 8), 9).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [("a.png", grey_image(), 1), ("a.rec", framed(*[bytes(24) + grey_image()] * 2), 2)],
    ids=["a file", "RecordIO with MXNet's header"],
)
def test_images_are_resized_and_scored(run, out, name, content, count):
    run("grey", {name: content})
    assert json_lines(out / f"{name}.out") == [{"out": [[[9]] * 6] * 4}] * count


def test_a_file_that_is_no_image_is_a_bad_record(run):
    assert run("grey", {"a.png": grey_image(), "b.jpg": "no"}, on_error="skip").rejected == 1


@pytest.fixture
def bucket(s3_endpoint):
    bucket = Bucket(s3_endpoint)
    bucket.write({"in/a.csv": "1,2,3\n", "in/deep/b.csv": "4,5,6\n"})
    return bucket


def from_s3_to_s3(zoo, bucket):
    return transform("rows", f"{bucket.address}/in", f"{bucket.address}/in/out", target=f"triton://{zoo.address}")


def test_objects_on_s3_are_scored_into_objects(zoo, bucket):
    from_s3_to_s3(zoo, bucket)
    assert bucket.s3.get_object(Bucket=bucket.bucket, Key="models/in/out/deep/b.csv.out")["Body"].read() == b"4,5,6\n"


def test_a_rerun_on_s3_skips_finished_objects(zoo, bucket):
    from_s3_to_s3(zoo, bucket)
    assert [file.skipped for file in from_s3_to_s3(zoo, bucket).files] == [True, True]


KEPT = pd.DataFrame({"=id": ["=1+1", "@x", "-1.5e-3"], "a": 1.0, "b": 2.0, "c": 3.0})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", KEPT.to_csv(index=False)),
        ("a.jsonl", KEPT.to_json(orient="records", lines=True)),
        ("a.parquet", KEPT.to_parquet()),
        ("a.parquet", KEPT.astype({"=id": "category"}).to_parquet()),
    ],
    ids=["csv", "jsonl", "parquet", "categories"],
)
def test_a_kept_column_holds_no_formula(run, out, name, content):
    run("rows", {name: content}, keep=["=id"], accept="csv")
    cells = [line.partition(",")[0].strip('"') for line in (out / f"{name}.out").read_text().splitlines()]
    assert cells == ["'=id", "'=1+1", "'@x", "-1.5e-3"]


def test_a_flag_leaves_formulas_as_they_are(zoo, tmp_path):
    source = write_files(tmp_path, {"a.csv": KEPT.to_csv(index=False)}) / "a.csv"
    flags = ["--input", source, "--output", tmp_path, "--keep", "=id", "--no-escape-formulas"]
    cli("mlflow-triton", "transform", "rows", *flags, env=zoo.env)
    assert pd.read_csv(tmp_path / "a.csv.out")["=id"].tolist() == KEPT["=id"].tolist()


@pytest.mark.parametrize(
    ("accept", "expected"), [("jsonl", {"out": [None, None, 1]}), ("json", [{"out": [None, None, 1]}])]
)
def test_json_outputs_have_null_for_nan_and_infinity(run, out, accept, expected):
    run("rows", {"a.csv": "a,b,c\nnan,inf,1\n"}, accept=accept)
    assert strict_json((out / "a.csv.out").read_text()) == expected


def test_predict_takes_an_encoding_and_prints_json(zoo, tmp_path):
    file = write_files(tmp_path, {"a.csv": "in_n,in_x,in_s\n1,,Łódź\n".encode("cp1250")}) / "a.csv"
    printed = cli("mlflow-triton", "predict", "table", file, "--encoding", "cp1250", env=zoo.env).stdout
    assert strict_json(printed) == {"outputs": {"out_n": [[1]], "out_x": [[None]], "out_s": [["Łódź"]]}}


def test_file_names_cannot_drive_the_terminal(run, caplog):
    summary = run("rows", {"\x1b]0;a\x07.csv": "1,2,3\nx,2,3\n,,\n", "\x1b[2J.doc": ""}, on_error="skip")
    printed = f"{summary} {' '.join(caplog.messages)}"
    assert "\x1b" not in printed
    assert printed.count("\\x1b") == 3


def test_a_spreadsheet_is_called_one(run):
    with pytest.raises(NotFound, match="a.xlsx: it is a spreadsheet. Save it as CSV"):
        run("rows", {"a.xlsx": b"PK\x03\x04"})
