"""Which reader a file needs, and a whole file as one input."""

from __future__ import annotations

import functools
import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, BinaryIO, cast

import numpy as np

from ..inference import documents, images
from ..inference.spec import ModelSpec
from ..runtime import BadInput, rows
from . import delimited, json_files, parquet, recordio, text
from .pieces import Piece, Reading

READERS: dict[str, Callable[[BinaryIO, Reading], Iterator[Piece]]] = {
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


def format_named(content_type: str) -> str:
    """The format that a media type, or just an extension, stands for."""
    kind, _, subtype = content_type.partition(";")[0].strip().lower().rpartition("/")
    word = subtype.removeprefix("x-").removeprefix("vnd.apache.").removesuffix("-protobuf")
    aliases = {"tab-separated-values": "tsv", "plain": "csv", "image": "image"}
    found = "image" if kind == "image" else aliases.get(word) or _SUFFIXES.get(f".{word.lstrip('.')}")
    if found is None or found not in READERS:
        raise BadInput(f"The content type {content_type!r} is none of {list(READERS)}.")
    return found


def unzipped(file: BinaryIO) -> BinaryIO:
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(BinaryIO, gzip.GzipFile(fileobj=file)) if zipped else file


def pieces(file: BinaryIO, kind: str, reading: Reading) -> Iterator[Piece]:
    try:
        yield from READERS[kind](unzipped(file), reading)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"Its gzip data is damaged or cut short: {error}") from error


def model_input(data: Any, model: ModelSpec) -> Any:
    if not isinstance(data, json_files.Records):
        return data
    return documents.interpret(list(data), model)[0]


def read_whole(path: Path, reading: Reading) -> tuple[Any, dict[str, Any] | None]:
    """A file's data, and its params if it has any."""
    kind = format_of(path.name) or "json"
    if path.stat().st_size > documents.MAX_FILE_BYTES:
        raise BadInput(f"It is larger than {documents.MAX_FILE_BYTES >> 30} GB. Use `mlflow-triton transform`.")
    with path.open("rb") as file:
        if kind in ("npy", "npz"):
            return _arrays(file, reading.model), None
        if kind == "json":
            content = unzipped(file)
            return documents.loads(
                text.as_utf8(content.read(documents.MAX_FILE_BYTES))
                if _is_narrow(content)
                else content.read(documents.MAX_FILE_BYTES),
                reading.model,
            )
        parts = []
        for piece in pieces(file, kind, reading):
            found = piece()
            for row, reason in found.bad.items():
                raise BadInput(f"At {found.locate(row)[0]}: {reason}")
            parts.append(model_input(found.data, reading.model))
    if not parts:
        raise BadInput("It holds no records.")
    return parts[0] if len(parts) == 1 else rows.join(parts), None


def _is_narrow(file: BinaryIO) -> bool:
    start = file.read(4)
    file.seek(0)
    return 0 not in start


def _arrays(file: BinaryIO, model: ModelSpec) -> Any:
    try:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        if sum(member.file_size for member in loaded.zip.infolist()) > documents.MAX_FILE_BYTES:
            raise ValueError(f"it unpacks to over {documents.MAX_FILE_BYTES >> 30} GB")
        return loaded["arr_0"] if list(loaded) == ["arr_0"] else dict(loaded)
    except Exception as error:
        raise BadInput(f"It is not a NumPy file without pickles: {error}") from error
