"""Any model with the `python_function` flavor, in a worker behind Triton's Python backend."""

from __future__ import annotations

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any

from .. import runtime
from ..errors import InvalidInput
from ..options import Options
from ..record import CONFIG, Files
from ..runtime.environments import local_packages, needs
from ..runtime.worker.tensors import wire_shape
from ..sources import Source
from . import model_config, ports, wheels
from .base import Layout, LayoutRequest, own_config, signature

log = logging.getLogger(__name__)

ROW_WISE = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm", "mlflow.catboost")
CPU_FLAVORS = (
    *ROW_WISE,
    *("mlflow.statsmodels", "mlflow.prophet", "mlflow.pmdarima", "mlflow.diviner"),
    *("mlflow.h2o", "mlflow.spark", "mlflow.openai"),
)
DEFAULT_MAX_BATCH_SIZE = 1_000_000  # only a ceiling for one request: Triton never waits to fill a batch


def lay_out(job: LayoutRequest) -> Layout:
    source, schema = job.source, signature(job.source)
    inputs, outputs = (
        ports.from_schema(schema["inputs"], "input"),
        ports.from_schema(schema["outputs"], "output"),
    )
    config, options = _config(job, inputs, outputs)
    model_config.set_parameters(config, {model_config.SIGNATURE: json.dumps(schema)})
    manifest: dict[str, Any] = {
        "format": runtime.FORMAT,
        "python": python_minor(source),
        "inputs": inputs,
        "outputs": outputs,
        "max_batch_size": config.max_batch_size,
        "load_timeout_s": options.timeout,
        "predict_timeout_s": options.predict_timeout,
        **options.model_dump(include={"env", "device", "threads", "inter_op_threads", "check_example"}),
    }
    packed: dict[str, Path] = {}
    environment = f"env={options.env}"
    if options.env == "build":
        manifest["needs"] = dataclasses.asdict(_needs(source))
    elif options.env == "packed":
        manifest["architecture"] = options.architecture or wheels.guess_architecture(job.server)
        packed = wheels.collect(source, _needs(source), manifest["python"], manifest["architecture"])
        environment += f", architecture={manifest['architecture']}"
    code = Path(runtime.__file__).parent
    release: Files = {
        "manifest.json": json.dumps(manifest, indent=1).encode(),
        **runtime_files(),
        **{f"model/{name}": path for name, path in source.files.items()},
        **{f"wheels/{name}": path for name, path in packed.items()},
    }
    # Triton imports "<version>.<file name>", so the entry file cannot lie in a subfolder.
    files: Files = {f"1/{job.release}.py": code / "host/model.py", CONFIG: model_config.dumps(config)}
    files.update({f"1/{job.release}/{name}": file for name, file in release.items()})
    batching = f"on, up to {config.max_batch_size:,} rows" if config.max_batch_size else "off"
    note = (
        f"Runs in a worker: Python {manifest['python']}, {environment}, {model_config.describe_instances(config)}, "
        f"device={options.device}, threads={options.threads or 'all'}, dynamic batching {batching}."
    )
    return Layout(files, True, [note], details={"python": manifest["python"]})


def runtime_files() -> Files:
    folder = Path(runtime.__file__).parent
    files = sorted(set(folder.rglob("*.py")) - {folder / "host/model.py"})
    return {f"{runtime.PACKAGE}/{file.relative_to(folder).as_posix()}": file for file in files}


def _needs(source: Source) -> needs.Needs:
    try:
        found = needs.read(source.path)
        local_packages.relocated(found, source.path, str)  # refuses a path that leads out of the model
    except RuntimeError as error:
        raise InvalidInput(str(error)) from error
    if missing := needs.only_in_conda(source.path, found):
        log.warning(
            "Only the model's conda.yaml names %s, which will not be installed. If the model needs that, log it "
            "again with pip_requirements, or set env=<a conda environment's Python on the server>.",
            ", ".join(missing),
        )
    return found


def python_minor(source: Source) -> str:
    version = source.flavors["python_function"].get("python_version") or needs.python_version(source.path)
    text = str(version) if isinstance(version, (str, float)) else "of an unknown version"
    found = re.match(r"3\.([1-9][0-9]?)(\.|$)", text)
    if not found or int(found[1]) < 9:
        raise InvalidInput(f"The model was logged with Python {text[:40]}. A worker needs Python 3.9 or later.")
    return f"3.{found[1]}"


def placed(source: Source, options: Options) -> Options:
    """Keep a CPU flavor on the CPU, unless a GPU was asked for. Triton would start a copy on each GPU."""
    on_cpu = source.flavors["python_function"].get("loader_module") in CPU_FLAVORS
    if on_cpu and options.device == "auto" and not options.gpus:
        return options.model_copy(update={"device": "cpu"})
    return options


def is_row_wise(source: Source) -> bool:
    flavor = source.flavors["python_function"]
    return flavor.get("loader_module") in ROW_WISE and flavor.get("predict_fn") != "score"


def _config(
    job: LayoutRequest, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]
) -> tuple[model_config.Config, Options]:
    """The config, and the options with the device that it was made for."""
    fixed = [port["tensor"] for port in inputs + outputs if port["shape"][:1] != [-1]]
    max_batch_size = job.options.max_batch_size
    if max_batch_size and fixed:
        raise InvalidInput(f"max_batch_size needs a free first dimension, which the signature's {fixed} lack.")
    if max_batch_size is None:
        max_batch_size = DEFAULT_MAX_BATCH_SIZE if is_row_wise(job.source) and not fixed else 0
    config = model_config.generated(
        job.name, job.release, "pyfunc", backend="python", default_model_filename=f"{job.release}.py"
    )
    if job.options.config:
        # Its tensors and its entry file are ours; the user's config adds scheduling and the like.
        own = model_config.parse(own_config(job, None) or b"", CONFIG)
        max_batch_size = own.max_batch_size or max_batch_size
        for ours in ("input", "output", "platform", "backend", "default_model_filename", "version_policy"):
            own.ClearField(ours)
        config.MergeFrom(own)
    config.max_batch_size, batched = max_batch_size, max_batch_size > 0
    for port in inputs:
        model_config.add_tensor(
            config.input, port["tensor"], port["datatype"], wire_shape(port["shape"]), batched, optional=True
        )
    model_config.add_tensor(config.input, runtime.REQUEST, "BYTES", [1, 1], batched, optional=bool(inputs))
    for port in outputs:
        model_config.add_tensor(config.output, port["tensor"], port["datatype"], wire_shape(port["shape"]), batched)
    model_config.add_tensor(config.output, runtime.RESPONSE, "BYTES", [1, 1], batched)
    if batched:
        config.dynamic_batching.SetInParent()
    options = job.options if config.instance_group else placed(job.source, job.options)
    model_config.apply_options(config, options)
    return config, options
