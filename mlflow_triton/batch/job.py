"""A transform's settings, and the scoring of one of its files. Every engine calls `score_file`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, Literal

import pydantic
from mlflow.exceptions import MlflowException

from ..deployments import TritonPlugin
from ..errors import InvalidInput, translated
from ..files import readers
from ..files.pieces import Piece, Reading, Rows
from ..inference.spec import ModelSpec
from ..runtime import BadInput
from . import writers
from .places import STATE_FOLDER, File, Place, open_place
from .scoring import Scorer, patiently

STATE_VERSION = 1
WHOLE_FILE_BYTES = 1 << 30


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
    """Two if the deployment was updated while the file was being scored."""
    skipped: bool = False


@functools.lru_cache(maxsize=8)
def _connections(target: str, source: str, output: str, process: int, run: str) -> tuple[TritonPlugin, Place, Place]:
    return TritonPlugin(target), open_place(source, is_input=True), open_place(output)


def connections(job: Job, run: str) -> tuple[TritonPlugin, Place, Place]:
    """One client and one pair of places for each run in each process."""
    return _connections(job.target, job.input, job.output, os.getpid(), run)


def live_release(client: TritonPlugin, name: str) -> tuple[ModelSpec, str]:
    model = client.describe(name)
    if model.release:
        return model, model.release
    with contextlib.suppress(MlflowException):  # a user's own config loses its mark at a restart
        return model, client.target().existing(name).live.id
    config = dict(model.config)
    with contextlib.suppress(MlflowException):
        config["versions"] = client.server().call(lambda replica: replica.metadata(name)).get("versions")
    return model, f"config-{_digest(config)[:8]}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


@translated
def score_file(job: Job, run: str, file: File, concurrency: int, advance: Callable[[int], object] = int) -> FileResult:
    client, source, output = connections(job, run)
    model, release = patiently(lambda: live_release(client, job.name))
    shaping = job.model_dump(exclude={"input", "output", "target", "concurrency"})
    state = {"format_version": STATE_VERSION, "input": file.stamp, "options": _digest(shaping), "releases": [release]}
    state_path, out_path = f"{STATE_FOLDER}/{file.path}.json", f"{file.path}.out"
    before = _stored(output, state_path)
    if state.items() <= before.items() and before.get("size") == output.size(out_path):
        advance(file.size)
        return FileResult(file.path, before["rows"], before["rejected"], [release], skipped=True)
    try:
        with source.reading(file.path) as reader, output.writing(out_path) as writer:
            result = _score(job, client, model, file, reader, writer, output, concurrency, advance)
            size = writer.tell()
            if before:  # it must not vouch for the new output if we are killed next
                output.remove(state_path)
    except BadInput as error:
        raise InvalidInput(f"{source.address(file.path)}: {error}") from error
    result.releases = list(dict.fromkeys([release, patiently(lambda: live_release(client, job.name))[1]]))
    with output.writing(state_path) as writer:
        done = {"releases": result.releases, "rows": result.rows, "rejected": result.rejected, "size": size}
        writer.write(json.dumps({**state, **done}).encode())
    return result


def _stored(output: Place, path: str) -> dict[str, Any]:
    if output.size(path) is not None:
        with output.reading(path) as file, contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(file.read(1 << 20)))
    return {}


def _score(
    job: Job,
    client: TritonPlugin,
    model: ModelSpec,
    file: File,
    reader: BinaryIO,
    target: BinaryIO,
    output: Place,
    concurrency: int,
    advance: Callable[[int], object],
) -> FileResult:
    kind = job.kind_of(file.path) or ""
    if job.split == "none" and len(readers.unzipped(reader).read(job.max_bytes + 1)) > job.max_bytes:
        raise BadInput(
            f"With --split none it is one record, and larger than {job.max_payload_mb:g} MB. Raise --max-payload-mb."
        )
    reader.seek(0)
    max_bytes = WHOLE_FILE_BYTES if job.split == "none" and kind == "parquet" else job.max_bytes
    reading = Reading(model, max_bytes, job.keep, job.header, job.date_format, job.scaling)
    one_at_a_time = model.kind != "pyfunc" and any(each.shape[0] == 1 for each in model.inputs.values())
    single = job.split != "none" and (job.strategy == "single" or (job.strategy is None and one_at_a_time))
    scorer = Scorer(
        client, job.name, reading, {"params": job.params, "top_k": job.top_k}, single, job.on_error == "skip"
    )
    accept = readers.format_named(job.accept) if job.accept else kind if kind in writers.FORMATS else "jsonl"
    writer, result, position = writers.Writer(target, accept, job.assemble_with), FileResult(file.path, 0, 0, []), 0
    with contextlib.ExitStack() as stack:
        rejects, rejects_path = None, f"{file.path}.rejects"
        for found, table in _in_order(readers.pieces(reader, kind, reading), scorer, concurrency):
            for row, reason in sorted(found.bad.items()):
                place, record = found.locate(row)
                if not scorer.skip:
                    raise BadInput(f"At {place}: {reason} To go on without such records, use --on-error skip.")
                rejects = rejects or stack.enter_context(output.writing(rejects_path))
                rejects.write(f"{json.dumps({'at': place, 'reason': reason, 'record': record})}\n".encode())
            writer.header = found.dialect is None or found.dialect.has_header
            writer.write(found.kept, table, found.count)
            result.rows, result.rejected = result.rows + found.count, result.rejected + len(found.bad)
            advance(-position + (position := reader.tell()))
        writer.close()
    advance(file.size - position)
    if not result.rejected:
        output.remove(rejects_path)
    return result


def _in_order(pieces: Iterator[Piece], scorer: Scorer, concurrency: int) -> Iterator[tuple[Rows, Any]]:
    """Parse and score side by side, holding only a few pieces at a time."""

    def work(piece: Piece) -> tuple[Rows, Any]:
        found = piece()
        table, found.data = scorer(found), None
        return found, table

    if concurrency == 1:
        yield from map(work, pieces)
        return
    pool, running = ThreadPoolExecutor(concurrency), collections.deque[Future[tuple[Rows, Any]]]()
    try:
        for piece in pieces:
            running.append(pool.submit(work, piece))
            if len(running) > concurrency:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
