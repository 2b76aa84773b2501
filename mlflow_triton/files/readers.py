"""Which reader a file needs, and a whole file as one input."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, BinaryIO, cast

import numpy as np

from ..inference import images, json_requests
from ..inference.spec import ModelSpec
from ..runtime import DataError, rows
from . import dates, delimited, json_files, lines, parquet, recordio
from .chunks import SMALL_ARRAY_BYTES, SMALL_TEXT_BYTES, Chunk, ReadOptions, check_unpacked, skipped_empty_lines

READERS: dict[str, Callable[[BinaryIO, ReadOptions], Iterator[Chunk]]] = {
    "csv": delimited.pieces,
    "tsv": functools.partial(delimited.pieces, delimiter="\t"),
    "jsonl": json_files.lines,
    "json": json_files.document,
    "parquet": parquet.pieces,
    "recordio": recordio.pieces,
    "image": recordio.image_file,
}
_SUFFIXES = {
    **{f".{kind}": kind for kind in (*READERS.keys() - {"image"}, "npy", "npz")},
    ".txt": "csv",
    ".tab": "tsv",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".pq": "parquet",
    ".rec": "recordio",
    ".pbr": "recordio",
    **dict.fromkeys(images.SUFFIXES, "image"),
}


def format_of(name: str) -> str | None:
    return _SUFFIXES.get(PurePath(name.lower().removesuffix(".gz")).suffix)


def why_unknown(name: str) -> str:
    """For a file that `transform` has no reader for."""
    if name.lower().endswith((".xlsx", ".xlsm", ".xls", ".ods")):
        return "it is a spreadsheet. Save it as CSV."
    return "its name shows no known format. --content-type can name one."


def format_named(content_type: str) -> str:
    """The format that a media type, or just an extension, stands for."""
    kind, _, subtype = content_type.partition(";")[0].strip().lower().rpartition("/")
    word = subtype.removeprefix("x-").removeprefix("vnd.apache.").removesuffix("-protobuf")
    aliases = {"tab-separated-values": "tsv", "plain": "csv", "image": "image"}
    found = "image" if kind == "image" else aliases.get(word) or _SUFFIXES.get(f".{word.lstrip('.')}")
    if found is None or found not in READERS:
        raise DataError(f"The content type {content_type!r} is none of {list(READERS)}.")
    return found


def unzipped(file: BinaryIO) -> BinaryIO:
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(BinaryIO, gzip.GzipFile(fileobj=file)) if zipped else file


@contextlib.contextmanager
def _opened(file: BinaryIO, reading: ReadOptions) -> Iterator[tuple[BinaryIO, ReadOptions]]:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    content = unzipped(file)
    try:
        yield content, reading if content is file else dataclasses.replace(reading, packed_bytes=size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"Its gzip data is damaged or cut short: {error}") from error


def pieces(file: BinaryIO, kind: str, reading: ReadOptions) -> Iterator[Chunk]:
    def read_for_dates(note: dates.Order) -> None:
        quiet = dataclasses.replace(reading, date_order=note, warn=lambda message: None)
        with open(file.name, "rb") as again, _opened(again, quiet) as opened:
            for piece in READERS[kind](*opened):
                piece()

    with _opened(file, dataclasses.replace(reading, date_order=dates.FileOrder(read_for_dates))) as opened:
        yield from READERS[kind](*opened)


def model_input(data: Any, model: ModelSpec) -> Any:
    if not isinstance(data, json_files.Records):
        return data
    return json_requests.interpret(list(data), model)[0]


def read_whole(path: Path, reading: ReadOptions) -> tuple[Any, dict[str, Any] | None]:
    """A file's data, and its params if it has any."""
    kind = format_of(path.name) or "json"
    if path.stat().st_size > json_requests.MAX_FILE_BYTES:
        raise DataError(f"It is larger than {json_requests.MAX_FILE_BYTES >> 30} GB. Use `mlflow-triton transform`.")
    with path.open("rb") as file:
        if kind in ("npy", "npz"):
            return _arrays(file, path.stat().st_size), None
        if kind == "json":
            with _opened(file, reading) as (content, own):
                document = json_files.whole_text((data.decode() for data in lines.chunks(content, own)), own)
            return json_requests.loads(document, reading.model)
        _check_size(file, reading)
        parts: list[Any] = []
        empty_lines = size = 0
        for piece in pieces(file, kind, reading):
            found = piece()
            for row, reason in found.bad.items():
                raise DataError(f"At {found.locate(row)[0]}: {reason}")
            empty_lines += found.empty_lines
            size += found.unpacked_bytes
            check_unpacked(size, path.stat().st_size, SMALL_ARRAY_BYTES)
            if found.count or not parts:
                parts.append(model_input(found.data, reading.model))
    if empty_lines:
        reading.warn(skipped_empty_lines(empty_lines))
    if not parts:
        raise DataError("It holds no records.")
    return parts[0] if len(parts) == 1 else rows.join(parts), None


def _check_size(file: BinaryIO, reading: ReadOptions) -> None:
    """Unpacking alone is quick, so a gzip bomb is refused before any of it is parsed."""
    with _opened(file, reading) as (content, own):
        while own.packed_bytes and content.read(1 << 20):
            check_unpacked(content.tell(), own.packed_bytes, SMALL_TEXT_BYTES)
            if content.tell() > json_requests.MAX_FILE_BYTES:
                raise DataError(
                    f"It unpacks to over {json_requests.MAX_FILE_BYTES >> 30} GB. Use `mlflow-triton transform`."
                )


def _arrays(file: BinaryIO, size: int) -> Any:
    try:
        loaded = np.load(file, allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            unpacked = sum(member.file_size for member in loaded.zip.infolist())
            check_unpacked(unpacked, size, SMALL_ARRAY_BYTES)
            if unpacked > json_requests.MAX_FILE_BYTES:
                raise DataError(f"It unpacks to over {json_requests.MAX_FILE_BYTES >> 30} GB.")
            loaded = loaded["arr_0"] if list(loaded) == ["arr_0"] else dict(loaded)
        return loaded
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"It is not a NumPy file without pickles: {error}") from error
