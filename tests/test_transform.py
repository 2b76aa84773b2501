"""`mlflow-triton transform` on one machine."""

import gzip
import io
import json
import struct

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.forks import cli, spawn
from support.models import THIS_PYTHON, python_backend, save_bundle, save_pyfunc, scale_config, write_files
from support.proxy import proxy
from support.servers import Triton, eventually
from support.stores import Bucket

from mlflow_triton.batch import transform
from mlflow_triton.errors import InvalidInput
from mlflow_triton.files import recordio

FRAME = pd.DataFrame(
    {"id": [f"{n:03}" for n in range(200)], "text": ["=1+1", "-2", *["a"] * 198], "x": np.arange(200) / 7}
)
MODEL = "assert (model_input.x >= 0).all(), 'negative'\n"
MODEL += "return pd.DataFrame({'said': model_input.text, 'twice': model_input.x * 2})"


@pytest.fixture(scope="module")
def score(zoo, tmp_path_factory):
    path = save_pyfunc(tmp_path_factory.mktemp("model"), MODEL, input_example=FRAME[["text", "x"]][2:4])
    zoo.client().create_deployment("doubler", path, config=THIS_PYTHON)

    def run(source, output, name="doubler", **options):
        return transform(name, source, output, **{"target": f"triton://{zoo.address}", **options})

    return run


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_format_gives_its_own_in_order_with_ids_and_no_formulas(score, zoo, tmp_path):
    source = write_files(
        tmp_path,
        {
            "a.csv": FRAME.to_csv(index=False),
            "deep/b.tsv.gz": gzip.compress(FRAME.to_csv(sep="\t", index=False).encode()),
            "c.jsonl": "\n".join(map(json.dumps, FRAME.to_dict("records"))),
            "d.json": json.dumps(FRAME.to_dict("records"), indent=1),
            "e.parquet": FRAME.to_parquet(),
            "empty.csv": "",
            "_SUCCESS": "",
        },
    )
    output = tmp_path / "out"
    words = [
        "mlflow-triton",
        "transform",
        "doubler",
        "--input",
        source,
        "--output",
        output,
        "--keep",
        "id",
        "--max-payload-mb",
        0.001,
    ]
    assert cli(*words, env=zoo.env).stdout.startswith("Scored 1,000 rows in 6 files")
    expected = pd.DataFrame({"id": FRAME.id, "said": FRAME.text, "twice": FRAME.x * 2}).to_dict("records")
    assert lines(output / "c.jsonl.out") == json.loads((output / "d.json.out").read_text()) == expected
    assert pd.read_parquet(output / "e.parquet.out").to_dict("records") == expected
    expected[0]["said"] = "'=1+1"
    for name, delimiter in (("a.csv.out", ","), ("deep/b.tsv.gz.out", "\t")):
        assert (
            pd.read_csv(output / name, sep=delimiter, dtype={"id": str}, float_precision="round_trip").to_dict(
                "records"
            )
            == expected
        )
    (source / "a.csv").write_text(FRAME[:3].to_csv(index=False))
    assert cli(*words, env=zoo.env).stdout.startswith("Scored 3 rows in 1 files")  # and the output is no input


def test_bad_records_stop_the_job_or_leave_a_gap(score, tmp_path):
    (tmp_path / "a.csv").write_text('id,text,x\n1,"two\nlines",1\n2,b,-1\n3,c,oops\n\n4,d,4\n')
    with pytest.raises(InvalidInput, match="a.csv: At line 4: The model raised AssertionError: negative"):
        score(tmp_path / "a.csv", tmp_path / "out")
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    summary = score(tmp_path / "a.csv", tmp_path / "out", on_error="skip", keep="id")
    assert (summary.rows, summary.rejected) == (4, 2)
    assert (tmp_path / "out/a.csv.out").read_text() == 'id,said,twice\n"1","two\nlines",2\n"2",,\n"3",,\n"4","d",8\n'
    assert [(each["at"], each["record"]) for each in lines(tmp_path / "out/a.csv.rejects")] == [
        ("line 4", "2,b,-1"),
        ("line 5", "3,c,oops"),
    ]

    (tmp_path / "b.jsonl").write_text('{"text": 1\n{"text": "a", "x": "no"}\n{"text": "a", "x": 1}\n')
    score(
        tmp_path / "b.jsonl",
        tmp_path / "out",
        on_error="skip",
        max_payload_mb=30 / 2**20,
        accept="application/x-parquet",
    )
    assert pd.read_parquet(tmp_path / "out/b.jsonl.out")["twice"].fillna(-1).tolist() == [-1, -1, 2]


@pytest.mark.parametrize(
    ("options", "requests", "written"),
    [
        ({}, 1, "1,2,3\n4,5,6\n"),
        (
            {"strategy": "single", "assemble_with": "none", "accept": "application/json"},
            2,
            '[{"out":[1.0,2.0,3.0]},{"out":[4.0,5.0,6.0]}]',
        ),
        (
            {"max_payload_mb": 7 / 2**20, "accept": "json", "assemble_with": "line"},
            2,
            '[{"out":[1.0,2.0,3.0]}]\n[{"out":[4.0,5.0,6.0]}]\n',
        ),
        ({"split": "none", "accept": "text/tab-separated-values"}, 1, "1\t2\t3\n4\t5\t6\n"),
    ],
)
def test_sagemakers_controls(score, zoo, tmp_path, options, requests, written):
    (tmp_path / "data").write_text("1,2,3\n4,5,6\n")
    with proxy(zoo.address) as front:
        score(
            tmp_path / "data",
            tmp_path / "out",
            "rows",
            content_type="text/csv",
            target=f"triton://{front.address}",
            **options,
        )
    assert (sum("infer" in path for path, *_ in front.seen), (tmp_path / "out/data.out").read_text()) == (
        requests,
        written,
    )
    with pytest.raises(InvalidInput, match="data: .*(line 1|one record).* larger than"):
        score(
            tmp_path / "data", tmp_path / "out", "rows", content_type="csv", **{**options, "max_payload_mb": 4 / 2**20}
        )


def framed(*payloads):
    out = b""
    for payload in payloads:
        parts = payload.split(recordio.MAGIC)
        for flag, part in zip([0] if len(parts) == 1 else [1, *[2] * (len(parts) - 2), 3], parts):
            out += recordio.MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
    return out


def test_recordio_and_images(score, tmp_path):
    odd = b"abcd" + recordio.MAGIC + b"e"
    assert list(recordio.records(io.BytesIO(framed(odd, b"")), 99)) == [odd, b""]
    tensors = [{"float32": {"values": [1, 2, 3]}}, {"int32": {"values": [7], "keys": [2], "shape": [3]}}]
    records = [
        recordio.record_class()(features=[{"key": "values", "value": each}]).SerializeToString() for each in tensors
    ]
    write_files(tmp_path, {"a.rec": framed(*records, b"4,5,6"), "cut.rec": framed(*records)[:-6]})
    score(tmp_path / "a.rec", tmp_path / "out", "rows")
    assert [each["out"] for each in lines(tmp_path / "out/a.rec.out")] == [[1, 2, 3], [0, 0, 7], [4, 5, 6]]
    with pytest.raises(InvalidInput, match="ends in the middle of record 2"):
        score(tmp_path / "cut.rec", tmp_path / "out", "rows")

    picture = io.BytesIO()
    Image.new("L", (8, 8), 9).save(picture, "PNG")
    write_files(
        tmp_path / "photos",
        {"a.png": picture.getvalue(), "b.rec": framed(*[bytes(24) + picture.getvalue()] * 2), "c.jpg": "no"},
    )
    assert score(tmp_path / "photos", tmp_path / "out", "grey", on_error="skip").rejected == 1
    assert [each["out"] for name in ("a.png.out", "b.rec.out") for each in lines(tmp_path / "out" / name)] == [
        [[[9]] * 6] * 4
    ] * 3


def test_from_s3_to_s3(score, s3_endpoint):
    bucket = Bucket(s3_endpoint)
    bucket.write({"in/a.csv": "1,2,3\n", "in/deep/b.csv": "4,5,6\n", "in2/c.csv": "x"})
    for rows in (2, 0):
        assert score(f"{bucket.address}/in", f"{bucket.address}/in/out", "rows").rows == rows
    assert bucket.s3.get_object(Bucket=bucket.bucket, Key="models/in/out/deep/b.csv.out")["Body"].read() == b"4,5,6\n"
    assert [file.path for file in score(f"{bucket.address}/in/a.csv", f"{bucket.address}/one", "rows").files] == [
        "a.csv"
    ]


def test_a_long_job_through_a_kill_a_restart_and_an_update(tmp_path):
    gate, output = tmp_path / "gate", tmp_path / "out"

    def model(factor):
        body = f"""
        import os
        if inputs['INPUT0'][0, 0] == 2 and not os.path.exists('{gate}'):
            open('{gate}.reached', 'w').close()
            while not os.path.exists('{gate}'): time.sleep(0.05)
        outputs = {{'OUTPUT0': inputs['INPUT0'] * {factor}}}
        """
        return save_bundle(
            tmp_path, {"config.pbtxt": scale_config(backend="python"), "1/model.py": python_backend(body)}
        )

    def start():
        gate.unlink(missing_ok=True)
        gate.with_suffix(".reached").unlink(missing_ok=True)
        log.write_text("")
        job = spawn(words, triton.env, log, log)
        eventually(gate.with_suffix(".reached").exists)
        return job

    source, log = write_files(tmp_path / "in", {f"{n}.csv": f"{n},0,0,0\n" for n in (1, 2, 3)}), tmp_path / "log"
    words = ["mlflow-triton", "transform", "m", "--input", source, "--output", output, "--concurrency", 1]
    with Triton(tmp_path / "repository") as triton:
        first = triton.client().create_deployment("m", model(10))["release"]
        job = start()
        job.kill()
        assert [path.name for path in output.glob("*.out")] == ["1.csv.out"]
        triton.restart()

        job = start()
        triton.stop()
        gate.touch()
        triton.start()
        job.join(60)
        assert "Scored 2 rows in 2 files" in log.read_text()
        assert [(output / f"{n}.csv.out").read_text() for n in (1, 2, 3)] == [f"{n}0,0,0,0\n" for n in (1, 2, 3)]

        second = triton.client().update_deployment("m", model(20))["release"]
        job = start()
        triton.client().rollback_deployment("m")
        gate.touch()
        job.join(60)
    assert f"Release {second} scored 1.csv.\nRelease {first} scored 2.csv, 3.csv." in log.read_text()
    assert (output / "2.csv.out").read_text() == "20,0,0,0\n"  # the rollback came during its request
