"""A transform's settings, and the scoring of one of its files. Every engine calls `score_file`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, Literal

import pydantic

from ..deployments import TritonPlugin
from ..errors import InvalidInput, translated
from ..files import readers
from ..files.chunks import Chunk, ReadOptions, Rows, skipped_empty_lines
from ..runtime import DataError
from ..schema import ModelKind
from ..text import warn_about
from . import writers
from .releases import Replicas, digest
from .scoring import Health, ScoreAgain, Scored, Scorer, with_retries
from .storage import STATE_FOLDER, File, Storage, open_storage

STATE_VERSION = 1
WHOLE_FILE_BYTES = 1 << 30
OTHER_FILES_TRIED = 100
_LATER_OPTIONS = ("encoding", "escape_formulas")
"""Left out of the stored digest while at their defaults, so that state from before them still counts."""


class Job(pydantic.BaseModel, frozen=True, extra="forbid"):
    name: str
    input: str
    output: str
    target: str = "triton"
    split: Literal["line", "recordio", "none"] | None = None
    strategy: Literal["multi", "single"] | None = None
    max_payload_mb: float = pydantic.Field(default=6, ge=0, le=1024)
    content_type: str | None = None
    accept: str | None = None
    assemble_with: Literal["line", "none"] | None = None
    concurrency: int = pydantic.Field(default=3, ge=1, le=256)
    keep: tuple[str, ...] = ()
    on_error: Literal["stop", "skip"] = "stop"
    params: dict[str, Any] | None = None
    header: bool | None = None
    date_format: str | None = None
    scaling: str = "none"
    top_k: int | None = None
    encoding: str | None = None
    escape_formulas: bool = True

    def digest(self) -> str:
        """Of the options that shape the output."""
        unused = {key for key in _LATER_OPTIONS if getattr(self, key) == Job.model_fields[key].default}
        return digest(self.model_dump(exclude={"input", "output", "target", "concurrency", *unused}))

    @property
    def max_bytes(self) -> int:
        return int(self.max_payload_mb * 2**20) or WHOLE_FILE_BYTES  # as in SageMaker, 0 lifts the limit

    def kind_of(self, path: str) -> str | None:
        kind = readers.format_named(self.content_type) if self.content_type else readers.format_of(path)
        if self.split == "recordio":
            return "recordio"
        return "jsonl" if (kind, self.split) == ("json", "line") else kind if kind in readers.READERS else None


@dataclasses.dataclass
class FileResult:
    path: str
    rows: int
    rejected: int
    releases: list[str]
    """Those that scored its rows. There are several if the deployment changed meanwhile."""
    skipped: bool = False
    warnings: list[str] = dataclasses.field(default_factory=list)

    def reported(self) -> FileResult:
        """Log the warnings. An engine's driver does it, since nobody sees the logs of its tasks."""
        for message in self.warnings:
            warn_about(self.path, message)
        return self


@functools.lru_cache(maxsize=8)
def _connections(
    target: str, source: str, output: str, process: int, run: str
) -> tuple[TritonPlugin, Storage, Storage]:
    return TritonPlugin(target), open_storage(source, is_input=True), open_storage(output)


def connections(job: Job, run: str) -> tuple[TritonPlugin, Storage, Storage]:
    """One client and one pair of places for each run in each process."""
    return _connections(job.target, job.input, job.output, os.getpid(), run)


@functools.lru_cache(maxsize=8)
def _watchers(client: TritonPlugin, name: str) -> tuple[Replicas, Health]:
    """Shared by the files of a run, as its client is."""
    return Replicas(client, name), Health()


@translated
def score_file(job: Job, run: str, file: File, concurrency: int, advance: Callable[[int], object] = int) -> FileResult:
    client, source, output = connections(job, run)
    replicas, _ = _watchers(client, job.name)
    state = {"format_version": STATE_VERSION, "input": file.stamp, "options": job.digest()}
    state_path, out_path = f"{STATE_FOLDER}/{file.path}.json", f"{file.path}.out"
    before = _stored(output, state_path)
    is_finished = state.items() <= before.items() and before.get("size") == output.size(out_path)
    if is_finished and before.get("releases") == [with_retries(replicas.live_release)]:
        advance(file.size)
        return FileResult(file.path, before["rows"], before["rejected"], before["releases"], skipped=True)
    try:
        with source.reading(file.path) as reader, output.writing(out_path) as writer:
            try:
                result = _score(job, run, file, reader, writer, concurrency, advance)
            except ScoreAgain:
                writer.seek(0)
                writer.truncate()
                result = _score(job, run, file, reader, writer, concurrency, int)
            size = writer.tell()
            if before:  # it must not vouch for the new output if we are killed next
                output.remove(state_path)
    except DataError as error:
        raise InvalidInput(f"{source.address(file.path)}: {error}") from error
    result.releases = result.releases or [with_retries(replicas.live_release)]
    with output.writing(state_path) as writer:
        done = {"releases": result.releases, "rows": result.rows, "rejected": result.rejected, "size": size}
        writer.write(json.dumps({**state, **done}).encode())
    return result


def _stored(output: Storage, path: str) -> dict[str, Any]:
    if output.size(path) is not None:
        with output.reading(path) as file, contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(file.read(1 << 20)))
    return {}


def _score(
    job: Job,
    run: str,
    file: File,
    reader: BinaryIO,
    target: BinaryIO,
    concurrency: int,
    advance: Callable[[int], object],
) -> FileResult:
    client, source, output = connections(job, run)
    kind, result = job.kind_of(file.path) or "", FileResult(file.path, 0, 0, [])
    reader.seek(0)
    if job.split == "none" and len(readers.unzipped(reader).read(job.max_bytes + 1)) > job.max_bytes:
        raise DataError(
            f"With --split none it is one record, and larger than {job.max_payload_mb:g} MB. Raise --max-payload-mb."
        )
    model = with_retries(lambda: client.describe(job.name))
    one_at_a_time = model.model_kind is not ModelKind.PYFUNC and any(
        each.shape[0] == 1 for each in model.inputs.values()
    )
    single = job.split != "none" and (job.strategy == "single" or (job.strategy is None and one_at_a_time))
    options = {"params": job.params, "top_k": job.top_k}
    scorer = Scorer(*_watchers(client, job.name), model, job.scaling, options, single, job.on_error == "skip")
    reading = ReadOptions(
        model,
        WHOLE_FILE_BYTES if job.split == "none" and kind == "parquet" else job.max_bytes,
        job.keep,
        job.header,
        job.date_format,
        job.scaling,
        job.encoding,
        max_records=sys.maxsize if job.split == "none" else ReadOptions.max_records,
        warn=result.warnings.append,
        model_takes=scorer.takes,
    )
    accept = readers.format_named(job.accept) if job.accept else kind if kind in writers.FORMATS else "jsonl"
    writer = writers.Writer(target, accept, job.assemble_with, job.escape_formulas)
    position = empty_lines = 0
    with contextlib.ExitStack() as stack:
        stack.callback(writer.abandon)
        rejects, rejects_path = None, f"{file.path}.rejects"
        for found, scored in _in_order(readers.pieces(reader, kind, reading), scorer, concurrency):
            for row, reason in sorted(found.bad.items()):
                place, record = found.locate(row)
                if not scorer.skip:
                    raise DataError(f"At {place}: {reason} To go on without such records, use --on-error skip.")
                rejects = rejects or stack.enter_context(output.writing(rejects_path))
                rejects.write(f"{json.dumps({'at': place, 'reason': reason, 'record': record})}\n".encode())
            writer.header = found.dialect is None or found.dialect.has_header
            writer.write(found.kept, scored.table, found.count)
            result.rows, result.rejected = result.rows + found.count, result.rejected + len(found.bad)
            result.releases = list(dict.fromkeys([*result.releases, *scored.releases]))
            empty_lines += found.empty_lines
            advance(reader.tell() - position)
            position = reader.tell()
            scorer.check_rejects(is_done=False)
        if scorer.is_in_doubt:
            _try_other_files(job, source, file, reading, scorer)
        scorer.check_rejects(is_done=True)
        writer.close()
    advance(file.size - position)
    if len(result.releases) > 1:
        result.warnings.append(
            f"Its rows come from {' and '.join(result.releases)}. Run the job again to score all with one."
        )
    if empty_lines:
        result.warnings.append(skipped_empty_lines(empty_lines))
    if not result.rejected:
        output.remove(rejects_path)
    return result


def _try_other_files(job: Job, source: Storage, file: File, reading: ReadOptions, scorer: Scorer) -> None:
    """If the model answers another file's first record, this file's records are at fault and not the model."""
    quiet = dataclasses.replace(reading, warn=lambda message: None)
    others = [each for each in source.files() if each != file and STATE_FOLDER not in each.path.split("/")]
    kinds = {each: kind for each in others if (kind := job.kind_of(each.path))}
    for other in sorted(kinds, key=lambda each: each.size)[:OTHER_FILES_TRIED]:
        with source.reading(other.path) as reader, contextlib.suppress(DataError):
            for piece in itertools.islice(readers.pieces(reader, kinds[other], quiet), 1):
                found = piece()
                if found.count > len(found.bad) and scorer.takes(found.data):
                    return


def _in_order(pieces: Iterator[Chunk], scorer: Scorer, concurrency: int) -> Iterator[tuple[Rows, Scored]]:
    """Parse and score side by side, holding only a few pieces at a time."""

    def work(piece: Chunk) -> tuple[Rows, Scored]:
        found = piece()
        scored, found.data = scorer(found), None
        return found, scored

    if concurrency == 1:
        yield from map(work, pieces)
        return
    pool, running = ThreadPoolExecutor(concurrency), collections.deque[Future[tuple[Rows, Scored]]]()
    try:
        for piece in pieces:
            running.append(pool.submit(work, piece))
            if len(running) > concurrency:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
