"""Scoring one file into its output, unless its stored state shows that it is finished. Every engine calls this."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

from ..errors import InvalidInput, translated
from ..files import readers
from ..files.chunks import Chunk, ReadOptions, Rows, skipped_empty_lines
from ..runtime import DataError
from .options import WHOLE_FILE_BYTES, TransformOptions
from .results import FileResult
from .run import TransformRun
from .scoring import FileScorer, ScoreAgain, Scored, with_retries
from .storage import STATE_FOLDER, File, Storage
from .writers import WRITERS

STATE_VERSION = 1
OTHER_FILES_TRIED = 100
Progress = Callable[[int], object]
"""It is called with each further number of the file's bytes that are done."""


@translated
def score_file(run: TransformRun, file: File, concurrency: int, progress: Progress) -> FileResult:
    state_path = f"{STATE_FOLDER}/{file.path}.json"
    output_path = f"{file.path}.out"
    state: dict[str, Any] = {"format_version": STATE_VERSION, "input": file.stamp, "options": run.options.digest()}
    stored = _read_state(run.output, state_path)
    is_finished = state.items() <= stored.items() and stored.get("size") == run.output.size(output_path)
    if is_finished and stored.get("releases") == [with_retries(run.replicas.live_release)]:
        progress(file.size)
        return FileResult(file.path, stored["rows"], stored["rejected"], stored["releases"], skipped=True)
    try:
        with run.input.reading(file.path) as source, run.output.writing(output_path) as sink:
            try:
                result = _score(run, file, source, sink, concurrency, progress)
            except ScoreAgain:
                source.seek(0)
                sink.seek(0)
                sink.truncate()
                result = _score(run, file, source, sink, concurrency, lambda size: None)
            size = sink.tell()
            if stored:  # it must not vouch for the new output if we are killed next
                run.output.remove(state_path)
    except DataError as error:
        raise InvalidInput(f"{run.input.address(file.path)}: {error}") from error
    result.releases = result.releases or [with_retries(run.replicas.live_release)]
    state.update(releases=result.releases, rows=result.rows, rejected=result.rejected, size=size)
    with run.output.writing(state_path) as sink:
        sink.write(json.dumps(state).encode())
    return result


def _read_state(output: Storage, path: str) -> dict[str, Any]:
    """State that is missing or damaged is empty."""
    if output.size(path) is not None:
        with output.reading(path) as file, contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(file.read(1 << 20)))
    return {}


def _score(
    run: TransformRun, file: File, source: BinaryIO, sink: BinaryIO, concurrency: int, progress: Progress
) -> FileResult:
    options = run.options
    if options.split == "none" and len(readers.unzipped(source).read(options.max_bytes + 1)) > options.max_bytes:
        raise DataError(
            f"With --split none it is one record, and larger than {options.max_payload_mb:g} MB. "
            "Raise --max-payload-mb."
        )
    result = FileResult(file.path, rows=0, rejected=0, releases=[])
    file_format = options.input_format(file.path) or ""
    scorer = FileScorer(run.replicas, run.health, options)
    read_options = _read_options(options, file_format, scorer, result)
    writer = WRITERS[options.output_format(file_format)](sink, options.assemble_with, options.escape_formulas)
    rejects_path = f"{file.path}.rejects"
    rejects = None
    position = empty_lines = 0
    with contextlib.ExitStack() as stack:
        stack.callback(writer.close)
        for rows, scored in _in_order(readers.read_chunks(source, file_format, read_options), scorer, concurrency):
            for row, reason in sorted(rows.bad.items()):
                location, record = rows.locate(row)
                if options.on_error == "stop":
                    raise DataError(f"At {location}: {reason} To go on without such records, use --on-error skip.")
                rejects = rejects or stack.enter_context(run.output.writing(rejects_path))
                rejects.write(f"{json.dumps({'at': location, 'reason': reason, 'record': record})}\n".encode())
            writer.has_header = rows.has_header
            writer.write(rows.kept, scored.table, rows.count)
            result.rows += rows.count
            result.rejected += len(rows.bad)
            result.releases = list(dict.fromkeys(result.releases + scored.releases))
            empty_lines += rows.empty_lines
            progress(source.tell() - position)
            position = source.tell()
            scorer.check_rejects(is_done=False)
        if scorer.is_in_doubt:
            _try_other_files(run, file, read_options)
        scorer.check_rejects(is_done=True)
        writer.finish()
    progress(file.size - position)
    if len(result.releases) > 1:
        releases = " and ".join(result.releases)
        result.warnings.append(f"Its rows come from {releases}. Run the job again to score all with one.")
    if empty_lines:
        result.warnings.append(skipped_empty_lines(empty_lines))
    if not result.rejected:
        run.output.remove(rejects_path)
    return result


def _read_options(options: TransformOptions, file_format: str, scorer: FileScorer, result: FileResult) -> ReadOptions:
    is_one_request = options.split == "none"
    return ReadOptions(
        model=scorer.model,
        max_bytes=WHOLE_FILE_BYTES if is_one_request and file_format == "parquet" else options.max_bytes,
        max_records=sys.maxsize if is_one_request else ReadOptions.max_records,
        keep=options.keep,
        header=options.header,
        date_format=options.date_format,
        scaling=options.scaling,
        encoding=options.encoding,
        warn=result.warnings.append,
        model_takes=scorer.takes,
    )


def _try_other_files(run: TransformRun, file: File, read_options: ReadOptions) -> None:
    """If the model answers another file's first record, this file's records are at fault and not the model."""
    quiet = dataclasses.replace(read_options, warn=lambda message: None)
    others = [each for each in run.input.files() if each != file and STATE_FOLDER not in each.path.split("/")]
    readable = [each for each in others if run.options.input_format(each.path)]
    for other in sorted(readable, key=lambda each: each.size)[:OTHER_FILES_TRIED]:
        with run.input.reading(other.path) as source, contextlib.suppress(DataError):
            chunk = next(readers.read_chunks(source, run.options.input_format(other.path) or "", quiet), None)
            rows = chunk() if chunk else None
            if rows and rows.count > len(rows.bad) and quiet.model_takes(rows.data):
                return


def _in_order(chunks: Iterator[Chunk], scorer: FileScorer, concurrency: int) -> Iterator[tuple[Rows, Scored]]:
    """Parse and score side by side, holding only a few chunks at a time."""

    def work(chunk: Chunk) -> tuple[Rows, Scored]:
        rows = chunk()
        scored = scorer.score(rows)
        rows.data = None  # free it while the chunk waits for its turn
        return rows, scored

    if concurrency == 1:
        yield from map(work, chunks)
        return
    pool = ThreadPoolExecutor(concurrency)
    running: collections.deque[Future[tuple[Rows, Scored]]] = collections.deque()
    try:
        for chunk in chunks:
            running.append(pool.submit(work, chunk))
            if len(running) > concurrency:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
