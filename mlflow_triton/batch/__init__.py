"""Scoring data sets, as SageMaker's batch transform does."""

from __future__ import annotations

import dataclasses
import importlib
import logging
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pydantic
from tqdm import tqdm

from ..errors import InvalidInput, InvalidState, NotFound, translated
from ..files import readers
from ..repositories.protocol import Busy
from ..text import check_encoding, one_line
from . import writers
from .job import FileResult, Job, connections, score_file
from .storage import STATE_FOLDER, File, Storage

__all__ = ["Summary", "transform"]
log = logging.getLogger(__name__)

ENGINES = ("local", "spark", "flink")
Location = str | os.PathLike[str]


@dataclasses.dataclass
class Summary:
    files: list[FileResult]
    seconds: float

    @property
    def rows(self) -> int:
        """Scored in this run, the rejected ones included."""
        return sum(file.rows for file in self.files if not file.skipped)

    @property
    def rejected(self) -> int:
        return sum(file.rejected for file in self.files)

    def __str__(self) -> str:
        skipped = sum(file.skipped for file in self.files)
        lines = [
            f"Scored {self.rows:,} rows in {len(self.files) - skipped:,} files in {self.seconds:.1f} s "
            f"({self.rows / self.seconds:,.0f} rows/s). {skipped:,} files were done already."
        ]
        lines += [
            f"{file.rejected:,} rejected records are in {file.path}.rejects" for file in self.files if file.rejected
        ]
        by_release: dict[str, list[str]] = {}
        for file in self.files:
            by_release.setdefault(" and ".join(file.releases), []).append(file.path)
        lines += [
            f"Release {key} scored {', '.join(paths) if len(by_release) > 1 else 'every file'}."
            for key, paths in by_release.items()
        ]
        return "\n".join(map(one_line, lines))


@translated
def transform(name: str, input: Location, output: Location, *, engine: str = "local", **options: Any) -> Summary:
    """Score each file under `input` into `<its relative path>.out` under `output`.

    The options are those of `mlflow-triton transform`, with underscores.
    """
    started, run = time.monotonic(), uuid.uuid4().hex
    if isinstance(options.get("keep"), str):
        options["keep"] = [column.strip() for column in options["keep"].split(",")]
    places = {
        key: str(path) if "://" in str(path) else os.path.abspath(os.path.expanduser(path))
        for key, path in (("input", input), ("output", output))
    }
    try:
        job = Job.model_validate(
            {"name": name, **places, **{key: item for key, item in options.items() if item is not None}}
        )
    except pydantic.ValidationError as error:
        raise InvalidInput(f"Bad option {error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from error
    if engine not in ENGINES or (job.accept and readers.format_named(job.accept) not in writers.FORMATS):
        raise InvalidInput(f"The engine must be one of {ENGINES}, and the output format one of {writers.FORMATS}.")
    if job.encoding:
        check_encoding(job.encoding)
    client, source, destination = connections(job, run)
    client.describe(name)  # a wrong name or address must fail now, and not be waited for
    files = _inputs(job, source, destination)
    score_files = _locally
    if engine != "local":
        job = job.model_copy(update={"target": client.portable_target()})
        try:
            score_files = importlib.import_module(f".{engine}", __name__).score_files
        except ImportError as error:
            raise InvalidState(f"This engine needs mlflow-triton[{engine}]: {error}") from error
    try:
        with destination.lock():
            results = score_files(job, run, files)
    except Busy as error:
        raise InvalidState(
            f"Another transform is writing to {destination.address()}. Wait for it, or choose another output."
        ) from error
    return Summary(sorted(results, key=lambda result: result.path), time.monotonic() - started)


def _inputs(job: Job, source: Storage, destination: Storage) -> list[File]:
    found, files, left_out = source.files(), [], []
    nested = destination.address().startswith(f"{source.address()}/")
    for file in found:
        hidden = any(part.startswith((".", "~$", "_SUCCESS")) for part in file.path.split("/"))
        inside = source.address(file.path).startswith(f"{destination.address()}/")
        if (
            STATE_FOLDER in file.path.split("/")
            or (hidden and len(found) > 1)
            or (inside and (nested or file.path.endswith((".out", ".rejects"))))
        ):
            continue
        if job.kind_of(file.path):
            files.append(file)
        else:
            left_out.append(one_line(f"Leaving out {file.path}: {readers.why_unknown(file.path)}"))
    if not files:
        raise NotFound(" ".join([f"There is nothing to score at {job.input}.", *left_out[:3]]))
    for message in left_out:
        log.warning("%s", message)
    return files


def _locally(job: Job, run: str, files: list[File]) -> list[FileResult]:
    """Small files run side by side; a large one runs alone, with its pieces side by side."""
    small = [file for file in files if file.size <= job.max_bytes / 8]
    with tqdm(total=sum(file.size for file in files), unit="B", unit_scale=True, delay=1, mininterval=0.5) as bar:
        pool = ThreadPoolExecutor(job.concurrency)
        try:
            results = list(pool.map(lambda file: score_file(job, run, file, 1, bar.update).reported(), small))
        finally:
            pool.shutdown(cancel_futures=True)
        large = (file for file in files if file.size > job.max_bytes / 8)
        return results + [score_file(job, run, file, job.concurrency, bar.update).reported() for file in large]
