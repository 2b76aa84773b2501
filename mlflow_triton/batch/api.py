"""The public function `transform`."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..errors import InvalidState, translated
from ..repositories.protocol import Busy
from ..settings import Settings
from .engines import load_engine
from .options import TransformOptions
from .results import Summary
from .run import TransformRun

log = logging.getLogger(__name__)


@translated
def transform(
    name: str,
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str = "triton",
    settings: Settings | None = None,
    engine: str = "local",
    keep: str | Sequence[str] = (),
    on_error: Literal["stop", "skip"] = "stop",
    params: Mapping[str, Any] | None = None,
    split: Literal["line", "recordio", "none"] | None = None,
    strategy: Literal["multi", "single"] | None = None,
    max_payload_mb: float | None = None,
    concurrency: int = 3,
    content_type: str | None = None,
    accept: str | None = None,
    assemble_with: Literal["line", "none"] | None = None,
    escape_formulas: bool = True,
    header: bool | None = None,
    encoding: str | None = None,
    date_format: str | None = None,
    scaling: str = "none",
    top_k: int | None = None,
) -> Summary:
    """Score each file under `input` into `<its relative path>.out` under `output`.

    A rerun skips finished files. It scores a file again if the file, the options or the deployed release has changed.

    Args:
        name: The model. It can be any model on the server, and no repository is needed.
        input: A file, a folder or an `s3://` prefix.
        output: A folder or an `s3://` prefix.
        target: The server: `triton`, `triton://ADDRESS` or `triton:/local`.
        settings: The credentials for the server and for S3. Spark and Flink send those that you passed to their
            tasks, which read any others from their own environment.
        engine: What spreads the files: `local`, `spark` or `flink`.
        keep: The columns to copy to the output, as a list or with commas between. Without a header, give numbers.
        on_error: What a bad record does: `stop` the job, or `skip` it and write it to `<path>.rejects`.
        params: A pyfunc model's params, or another model's request parameters.
        split: What a record is. With `none`, a file is one request. The default follows the format.
        strategy: Whether a request holds as many records as fit, or one. The default is `multi`, unless the model
            takes one row.
        max_payload_mb: How many MB of a file go into one request. The default is 6, and 0 means 1 GB.
        concurrency: The number of requests at once.
        content_type: The inputs' format, as a media type or an extension. The default follows each file's name.
        accept: The outputs' format. The default is the input's, or JSON Lines for images and RecordIO.
        assemble_with: Whether a newline follows each reply. The default is one well-formed file.
        escape_formulas: Whether text in a CSV output that a spreadsheet would run gets a leading `'`.
        header: Whether CSV files have a header. It is detected by default.
        encoding: The encoding of text files. It is detected by default.
        date_format: How dates are written, such as `%d/%m/%Y`. It is detected by default.
        scaling: How to scale the pixels of images: `none`, `inception`, `vgg` or `imagenet`.
        top_k: Write the best classes of each output tensor, instead of its values.

    Returns:
        The counts, the releases and the warnings of each file.

    Raises:
        InvalidInput: An argument, a file or a record is not valid. The message names the file and the line.
        NotFound: The server does not serve the model, or there is nothing to score.
        InvalidState: Another transform is writing to the output, the engine is not installed, or the model's results
            do not fit the records or the output format.
        ModelFailed: The model fails whatever it is sent.
        Unavailable: The server or S3 cannot be reached. A server that goes away later is waited for, for 10 minutes.
        Denied: The server or the storage refused access.
    """
    arguments = locals()
    started = time.monotonic()
    options = TransformOptions.of(**{field: arguments[field] for field in TransformOptions.model_fields})
    score_files = load_engine(engine)
    with contextlib.closing(TransformRun(options, settings)) as run:
        run.replicas.describe()  # a wrong name or address must fail now, and not be waited for
        files = run.input_files()
        try:
            with run.output.lock():
                results = score_files(run, files)
                if run.replicas.has_seen_rollout and len({each for file in results for each in file.releases}) > 1:
                    log.info("A rollout has promoted a release meanwhile, so the rows before that are scored again.")
                    again = {file.path: file for file in score_files(run, files) if not file.skipped}
                    results = [again.get(file.path, file) for file in results]
        except Busy as error:
            raise InvalidState(
                f"Another transform is writing to {run.output.address()}. Wait for it, or choose another output."
            ) from error
    return Summary(sorted(results, key=lambda result: result.path), time.monotonic() - started)
