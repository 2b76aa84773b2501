"""`compile=onnx`: a model that is converted in its own environment, compared, and served with no worker."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import progress
from ..compile import converters, exchange
from ..compile.agreement import Reference
from ..errors import InvalidInput, LoadFailed
from ..options import Options
from ..runtime import codec, environments
from ..runtime.environments import interpreters
from ..schema import ModelKind
from . import model_config, onnx_graph, ports, pyfunc
from .base import Layout, LayoutRequest, generated_config, input_example, release_folder, signature
from .onnx import warn_if_too_new

_CUDA_OPTIONS_SINCE = (2, 47)  # container 24.06; older ones refuse a config that has any
# A bare package over our folder: the model's environment cannot run our own __init__.py, and may hold another copy.
_BOOT = """
import sys
sys.path[:] = filter(None, sys.path)
import types
sys.modules["mlflow_triton_compile"] = package = types.ModuleType("mlflow_triton_compile")
package.__path__ = [sys.argv[1]]
from mlflow_triton_compile.compile import convert
convert.main(sys.argv[2])
"""


def lay_out(request: LayoutRequest) -> Layout:
    with refusing():
        return from_result(request, convert(request))


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except exchange.Refused as reason:
        message = f"compile=onnx cannot take this model. {reason} Without compile, it runs in a worker."
        raise InvalidInput(message) from None


def convert(request: LayoutRequest) -> Path:
    """Run the converter, and return the folder that has its result."""
    folder = Path(tempfile.mkdtemp(dir=request.source.scratch)).absolute()
    task = write_task(request, folder)
    try:
        with (
            _converter_python(request, task["flavor"]) as python,
            progress.step(f"Converting {request.name!r} to ONNX, and comparing its answers with the original's"),
        ):
            # In a folder of ours, so that nothing in the user's or the model's is imported or read as a setting.
            command = [python, "-c", _BOOT, str(Path(__file__).parents[1]), str(folder)]
            interpreters.run(command, "run the converter", cwd=folder)
    except RuntimeError as error:
        raise LoadFailed(str(error)) from error
    return folder


def write_task(request: LayoutRequest, folder: Path) -> exchange.Task:
    """Tell the converter what to do, unless MLmodel already shows that the model cannot be compiled."""
    source = request.source
    logged = signature(source)
    pyfunc_flavor = source.flavors.get("python_function", {})
    flavor = pyfunc_flavor.get("loader_module", "").removeprefix("mlflow.")
    if flavor not in converters.CONVERTERS:
        supported, own = ", ".join(converters.CONVERTERS), ", ".join(source.flavors)
        raise exchange.Refused(f"It converts the flavors {supported}, and this model has {own}.")
    if logged["params"] or request.options.config:
        raise exchange.Refused("A compiled model takes no params, and its config is generated.")
    if request.sample is None and not source.mlmodel.get("saved_input_example_info"):
        raise exchange.Refused(exchange.NO_ROWS)
    task = exchange.Task(
        model=str(source.path),
        flavor=flavor,
        predict_fn=pyfunc_flavor.get("predict_fn", "predict"),
        inputs=ports.from_signature(logged["inputs"], "input"),
        data=request.sample,
        tolerance=request.options.tolerance,
    )
    (folder / exchange.TASK).write_bytes(codec.dumps(task))
    return task


@contextlib.contextmanager
def _converter_python(request: LayoutRequest, flavor: str) -> Iterator[str]:
    named = request.options.env
    if named not in ("build", "packed"):
        found = shutil.which(os.path.expanduser(named))
        if found is None:
            raise InvalidInput(f"env={named} is not a Python on this machine, where the model is converted.")
        yield os.path.abspath(found)
        return
    minor = pyfunc.python_minor(request.source)
    packages = ("onnx", "onnxruntime", *converters.CONVERTERS[flavor].packages)
    phases = [""]
    with progress.step("Building the converter's environment", lambda: phases[-1]):
        python, hold = environments.held(
            lambda: environments.build(request.source.path, minor, packages, phases.append)
        )
    with hold:
        yield python


def read_result(folder: Path) -> tuple[exchange.Report, Path | bytes, Any]:
    """What the converter has left in the folder: its report, the file to serve, and the graph in that file."""
    if (folder / exchange.REFUSAL).exists():
        raise exchange.Refused((folder / exchange.REFUSAL).read_text(encoding="utf-8")[:2000])
    report: exchange.Report = codec.loads((folder / exchange.REPORT).read_bytes())
    path = folder / exchange.MODEL
    model = onnx_graph.read(path)
    return report, onnx_graph.portable(path) if onnx_graph.use_builtin_locale(model) else path, model


def from_result(request: LayoutRequest, folder: Path) -> Layout:
    report, file, model = read_result(folder)
    warn_if_too_new(request, model)

    options = _with_defaults(request)
    config = generated_config(request, ModelKind.NATIVE, "onnxruntime", "model.onnx")
    model_config.declare_tensors(config, *onnx_graph.interface(model, folder), options)
    model_config.set_recipe(config, report["recipe"])
    if options.device != "cpu" and request.triton_version() >= _CUDA_OPTIONS_SINCE:
        # Otherwise a GPU multiplies in TF32, which keeps three digits. Instances on a CPU ignore this.
        accelerators = config.optimization.execution_accelerators
        accelerators.gpu_execution_accelerator.add(name="cuda", parameters={"use_tf32": "0"})
    note = (
        f"Compiled to ONNX. On {report['rows_compared']:,} rows, the largest difference from the original is "
        f"{report['max_difference']:.3g}. The answers also agree on {report['rows_generated']:,} rows generated from "
        f"those. Dynamic batching is {'on' if config.max_batch_size else 'off'}."
    )
    measured = {"max_difference": report["max_difference"], "rows_compared": report["rows_compared"]}
    return Layout(
        release_folder(request, config, {"model.onnx": file}),
        generated=True,
        notes=[note],
        example=input_example(request),
        details={**measured, "tolerance": options.tolerance},
        references=[Reference(*fields) for fields in report["references"]],
    )


def _with_defaults(request: LayoutRequest) -> Options:
    """The device and the batching that the model would get in a worker."""
    options = pyfunc.with_default_device(request.source, request.options)
    if options.device != request.options.device:  # two is what Triton gives an ONNX model on a CPU by itself
        options = options.model_copy(update={"instances": options.instances or 2})
    if options.max_batch_size is None and pyfunc.is_row_wise(request.source):
        options = options.model_copy(update={"max_batch_size": pyfunc.DEFAULT_MAX_BATCH_SIZE})
    return options
