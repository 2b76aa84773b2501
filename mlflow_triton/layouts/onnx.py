"""The `onnx` flavor, on Triton's onnxruntime backend."""

from __future__ import annotations

import logging
import posixpath
from pathlib import Path
from typing import Any

from .. import sources
from ..errors import InvalidInput
from ..record import CONFIG, Files
from ..schema import ModelKind, TensorSpec
from ..sources import Source
from . import model_config, onnx_graph
from .base import Layout, LayoutRequest, generated_config, input_example, own_config, release_folder

log = logging.getLogger(__name__)

# From this Triton version on: NVIDIA's container, and the IR version and opset that its runtime reads.
_READABLE = [
    ((2, 71), "26.07", 13, 26),
    ((2, 66), "26.02", 13, 25),
    ((2, 60), "25.08", 11, 23),
    ((2, 56), "25.03", 10, 22),
    ((2, 46), "24.05", 10, 21),
    ((0, 0), "24.04", 9, 20),
]
_NOT_LABELS = ("requirements.txt", "constraints.txt", "environment_variables.txt")


def lay_out(request: LayoutRequest) -> Layout:
    source = request.source
    relative = source.inside(source.flavors["onnx"].get("data", "model.onnx"))
    if relative not in source.files:
        raise InvalidInput(f"The model's MLmodel names the file {relative!r}, which is missing.")
    path = source.files[relative]
    model = onnx_graph.read(path)
    warn_if_too_new(request, model)
    files: Files = {"model.onnx": path, **_weight_files(source, model, posixpath.dirname(relative))}

    notes = []
    classes = onnx_graph.remove_zipmaps(model)
    if onnx_graph.use_builtin_locale(model):
        notes.append(f"Its text steps use the locale {onnx_graph.BUILTIN_LOCALE}, which every server has.")
    if classes:
        notes.append(f"Triton has no map type, so {', '.join(classes)} is a [rows, classes] tensor.")
    if notes:
        files["model.onnx"] = onnx_graph.portable(path)

    logged = {**sources.logged_beside(source), **source.files}
    labels = {name: file for name, file in logged.items() if _is_label_file(name)}
    if request.options.config or CONFIG in logged:
        folder = _with_own_config(own_config(request, logged.get(CONFIG)) or b"", files)
        return Layout({**labels, **folder}, False, notes, input_example(request), onnx_file=path)

    inputs, outputs = onnx_graph.interface(model, path.parent, bool(request.options.max_batch_size))
    config = generated_config(request, ModelKind.ONNX, "onnxruntime", "model.onnx")
    model_config.declare_tensors(config, inputs, outputs, request.options)
    files.update(labels)
    for position, output in enumerate(outputs):
        filename = _label_file_of(output, len(outputs), labels)
        if not filename and output.name in classes:
            filename = f"classes_{position}.txt"
            files[filename] = "".join(f"{' '.join(label.splitlines())}\n" for label in classes[output.name]).encode()
        if filename:
            config.output[position].label_filename = f"1/{request.release}/{filename}"
    settings = f"device={request.options.device}"
    if request.options.max_batch_size is not None:  # otherwise that is decided later, with a note of its own
        settings += f", dynamic batching {model_config.describe_batching(config)}"
    notes.append(f"Runs on the onnxruntime backend: {settings}.")
    return Layout(release_folder(request, config, files), True, notes, input_example(request), onnx_file=path)


def _weight_files(source: Source, model: Any, folder: str) -> Files:
    files: Files = {}
    for location in onnx_graph.external_files(model):
        stored = posixpath.join(folder, source.inside(location))
        if stored not in source.files:
            raise InvalidInput(f"The model keeps weights in {location!r}, which was not logged with it.")
        files[source.inside(location)] = source.files[stored]
    return files


def _with_own_config(text: bytes, files: Files) -> Files:
    """A model folder that has the files where the user's config expects them."""
    config = model_config.parse(text, CONFIG)
    version = max(config.version_policy.specific.versions, default=1)
    filename = config.default_model_filename or "model.onnx"
    if "/" in filename or filename in (".", ".."):
        raise InvalidInput(f"The config's default_model_filename must be a plain file name, not {filename!r}.")
    placed = {f"{version}/{filename if name == 'model.onnx' else name}": file for name, file in files.items()}
    return {CONFIG: text, **placed}


def _is_label_file(name: str) -> bool:
    return name.endswith(".txt") and "/" not in name and name not in _NOT_LABELS


def _label_file_of(output: TensorSpec, output_count: int, labels: dict[str, Path]) -> str | None:
    """The file named after this output, or else the only one, if it has a line for each class."""
    for name in (f"{output.name}_labels.txt", f"{output.name}.txt"):
        if name in labels:
            return name
    if len(labels) != 1:
        return None
    name = next(iter(labels))
    fits = output_count == 1 or output.shape[-1:] == (len(labels[name].read_bytes().splitlines()),)
    return name if fits else None


def warn_if_too_new(request: LayoutRequest, model: Any) -> None:
    version = request.triton_version()
    _, container, max_ir, max_opset = next(row for row in _READABLE if version >= row[0])
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    if model.ir_version > max_ir or opset > max_opset:
        log.warning(
            f"This model has ONNX IR version {model.ir_version} and opset {opset}, but NVIDIA's container {container} "
            f"reads at most IR version {max_ir} and opset {max_opset}. If it does not load, export it again for those."
        )
