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
    "csv": delimited.read_chunks,
    "tsv": functools.partial(delimited.read_chunks, delimiter="\t"),
    "jsonl": json_files.read_lines,
    "json": json_files.read_document,
    "parquet": parquet.read_chunks,
    "recordio": recordio.read_chunks,
    "image": recordio.read_image,
}
_SUFFIXES = {
    **{f".{name}": name for name in ("csv", "tsv", "jsonl", "json", "parquet", "recordio", "npy", "npz")},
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
    """Say why `transform` has no reader for a file."""
    if name.lower().endswith((".xlsx", ".xlsm", ".xls", ".ods")):
        return "it is a spreadsheet. Save it as CSV."
    return "its name shows no known format. --content-type can name one."


def format_named(content_type: str) -> str:
    """The format that a media type, or just an extension, stands for."""
    media_type, _, subtype = content_type.partition(";")[0].strip().lower().rpartition("/")
    word = subtype.removeprefix("x-").removeprefix("vnd.apache.").removesuffix("-protobuf")
    aliases = {"tab-separated-values": "tsv", "plain": "csv", "image": "image"}
    found = "image" if media_type == "image" else aliases.get(word) or _SUFFIXES.get(f".{word.lstrip('.')}")
    if found is None or found not in READERS:
        raise DataError(f"The content type {content_type!r} is none of {list(READERS)}.")
    return found


def unzipped(file: BinaryIO) -> BinaryIO:
    """pyarrow tells gzip only by a file's name, and its stream cannot seek, as Parquet and line numbers need."""
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(BinaryIO, gzip.GzipFile(fileobj=file)) if zipped else file


@contextlib.contextmanager
def _opened(file: BinaryIO, options: ReadOptions) -> Iterator[tuple[BinaryIO, ReadOptions]]:
    """Yield the file's content, and the options with its packed size."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    content = unzipped(file)
    try:
        yield content, dataclasses.replace(options, packed_bytes=None if content is file else size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"Its gzip data is damaged or cut short: {error}") from error


def read_chunks(file: BinaryIO, file_format: str, options: ReadOptions) -> Iterator[Chunk]:
    def read_for_dates(note: dates.Order) -> None:
        quiet = dataclasses.replace(options, date_order=note, warn=lambda message: None)
        with open(file.name, "rb") as again, _opened(again, quiet) as opened:
            for chunk in READERS[file_format](*opened):
                chunk()

    with _opened(file, dataclasses.replace(options, date_order=dates.FileOrder(read_for_dates))) as opened:
        yield from READERS[file_format](*opened)


def model_input(data: Any, model: ModelSpec) -> Any:
    """Make the data of a chunk, or a slice of it, ready to send."""
    return json_requests.interpret(list(data), model)[0] if isinstance(data, json_files.JsonValues) else data


def read_whole(path: Path, options: ReadOptions) -> tuple[Any, dict[str, Any] | None]:
    """Return a file's data, and its params if it has any."""
    file_format = format_of(path.name) or "json"
    size = path.stat().st_size
    if size > json_requests.MAX_FILE_BYTES:
        raise DataError(f"It is larger than {json_requests.MAX_FILE_BYTES >> 30} GB. Use `mlflow-triton transform`.")
    with path.open("rb") as file:
        if file_format in ("npy", "npz"):
            return _arrays(file, size), None
        if file_format == "json":
            with _opened(file, options) as (content, options):
                document = json_files.whole_text(map(bytes.decode, lines.normalised(content, options)), options)
            return json_requests.loads(document, options.model)
        _check_gzip_size(file, options)
        return _joined(read_chunks(file, file_format, options), size, options), None


def _joined(chunks: Iterator[Chunk], file_size: int, options: ReadOptions) -> Any:
    parts: list[Any] = []
    empty_lines = unpacked_bytes = 0
    for chunk in chunks:
        found = chunk()
        for row, reason in found.bad.items():
            raise DataError(f"At {found.locate(row)[0]}: {reason}")
        empty_lines += found.empty_lines
        unpacked_bytes += found.unpacked_bytes
        check_unpacked(unpacked_bytes, file_size, SMALL_ARRAY_BYTES)
        if found.count or not parts:
            parts.append(model_input(found.data, options.model))
    if empty_lines:
        options.warn(skipped_empty_lines(empty_lines))
    if not parts:
        raise DataError("It holds no records.")
    return parts[0] if len(parts) == 1 else rows.join(parts)


def _check_gzip_size(file: BinaryIO, options: ReadOptions) -> None:
    """Unpacking alone is quick, so a gzip bomb is refused before any of it is parsed."""
    limit = json_requests.MAX_FILE_BYTES
    with _opened(file, options) as (content, options):
        while options.packed_bytes and content.read(1 << 20):
            check_unpacked(content.tell(), options.packed_bytes, SMALL_TEXT_BYTES)
            if content.tell() > limit:
                raise DataError(f"It unpacks to over {limit >> 30} GB. Use `mlflow-triton transform`.")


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
