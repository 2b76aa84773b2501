"""`mlflow-triton predict`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from ..runtime import DataError
from .base import Command
from .common import json_option, reading_options, target_option

if TYPE_CHECKING:
    from ..deployments import TritonPlugin
    from ..files.chunks import ReadOptions
    from ..inference.call import PredictOptions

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
    top_k: int | None,
    model_version: str | None,
    model_uri: str | None,
    outputs: str | None,
    timeout: float | None,
) -> None:
    """Score a few files, and print the answers.

    It reads JSON, JSON Lines, CSV, Parquet, .npy and .npz files, images, and folders of images. It prints one line
    of JSON for each file or image.
    """
    from ..deployments import TritonPlugin
    from ..errors import InvalidInput, ModelFailed
    from ..files import readers
    from ..files.chunks import ReadOptions
    from ..text import warn_about

    options: PredictOptions = {
        "params": params,
        "top_k": top_k,
        "model_version": model_version,
        "model_uri": model_uri,
        "outputs": outputs.split(",") if outputs else None,
        "timeout": timeout,
    }
    images = [path for path in files if path.is_dir() or readers.format_of(path.name) == "image"]
    if images and len(images) < len(files):
        raise InvalidInput("Give either images or other files, not both.")

    def model_takes(data: Any) -> bool:
        try:
            client.predict(name, data, **options)
        except (InvalidInput, ModelFailed):
            return False
        return True

    with TritonPlugin(target) as client:
        if images:
            lines = _score_images(client, name, images, scaling, options)
        else:
            reading = functools.partial(
                ReadOptions,
                client.predictor(name, model_version, model_uri).describe(),
                CHUNK_BYTES,
                header=header,
                date_format=date_format,
                encoding=encoding,
                model_takes=model_takes,
            )
            lines = [
                _score_file(client, name, path, reading(warn=functools.partial(warn_about, path)), options)
                for path in files
            ]
    click.echo("\n".join(lines), output)


def _score_images(
    client: TritonPlugin, name: str, images: list[Path], scaling: str, options: PredictOptions
) -> list[str]:
    from ..inference import results

    lines = []
    for file, answer in client.predict_images(name, images, scaling, **options).items():
        key = "outputs" if isinstance(answer, dict) else "predictions"
        lines.append(results.dumps({"file": file, key: results.jsonable(answer)}))
    return lines


def _score_file(client: TritonPlugin, name: str, path: Path, reading: ReadOptions, options: PredictOptions) -> str:
    from ..errors import InvalidInput
    from ..files import readers

    try:
        data, params_in_file = readers.read_whole(path, reading)
        options = options.copy()
        options["params"] = {**(params_in_file or {}), **(options["params"] or {})} or None
        return str(client.predict(name, data, **options).to_json())
    except (DataError, InvalidInput) as error:
        raise InvalidInput(f"{path}: {error}") from error
