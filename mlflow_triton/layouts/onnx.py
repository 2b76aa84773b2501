"""The `onnx` flavor, on Triton's onnxruntime backend."""

from __future__ import annotations

import json
import logging
import posixpath
from pathlib import Path
from typing import Any

from .. import sources
from ..errors import InvalidInput
from ..record import CONFIG, Files
from . import model_config, onnx_graph
from .base import Layout, LayoutRequest, input_example, own_config, signature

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


def lay_out(job: LayoutRequest) -> Layout:
    source = job.source
    relative = source.inside(source.flavors["onnx"].get("data", "model.onnx"))
    if relative not in source.files:
        raise InvalidInput(f"The model's MLmodel names the file {relative!r}, which is missing.")
    path = source.files[relative]
    model = onnx_graph.read(path)
    warn_if_too_new(job, model)
    graph: Files = {"model.onnx": path}
    for location in onnx_graph.external_files(model):
        stored = posixpath.join(posixpath.dirname(relative), source.inside(location))
        if stored not in source.files:
            raise InvalidInput(f"The model keeps weights in {location!r}, which was not logged with it.")
        graph[source.inside(location)] = source.files[stored]
    classes, notes = onnx_graph.remove_zipmaps(model), []
    if onnx_graph.use_builtin_locale(model):
        notes.append(f"Its text steps use the locale {onnx_graph.BUILTIN_LOCALE}, which every server has.")
    if classes:
        notes.append(f"Triton has no map type, so {', '.join(classes)} is a [rows, classes] tensor.")
    if notes:
        graph["model.onnx"] = onnx_graph.portable(path)
    beside = {**sources.logged_beside(source), **source.files}
    labels = {
        name: file
        for name, file in beside.items()
        if name.endswith(".txt")
        and "/" not in name
        and name not in ("requirements.txt", "constraints.txt", "environment_variables.txt")
    }
    if job.options.config or CONFIG in beside:
        files = _with_own_config(own_config(job, beside.get(CONFIG)) or b"", graph)
        return Layout({**labels, **files}, False, notes, input_example(job))
    inputs, outputs = onnx_graph.interface(model, path.parent, bool(job.options.max_batch_size))
    config = model_config.for_tensors(
        job.name, job.release, "onnx", "onnxruntime", "model.onnx", inputs, outputs, job.options
    )
    model_config.set_parameters(config, {model_config.SIGNATURE: json.dumps(signature(source))})
    batching = f"on, up to {config.max_batch_size:,} rows" if config.max_batch_size else "off"
    notes.append(f"Runs on the onnxruntime backend: device={job.options.device}, dynamic batching {batching}.")
    graph.update(labels)
    for number, (output, port) in enumerate(zip(config.output, outputs)):
        filename = _label_file(port, len(outputs), labels)
        if not filename and port.name in classes:
            filename = f"classes_{number}.txt"
            graph[filename] = "".join(f"{' '.join(label.splitlines())}\n" for label in classes[port.name]).encode()
        if filename:
            output.label_filename = f"1/{job.release}/{filename}"
    files = {f"1/{job.release}/{name}": file for name, file in graph.items()}
    return Layout({**files, CONFIG: model_config.dumps(config)}, True, notes, input_example(job))


def _with_own_config(text: bytes, graph: Files) -> Files:
    config = model_config.parse(text, CONFIG)
    version = max(config.version_policy.specific.versions, default=1)
    filename = config.default_model_filename or "model.onnx"
    if "/" in filename or filename in (".", ".."):
        raise InvalidInput(f"The config's default_model_filename must be a plain file name, not {filename!r}.")
    return {
        CONFIG: text,
        **{f"{version}/{filename if name == 'model.onnx' else name}": file for name, file in graph.items()},
    }


def _label_file(output: model_config.Port, outputs: int, labels: dict[str, Path]) -> str | None:
    """The file named after this output, or else the only one, if it has a line for each class."""
    for name in (f"{output.name}_labels.txt", f"{output.name}.txt"):
        if name in labels:
            return name
    if len(labels) != 1:
        return None
    ((name, file),) = labels.items()
    return name if outputs == 1 or output.shape[-1:] == [len(file.read_bytes().splitlines())] else None


def warn_if_too_new(job: LayoutRequest, model: Any) -> None:
    version = job.triton_version()
    _, container, max_ir, max_opset = next(row for row in _READABLE if version >= row[0])
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    if model.ir_version > max_ir or opset > max_opset:
        log.warning(
            "This model has ONNX IR version %d and opset %d, but NVIDIA's container %s reads at most IR version "
            "%d and opset %d. If it does not load, export it again for those.",
            *(model.ir_version, opset, container, max_ir, max_opset),
        )
