"""A small file that unpacks to a huge one is read in small chunks, or refused."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image
from support.recordio import framed, protobuf_record

from mlflow_triton.files import readers
from mlflow_triton.files.chunks import ReadOptions
from mlflow_triton.inference import images
from mlflow_triton.inference.spec import ModelSpec, TensorSpec
from mlflow_triton.runtime import DataError
from mlflow_triton.schema import ModelKind

MB = 1 << 20
LONG = "x" * 2000


def model(kind="string"):
    return ModelSpec("m", {}, {}, model_kind=ModelKind.PYFUNC, signature={"inputs": [{"name": "a", "type": kind}]})


def copies(count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [LONG])


def parquet(path, column, **options):
    pyarrow.parquet.write_table(pa.table({"a": column}), path, **options)
    return path


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (copies(20_000), {"store_schema": False}),
        (copies(20_000), {}),
        (pa.ListArray.from_arrays(np.arange(0, 20_001, 2), copies(20_000)), {"store_schema": False}),
        (pa.array([LONG] * 20_000), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (pa.array([LONG] * 5000 + [""] * 200_000), {"use_dictionary": False, "compression": "zstd"}),
        (pa.array([LONG.encode()] * 20_000, pa.binary(2000)), {}),
    ],
    ids=["dictionary", "categories", "lists", "prefixes", "uneven", "fixed size"],
)
def test_repeated_values_in_parquet_come_in_chunks_of_the_payload_size(tmp_path, column, options):
    with parquet(tmp_path / "f", column, **options).open("rb") as file:
        found = [
            chunk().data["a"].explode().map(len)
            for chunk in readers.read_chunks(file, "parquet", ReadOptions(model(), MB))
        ]
    assert max(lengths.sum() for lengths in found) <= MB
    assert sum(lengths.sum() for lengths in found) >= 5000 * len(LONG)


def test_one_long_value_in_parquet_does_not_make_the_chunks_small(tmp_path):
    with parquet(tmp_path / "f", ["x" * 10_000] + ["x"] * 20_000).open("rb") as file:
        assert [chunk().count for chunk in readers.read_chunks(file, "parquet", ReadOptions(model(), MB))] == [20_001]


def test_a_parquet_bomb_is_not_read_whole(tmp_path):
    with pytest.raises(DataError, match="unpacks to over 100 times its size"):
        readers.read_whole(parquet(tmp_path / "f.parquet", copies(10**6), store_schema=False), ReadOptions(model()))


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [("f.json.gz", b'{"inputs": [', b"[],"), ("f.json.gz", b"[", b"[],"), ("f.csv.gz", b"a\n", b"x\n")],
)
def test_a_gzip_bomb_is_not_read_whole(tmp_path, name, start, repeated):
    (tmp_path / name).write_bytes(gzip.compress(start + repeated * 10 * MB))
    with pytest.raises(DataError, match="unpacks to over 100 times its size"):
        readers.read_whole(tmp_path / name, ReadOptions(model()))


def test_a_gzipped_json_object_is_refused_by_the_transforms_reader_too():
    file = io.BytesIO(gzip.compress(b'{"instances": [' + b"[]," * 10 * MB))
    with pytest.raises(DataError, match="unpacks to over 100 times its size"):
        next(readers.read_chunks(file, "json", ReadOptions(model())))


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("csv", b"a\n" + b"0\n" * 100),
        ("jsonl", b"0\n" * 100),
        ("json", b"[" + b"0," * 99 + b"0]"),
        ("json", b'{"instances": [' + b"0," * 99 + b"0]}"),
        ("recordio", framed(*[b"0"] * 100)),
    ],
    ids=lambda each: repr(each[:8]),
)
def test_a_chunk_holds_a_bounded_number_of_tiny_records(kind, content):
    found = readers.read_chunks(io.BytesIO(content), kind, ReadOptions(model("double"), max_records=40))
    assert [chunk().count for chunk in found] == [40, 40, 20]


def test_sparse_records_count_by_their_dense_size():
    record = protobuf_record(float32={"values": [1], "keys": [0], "shape": [1000]})
    found = readers.read_chunks(io.BytesIO(framed(*[record] * 4)), "recordio", ReadOptions(model(), 4000))
    assert [chunk().count for chunk in found] == [2, 2]


@pytest.mark.extended
def test_an_npz_bomb_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "f.npz", np.broadcast_to(np.zeros(1), (33 * MB,)))
    with pytest.raises(DataError, match="unpacks to over 100 times its size"):
        readers.read_whole(tmp_path / "f.npz", ReadOptions(model()))


def test_an_image_bomb_is_refused():
    file = io.BytesIO()
    Image.new("1", (8000, 8000)).save(file, "PNG")
    with pytest.raises(DataError, match="over 100 for each byte"):
        images.Format(TensorSpec("in", "FP32", (4, 4, 3)), "none", 3, False, 4, 4).read(file.getvalue())
