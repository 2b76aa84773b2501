"""`compile=onnx`: a model converted in its own environment, proven, and served with no worker."""

from __future__ import annotations

import json
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from .. import runtime
from ..compile.agreement import Reference
from ..errors import InvalidInput, LoadFailed
from ..record import CONFIG, Files
from ..runtime import codec, environments
from ..runtime.environments import interpreters
from . import model_config, onnx_graph, ports, pyfunc
from .base import Layout, LayoutRequest, input_example, signature
from .onnx import warn_if_too_new

log = logging.getLogger(__name__)

_TREES = ("onnxmltools", "skl2onnx")
_CONVERTERS = {"sklearn": _TREES, "xgboost": _TREES, "lightgbm": _TREES, "pytorch": ("onnxscript",)}
_CUDA_OPTIONS_SINCE = (2, 47)  # container 24.06; older ones refuse a config that has any
# A bare package over our folder: the model's environment cannot run our own __init__.py, and may hold another copy.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); import types;"
    "sys.modules['mlflow_triton_compile'] = package = types.ModuleType('mlflow_triton_compile');"
    "package.__path__ = [sys.argv[1]];"
    "from mlflow_triton_compile.compile import convert; convert.main(sys.argv[2])"
)


def lay_out(job: LayoutRequest) -> Layout:
    source, options, schema = job.source, job.options, signature(job.source)
    flavor = source.flavors.get("python_function", {}).get("loader_module", "").removeprefix("mlflow.")
    if flavor not in _CONVERTERS:
        raise _refusal(f"It converts {list(_CONVERTERS)} models, and this one has the flavors {list(source.flavors)}.")
    if schema["params"] or options.config:
        raise _refusal("A compiled model takes no params, and its config is generated.")
    if job.sample is None and not source.mlmodel.get("saved_input_example_info"):
        raise _refusal("It has no input example to compare the answers on. Name a file with compile_data=PATH.")
    folder = Path(tempfile.mkdtemp(dir=source.scratch)).absolute()
    report = _convert(job, flavor, folder, ports.from_schema(schema["inputs"], "input"))
    graph = onnx_graph.read(folder / "model.onnx")
    file: Path | bytes = folder / "model.onnx"
    if onnx_graph.use_builtin_locale(graph):
        file = onnx_graph.portable(folder / "model.onnx")
    warn_if_too_new(job, graph)
    inputs, outputs = onnx_graph.interface(graph, folder)
    placed = pyfunc.placed(source, options)
    if placed.device != options.device:  # two is what Triton gives an ONNX model on a CPU by itself
        options = placed.model_copy(update={"instances": options.instances or 2})
    if options.max_batch_size is None and pyfunc.is_row_wise(source):
        options = options.model_copy(update={"max_batch_size": pyfunc.DEFAULT_MAX_BATCH_SIZE})
    config = model_config.for_tensors(
        job.name, job.release, "native", "onnxruntime", "model.onnx", inputs, outputs, options
    )
    if options.device != "cpu" and job.triton_version() >= _CUDA_OPTIONS_SINCE:
        # Else a GPU multiplies in TF32, which keeps three digits. Instances on a CPU ignore this.
        accelerators = config.optimization.execution_accelerators
        accelerators.gpu_execution_accelerator.add(name="cuda", parameters={"use_tf32": "0"})
    recipe, generated = report.pop("recipe"), report.pop("rows_generated")
    model_config.set_parameters(
        config, {model_config.SIGNATURE: json.dumps(schema), model_config.RECIPE: json.dumps(recipe)}
    )
    note = (
        f"Compiled to ONNX. On {report['rows_compared']:,} rows, the largest difference from the original is "
        f"{report['max_difference']:.3g}. The answers also agree on {generated:,} rows generated from those. "
        f"Dynamic batching is {'on' if config.max_batch_size else 'off'}."
    )
    files: Files = {f"1/{job.release}/model.onnx": file, CONFIG: model_config.dumps(config)}
    references = [Reference(*each) for each in codec.loads((folder / "references").read_bytes())]
    return Layout(files, True, [note], input_example(job), {**report, "tolerance": options.tolerance}, references)


def _refusal(reason: str) -> InvalidInput:
    return InvalidInput(f"compile=onnx cannot take this model. {reason} Without compile, it runs in a worker.")


def _convert(job: LayoutRequest, flavor: str, folder: Path, inputs: list[dict[str, Any]]) -> dict[str, Any]:
    source, options = job.source, job.options
    task = {
        "model": str(source.path),
        "flavor": flavor,
        "predict_fn": source.flavors["python_function"].get("predict_fn", "predict"),
        "inputs": inputs,
        "data": job.sample,
        "tolerance": options.tolerance,
    }
    (folder / "job").write_bytes(codec.dumps(task))
    log.info("Converting %r to ONNX.", job.name)
    try:
        python = options.env
        if python in ("build", "packed"):
            extra = ("onnx", "onnxruntime", *_CONVERTERS[flavor])
            python = environments.build(source.path, pyfunc.python_minor(source), extra=extra)
        found = shutil.which(os.path.expanduser(python))
        if found is None:
            raise InvalidInput(f"env={python} is not a Python on this machine, where compile=onnx converts the model.")
        # In a folder of ours, so that nothing in the user's or the model's is imported or read as a setting.
        command = [os.path.abspath(found), "-c", _BOOT, str(Path(runtime.__file__).parents[1]), str(folder)]
        interpreters.run(command, "run the converter", cwd=folder)
    except RuntimeError as error:
        raise LoadFailed(str(error)) from error
    report = json.loads((folder / "report.json").read_text())
    if "error" in report:
        raise _refusal(report["error"][:2000])
    return report
