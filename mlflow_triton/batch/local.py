"""The transform in the threads of this process."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from .job import score_file
from .results import FileResult, log_warnings
from .run import TransformRun
from .storage import File


def score_files(run: TransformRun, files: list[File]) -> list[FileResult]:
    """Small files run side by side. A large one runs alone, with its chunks side by side."""
    small_bytes = run.options.max_bytes / 8

    def score(file: File, concurrency: int = 1) -> FileResult:
        result = score_file(run, file, concurrency, bar.update)
        log_warnings(result)
        return result

    with tqdm(total=sum(file.size for file in files), unit="B", unit_scale=True, delay=1, mininterval=0.5) as bar:
        pool = ThreadPoolExecutor(run.options.concurrency)
        try:
            results = list(pool.map(score, [file for file in files if file.size <= small_bytes]))
        finally:
            pool.shutdown(cancel_futures=True)
        return results + [score(file, run.options.concurrency) for file in files if file.size > small_bytes]
