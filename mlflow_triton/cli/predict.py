"""`mlflow-triton predict`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import IO, Any

import click

from ..runtime import DataError
from .base import Command
from .common import json_option, reading_options, target_option

CHUNK_BYTES = 64 << 20


@click.command(cls=Command)
@click.argument("name")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@target_option
@reading_options
@click.option("--model-version", help="Triton's version number. Default: the latest.")
@click.option("--model-uri", help="For SageMaker, which has no metadata: the MLflow model that gives the types.")
@click.option("--outputs", help="The outputs to return, with commas between.")
@click.option("--timeout", type=float, help="Seconds to wait for each request.")
@click.option("-o", "--output", type=click.File("w", "utf-8", atomic=True), default="-", help="Write to this file.")
@json_option
def predict(
    name: str,
    files: tuple[Path, ...],
    target: str,
    output: IO[str],
    as_json: bool,
    header: bool | None,
    date_format: str | None,
    encoding: str | None,
    scaling: str,
    params: dict[str, Any] | None,
    outputs: str | None,
    **options: Any,
) -> None:
    """Score a few files, and print the answers.

    It reads JSON, JSON Lines, CSV, Parquet, .npy and .npz files, images, and folders of images. It prints one line
    of JSON for each file or image.
    """
    from ..deployments import TritonPlugin
    from ..errors import InvalidInput, ModelFailed
    from ..files import readers
    from ..files.chunks import ReadOptions
    from ..inference import results
    from ..text import warn_about

    options["outputs"] = outputs.split(",") if outputs else None
    images = [path for path in files if path.is_dir() or readers.format_of(path.name) == "image"]
    if images and len(images) < len(files):
        raise InvalidInput("Give either images or other files, not both.")

    def model_takes(data: Any) -> bool:
        try:
            client.predict(name, data, params=params, **options)
        except (InvalidInput, ModelFailed):
            return False
        return True

    def score_file(path: Path) -> str:
        reading = ReadOptions(
            client.predictor(name, options["model_version"], options["model_uri"]).describe(),
            CHUNK_BYTES,
            header=header,
            date_format=date_format,
            encoding=encoding,
            warn=functools.partial(warn_about, path),
            model_takes=model_takes,
        )
        try:
            data, params_in_file = readers.read_whole(path, reading)
            all_params = {**(params_in_file or {}), **(params or {})}
            return str(client.predict(name, data, params=all_params or None, **options).to_json())
        except (DataError, InvalidInput) as error:
            raise InvalidInput(f"{path}: {error}") from error

    with TritonPlugin(target) as client:
        if images:
            lines = []
            for file, answer in client.predict_images(name, images, scaling, params=params, **options).items():
                key = "outputs" if isinstance(answer, dict) else "predictions"
                lines.append(results.dumps({"file": file, key: results.jsonable(answer)}))
        else:
            lines = [score_file(path) for path in files]
    click.echo("\n".join(lines), output)
