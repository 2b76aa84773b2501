"""Image files as the tensor that a model's config asks for."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InvalidInput, InvalidState, NotFound
from ..runtime import REQUEST, DataError, rows
from ..schema import DTYPES
from .call import Call
from .predictor import Predictor
from .spec import ModelSpec, TensorSpec

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 170_000_000
SMALL_PIXELS = 50_000_000
MAX_PIXELS_PER_BYTE = 100
BATCH = 32
DEFAULT_SIDE = 224
# Each is (pixel - offset) / divisor, for RGB and for grey.
SCALINGS: dict[str, tuple[tuple[Any, Any], tuple[float, float]]] = {
    "none": ((0, 1), (0, 1)),
    "inception": ((127.5, 127.5), (127.5, 127.5)),
    "vgg": (((123, 117, 104), 1), (128, 1)),
    "imagenet": (((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)), (114.495, 57.63)),
}


@dataclass(frozen=True)
class Format:
    """How a model takes images."""

    tensor: TensorSpec
    scaling: str
    channels: int = 0
    """0 if the model decodes the files itself."""
    channels_first: bool = False
    height: int = 0
    width: int = 0

    def read(self, content: bytes) -> Any:
        if not self.channels:
            return content
        pixels = np.asarray(self._decoded(content), np.float32).reshape(self.height, self.width, self.channels)
        for_colour, for_grey = SCALINGS[self.scaling]
        offset, divisor = for_grey if self.channels == 1 else for_colour
        pixels = (pixels - np.float32(offset)) / np.float32(divisor)
        return (pixels.transpose(2, 0, 1) if self.channels_first else pixels).astype(DTYPES[self.tensor.datatype])

    def _decoded(self, content: bytes) -> Any:
        try:
            from PIL import Image, ImageOps
        except ImportError as error:
            raise InvalidState("Images need Pillow: install mlflow-triton[images].") from error
        try:
            opened = Image.open(io.BytesIO(content))
            if opened.width * opened.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            if opened.width * opened.height > max(SMALL_PIXELS, MAX_PIXELS_PER_BYTE * len(content)):
                raise ValueError(f"it has over {SMALL_PIXELS:,} pixels, and over {MAX_PIXELS_PER_BYTE} for each byte")
            image: Any = opened
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("L" if self.channels == 1 else "RGB").resize(
                (self.width, self.height), Image.Resampling.BILINEAR
            )
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
            raise DataError(f"It is not a readable image: {reason}.") from error

    @property
    def has_batch(self) -> bool:
        return len(self.tensor.shape) == 4 if self.channels else self.tensor.shape[0] == -1

    @property
    def batch(self) -> int:
        if not self.has_batch:
            return 1
        return BATCH if self.tensor.shape[0] < 0 else self.tensor.shape[0]


def format_of(model: ModelSpec, scaling: str) -> Format:
    if scaling not in SCALINGS:
        raise InvalidInput(f"scaling must be one of {list(SCALINGS)}, not {scaling!r}.")
    given = [each for each in model.inputs.values() if each.name != REQUEST]
    given = [each for each in given if not each.optional] or given
    if len(given) == 1 and given[0].datatype == "BYTES":
        return Format(given[0], scaling)
    if len(given) != 1 or len(given[0].shape) not in (3, 4):
        raise InvalidInput(f"Images need one input with a height, a width and channels, but {model.expects}.")
    (tensor,) = given
    first, last = tensor.shape[-3], tensor.shape[-1]
    stated = next((each.get("format") for each in model.config.get("input", ()) if each["name"] == tensor.name), None)
    if stated not in ("FORMAT_NCHW", "FORMAT_NHWC") and (first in (1, 3)) == (last in (1, 3)):
        raise InvalidInput(f"{tensor} does not show where its 1 or 3 channels are. Set `format` in the config.")
    channels_first = stated == "FORMAT_NCHW" or (stated != "FORMAT_NHWC" and first in (1, 3))
    if scaling != "none" and "INT" in tensor.datatype:
        raise InvalidInput(f"{tensor} holds whole numbers, so it takes no scaling.")
    sides = tensor.shape[-2:] if channels_first else tensor.shape[-3:-1]
    height, width = (side if side > 0 else DEFAULT_SIDE for side in sides)
    is_grey = (first if channels_first else last) == 1
    return Format(tensor, scaling, 1 if is_grey else 3, channels_first, height, width)


def find(sources: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files named, and the images under the folders named, each folder's in order."""
    found: list[Path] = []
    for source in map(Path, sources):
        if not source.exists():
            raise NotFound(f"There is no file or folder {source}.")
        inside = sorted(
            path for path in source.rglob("*") if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")
        )
        if source.is_dir() and not inside:
            raise NotFound(f"{source} holds no images.")
        found += inside or [source]
    return found


def predict_batch(predictor: Predictor, form: Format, images: list[Any], **options: Any) -> Any:
    """The answers, row by row, to at most `form.batch` images from `form.read`."""
    model = predictor.describe(call=Call.of(options))
    array = np.stack(images) if form.channels else np.array(images, object)
    if form.has_batch and form.tensor.shape[0] > len(images):  # a fixed batch size has to be filled
        array = np.concatenate([array, np.zeros((form.tensor.shape[0] - len(images), *array.shape[1:]), array.dtype)])
    data: Any = array if form.has_batch else array[0]
    if model.model_kind.is_pyfunc:
        first = model.signature["inputs"][0]
        data = {first["name"]: data} if "name" in first else data
        return rows.cut(predictor.predict(data, **options)["predictions"], 0, len(images))
    outputs = predictor.predict({form.tensor.name: data}, **options)["outputs"]
    return {name: value[: len(images)] if form.has_batch else value[np.newaxis] for name, value in outputs.items()}


def predict(predictor: Predictor, paths: list[Path], scaling: str, **options: Any) -> Iterator[tuple[Path, Any]]:
    form = format_of(predictor.describe(call=Call.of(options)), scaling)
    for start in range(0, len(paths), form.batch):
        batch = paths[start : start + form.batch]
        images = []
        for path in batch:
            try:
                images.append(form.read(path.read_bytes()))
            except DataError as error:
                raise InvalidInput(f"{path}: {error}") from error
        answers = predict_batch(predictor, form, images, **options)
        yield from ((path, _row(answers, row)) for row, path in enumerate(batch))


def _row(answers: Any, row: int) -> Any:
    if isinstance(answers, dict):
        return {key: _row(value, row) for key, value in answers.items()}
    return answers.iloc[row] if hasattr(answers, "iloc") else answers[row]
