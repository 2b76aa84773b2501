"""`mlflow-triton predict`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import IO, Any

import click

from ..deployments import TritonPlugin
from ..errors import InvalidInput, ModelFailed, translated
from ..files import readers
from ..files.chunks import ReadOptions
from ..inference import results
from ..runtime import DataError
from ..text import warn_about
from .common import json_option, reading_options, target_option

PIECE_BYTES = 64 << 20


@click.command()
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
@translated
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
    """Score JSON, JSON Lines, CSV, Parquet, .npy and .npz files, images, or folders of images.

    Prints one line of JSON for each file or image.
    """
    client = TritonPlugin(target)
    options["outputs"] = outputs and outputs.split(",")
    model = client.predictor(name, options["model_version"], options["model_uri"]).describe()
    pictures = [path for path in files if path.is_dir() or readers.format_of(path.name) == "image"]
    if pictures and len(pictures) < len(files):
        raise InvalidInput("Give either images or other files, not both.")
    lines: list[Any] = []
    if pictures:
        for file, answer in client.predict_images(name, pictures, scaling, params=params, **options).items():
            key = "outputs" if isinstance(answer, dict) else "predictions"
            lines.append(results.dumps({"file": file, key: results.jsonable(answer)}))

    def model_takes(data: Any) -> bool:
        try:
            client.predict(name, data, params=params, **options)
        except (InvalidInput, ModelFailed):
            return False
        return True

    for path in () if pictures else files:
        reading = ReadOptions(
            model,
            PIECE_BYTES,
            header=header,
            date_format=date_format,
            encoding=encoding,
            warn=functools.partial(warn_about, path),
            model_takes=model_takes,
        )
        try:
            data, own = readers.read_whole(path, reading)
            lines.append(
                client.predict(name, data, params={**(own or {}), **(params or {})} or None, **options).to_json()
            )
        except (DataError, InvalidInput) as error:
            raise InvalidInput(f"{path}: {error}") from error
    click.echo("\n".join(lines), output)
