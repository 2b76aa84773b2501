"""The newest inputs in a request log, as a Parquet file that has the model's own columns."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ..runtime import DataError
from ..runtime.request_log.format import DEPLOYMENT, FORMAT, INPUTS_JSON, METADATA, OUTCOME
from ..settings import Settings

MAX_ROWS = 10_000
MAX_BYTES = 256 << 20
MAX_FILES = 2000


def is_request_log(address: str) -> bool:
    """Whether it names a folder, a prefix on S3, or one of a log's files."""
    if "://" in address or os.path.isdir(address):
        return True
    with contextlib.suppress(OSError, pa.ArrowException):
        return METADATA in (pyarrow.parquet.read_schema(address).metadata or {})
    return False


def extract(address: str, name: str, settings: Settings, scratch: Path) -> Path:
    """Write the inputs of the newest answered requests to a file in `scratch`. `name` is the deployment."""
    tables: list[Any] = []
    with _listing(address, settings, scratch) as (paths, fetch):
        for path in _of_deployment(paths, name)[:MAX_FILES]:
            table = _answered_inputs(fetch(path), path)
            if len(table) and (not tables or table.schema == tables[0].schema):  # an older release's may differ
                tables.append(table)
            if sum(map(len, tables)) >= MAX_ROWS or sum(each.nbytes for each in tables) >= MAX_BYTES:
                break
    if not tables:
        raise DataError("It holds no answered request with typed inputs. The server writes a file every 30 s.")
    file = scratch / "request-log.parquet"
    pyarrow.parquet.write_table(pa.concat_tables(tables).slice(0, MAX_ROWS), file)
    return file


@contextlib.contextmanager
def _listing(address: str, settings: Settings, scratch: Path) -> Iterator[tuple[list[str], Callable[[str], Path]]]:
    """The paths of its files, and a function that brings one onto this machine."""
    if "://" not in address:
        yield [str(path) for path in Path(address).rglob("*.parquet")] if os.path.isdir(address) else [address], Path
        return
    from ..repositories.s3_bucket import Bucket  # boto3 is slow to import

    bucket = Bucket(address, settings)
    with contextlib.closing(bucket.client):
        keys = [item["Key"] for item in bucket.listing(bucket.root.removesuffix("/"))]
        inside = [key for key in keys if key.endswith(".parquet") and f"{key}/".startswith(bucket.root)]
        yield inside, lambda key: bucket.download([key], scratch)[0]


def _of_deployment(paths: list[str], name: str) -> list[str]:
    """Newest first. A log that has only one deployment may lend its rows to another."""
    folders: dict[str, list[str]] = {}
    for path in sorted(paths, reverse=True):
        folders.setdefault(PurePosixPath(path).parent.parent.name, []).append(path)
    own = f"{DEPLOYMENT}={name}"
    if own not in folders and len(folders) > 1:
        raise DataError(f"It has no folder {own}. Name one of {', '.join(sorted(folders))}.")
    return folders.get(own) or next(iter(folders.values()), [])


def _answered_inputs(file: Path, shown: str) -> Any:
    try:
        with pyarrow.parquet.ParquetFile(file) as parquet:
            about = json.loads((parquet.schema_arrow.metadata or {}).get(METADATA, b"null"))
            if about is None:
                raise DataError(f"{shown} is not from a request log. Any other data must be one file on this machine.")
            if about["format"] > FORMAT:
                raise DataError(f"{shown} was written by a newer mlflow-triton. Upgrade this one.")
            table = parquet.read([OUTCOME, INPUTS_JSON, *about["inputs"]])
    except pa.ArrowException as error:
        raise DataError(f"{shown} is not a readable Parquet file: {error}") from error
    table = table.filter(pc.and_(pc.equal(table[OUTCOME], "ok"), pc.is_null(table[INPUTS_JSON])))
    return pa.table({own or column: table[column] for column, own in about["inputs"].items()})
