"""Any model with the `python_function` flavor, in a worker behind Triton's Python backend."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import yaml

from .. import model_config, runtime
from ..errors import InvalidInput
from ..record import CONFIG, Files
from ..runtime.tensors import wire_shape
from ..sources import Source
from . import ports, wheels
from .base import Job, Layout, own_config, signature

ROW_WISE = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm", "mlflow.catboost")
DEFAULT_MAX_BATCH_SIZE = 1_000_000  # only a ceiling for one request: Triton never waits to fill a batch


def lay_out(job: Job) -> Layout:
    source, options, schema = job.source, job.options, signature(job.source)
    inputs, outputs = (
        ports.from_schema(schema["inputs"], "input"),
        ports.from_schema(schema["outputs"], "output"),
    )
    config = _config(job, inputs, outputs)
    model_config.set_parameters(config, {model_config.SIGNATURE: json.dumps(schema)})
    manifest = {
        "format": runtime.FORMAT,
        "python": python_minor(source),
        "inputs": inputs,
        "outputs": outputs,
        "max_batch_size": config.max_batch_size,
        "load_timeout_s": options.timeout,
        "predict_timeout_s": options.predict_timeout,
        **options.model_dump(include={"env", "device", "threads", "inter_op_threads", "check_example"}),
    }
    if options.env in ("build", "packed") and "requirements.txt" not in source.files:
        raise InvalidInput("The model has no requirements.txt. Log it again, or set env=<a Python on the server>.")
    code = Path(runtime.__file__).parent
    release: Files = {
        "manifest.json": json.dumps(manifest, indent=1).encode(),
        **runtime_files(),
        **{f"model/{name}": path for name, path in source.files.items()},
    }
    if options.env == "packed":
        release.update({f"wheels/{name}": path for name, path in wheels.collect(source, manifest["python"]).items()})
    # Triton imports "<version>.<file name>", so the entry file cannot lie in a subfolder.
    files: Files = {f"1/{job.release}.py": code / "model.py", CONFIG: model_config.dumps(config)}
    files.update({f"1/{job.release}/{name}": file for name, file in release.items()})
    batching = f"on, up to {config.max_batch_size:,} rows" if config.max_batch_size else "off"
    note = (
        f"Runs in a worker: Python {manifest['python']}, env={options.env}, instances={options.instances or 1}, "
        f"device={options.device}, threads={options.threads or 'all'}, dynamic batching {batching}."
    )
    return Layout(files, True, [note], details={"python": manifest["python"]})


def runtime_files() -> Files:
    code = sorted(Path(runtime.__file__).parent.glob("*.py"))
    return {f"{runtime.PACKAGE}/{file.name}": file for file in code if file.stem not in ("model", "convert", "native")}


def python_minor(source: Source) -> str:
    version = source.flavors["python_function"].get("python_version")
    if not version and "python_env.yaml" in source.files:
        version = (yaml.load(source.files["python_env.yaml"].read_bytes(), yaml.BaseLoader) or {}).get("python")
    parts = str(version).split(".")[:2]
    if len(parts) < 2 or not all(part.isdigit() for part in parts) or [*map(int, parts)] < [3, 9]:
        raise InvalidInput(f"The model was logged with Python {version}. A worker needs Python 3.9 or later.")
    return ".".join(parts)


def is_row_wise(source: Source) -> bool:
    flavor = source.flavors["python_function"]
    return flavor.get("loader_module") in ROW_WISE and flavor.get("predict_fn") != "score"


def _config(job: Job, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> model_config.Config:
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
    model_config.apply_options(config, job.options)
    return config
