"""Any model with the `python_function` flavor, in a worker behind Triton's Python backend."""

from __future__ import annotations

import dataclasses
import io
import json
import logging
import re
import zipfile
from pathlib import Path
from typing import Any

from .. import runtime, sources
from ..errors import InvalidInput, unknown_name
from ..options import Options
from ..record import CONFIG, Files, content
from ..runtime import parts
from ..runtime.environments import local_packages, needs, uv_lock
from ..runtime.mlflow_types import NUMBER_DTYPES
from ..runtime.worker.tensors import Port, wire_shape
from ..schema import ModelKind, TensorSpec
from ..sources import Source
from . import model_config, ports, traits, wheels
from .base import Layout, LayoutRequest, generated_config, own_config, release_folder, signature

log = logging.getLogger(__name__)

_RUNTIME = Path(runtime.__file__).parent
_ENTRY_FILE = _RUNTIME / "host/model.py"
_LIKE_A_SECRET = re.compile(r"(?i)(^|_)(key|token|secret|password)$")
_ROW_WISE = [f"mlflow.{name}" for name in ("sklearn", "xgboost", "lightgbm", "catboost")]
_STATISTICAL = [f"mlflow.{name}" for name in ("statsmodels", "prophet", "pmdarima", "diviner", "h2o", "spark")]
_ALSO_ON_CPU = [*_STATISTICAL, "mlflow.openai"]
DEFAULT_MAX_BATCH_SIZE = 1_000_000  # only a ceiling for one request: Triton never waits to fill a batch


@dataclasses.dataclass(frozen=True)
class Engines:
    """What `compile=auto` adds to a worker."""

    manifest: dict[str, Any]
    files: Files
    requirements: list[str]


def lay_out(request: LayoutRequest, engines: Engines | None = None) -> Layout:
    source = request.source
    inputs = ports.from_signature(signature(source)["inputs"], "input")
    outputs = ports.from_signature(signature(source)["outputs"], "output")
    config = _config(request, inputs, outputs)
    options = request.options if config.instance_group else with_default_device(source, request.options)
    # The host keeps the queue of a single instance. Under a limit, Triton's own can stall for half a second.
    is_single = model_config.most_instances(config, options) == 1
    model_config.apply_options(config, options.model_copy(update={"max_queue_size": None}) if is_single else options)
    python = python_minor(source)
    found = traits.of(source)
    manifest: dict[str, Any] = {
        "format": runtime.FORMAT,
        "python": python,
        "inputs": inputs,
        "outputs": outputs,
        "max_batch_size": config.max_batch_size,
        "load_timeout_s": options.timeout,
        "predict_timeout_s": options.predict_timeout,
        "idle_timeout_s": options.idle_timeout,
        "max_queue_size": options.max_queue_size if is_single else None,
        "takes_rows": _rows_tensor(inputs) is not None,
        "registry_version": source.pinned.version,
        "streams": found.get("streams", False),
        "env_vars": options.env_vars or {},
        "secrets": options.secrets or {},
        "model_config": _config_overrides(source, options),
        "origin": sources.origin_of(source) if may_trace(source) else None,
        **options.model_dump(include={"log_requests", "log_sample", "metrics"}),
        **options.model_dump(include={"env", "device", "threads", "inter_op_threads", "check_example", "concurrency"}),
    }
    files = runtime_files() | {f"{parts.MODEL}/{name}": path for name, path in source.files.items()}
    if engines:
        manifest["engines"] = engines.manifest
        files.update({f"{parts.ENGINES}/{name}": file for name, file in engines.files.items()})
    environment = f"env={options.env}"
    missing = []
    if options.env == "build":
        wanted = _needs(request, engines)
        manifest["needs"] = dataclasses.asdict(wanted)
        missing = wanted.missing_without_conda()
    elif options.env == "packed":
        manifest["architecture"] = options.architecture or wheels.guess_architecture(request.server)
        wanted = _needs(request, engines)
        warn_of_conda(wanted, "env=packed takes only wheels")
        packed = wheels.collect(source, wanted, python, manifest["architecture"])
        files.update({f"{parts.WHEELS}/{name}": path for name, path in packed.items()})
        environment += f", architecture={manifest['architecture']}"
    files["manifest.json"] = json.dumps(manifest, indent=1).encode()
    chosen = options.model_dump(include={"concurrency", "idle_timeout", "max_queue_size"}, exclude_none=True)
    note = (
        f"Runs in a worker: Python {python}, {environment}, {model_config.describe_instances(config)}, "
        f"device={options.device}, threads={options.threads or 'all'}, "
        f"{''.join(f'{name}={value:g}, ' for name, value in chosen.items())}"
        f"dynamic batching {model_config.describe_batching(config)}."
    )
    folder = {f"1/{config.default_model_filename}": _ENTRY_FILE, **release_folder(request, config, files)}
    notes = [note]
    if missing:
        notes.append(f"Only conda.yaml names {', '.join(missing)}, so the server needs micromamba or conda for that.")
    if options.log_requests:
        notes.append(f"The server writes {options.log_sample * 100:g}% of the requests to {options.log_requests}.")
    elif "log_sample" in options.model_fields_set:
        log.warning("The option log_sample has no effect without log_requests.")
    for name in filter(_LIKE_A_SECRET.search, options.env_vars or ()):
        log.warning("The value of %s is stored in the repository. If it is a secret, use the option secrets.", name)
    details: dict[str, Any] = {"python": python, **({"traits": found} if found else {})}
    if options.env in ("build", "packed"):
        details["environment"] = None  # the first load tells
    return Layout(folder, generated=True, notes=notes, details=details, may_trace=may_trace(source))


def manifest_path(release: str) -> str:
    return f"1/{release}/manifest.json"


def manifest_of(files: Files, release: str) -> dict[str, Any]:
    return json.loads(content(files, manifest_path(release)) or b"")


def with_manifest(files: Files, release: str, **changes: Any) -> Files:
    """A release's files, with these keys of its manifest replaced."""
    return {**files, manifest_path(release): json.dumps({**manifest_of(files, release), **changes}, indent=1).encode()}


def may_trace(source: Source) -> bool:
    return source.flavors["python_function"].get("loader_module") not in _ROW_WISE + _STATISTICAL


def _config_overrides(source: Source, options: Options) -> dict[str, Any] | None:
    """MLflow ignores a key that the model was not logged with, and says so only in the server's log."""
    logged = source.flavors["python_function"].get("config")
    known = [str(key) for key in logged] if isinstance(logged, dict) else []
    for key in options.config_overrides or ():
        if not known:
            raise InvalidInput("The model was logged without a model_config, so there is nothing to override.")
        if key not in known:
            raise InvalidInput(f"{unknown_name('key of model_config', key, known)} An empty model_config= resets it.")
    return options.config_overrides


def runtime_files() -> Files:
    """A release's own copy of the runtime package, as one file: Triton asks S3 about each file a dozen times."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for file in sorted(set(_RUNTIME.rglob("*.py")) - {_ENTRY_FILE}):
            # A ZipInfo has a fixed date, so that the same code gives the same bytes.
            entry = zipfile.ZipInfo(f"{runtime.PACKAGE}/{file.relative_to(_RUNTIME).as_posix()}")
            archive.writestr(entry, file.read_bytes())
    return {f"{runtime.PACKAGE}.zip": packed.getvalue()}


def _needs(request: LayoutRequest, engines: Engines | None) -> needs.Needs:
    source = request.source
    try:
        found = uv_lock.applied(source.path, needs.read(source.path))
        local_packages.relocated(found, source.path, str)  # refuses a path that leads out of the model
    except RuntimeError as error:
        raise InvalidInput(str(error)) from error
    added = list(engines.requirements) if engines else []
    mlflow = found.mlflow()
    if request.options.log_requests and mlflow and mlflow.name == "mlflow-skinny":  # all of MLflow brings it
        added.append("pyarrow")
    return dataclasses.replace(found, packages=found.packages + added)


def warn_of_conda(wanted: needs.Needs, reason: str) -> None:
    if missing := wanted.missing_without_conda():
        log.warning(
            "Only the model's conda.yaml names %s, which will not be installed: %s. If the model needs that, log it "
            "again with pip_requirements, or give the server micromamba and make a new release with env=build, as by "
            "changing any option.",
            ", ".join(missing),
            reason,
        )


def python_minor(source: Source) -> str:
    """The version of Python that the model was logged with, such as "3.11"."""
    version = source.flavors["python_function"].get("python_version") or needs.python_version(source.path)
    text = str(version) if isinstance(version, (str, float)) else "of an unknown version"
    found = re.match(r"3\.([1-9][0-9]?)(\.|$)", text)
    if not found or int(found[1]) < 9:
        raise InvalidInput(f"The model was logged with Python {text[:40]}. A worker needs Python 3.9 or later.")
    return f"3.{found[1]}"


def with_default_device(source: Source, options: Options) -> Options:
    """Keep a CPU flavor on the CPU, unless a GPU was asked for. Triton would start a copy on each GPU."""
    on_cpu = source.flavors["python_function"].get("loader_module") in _ROW_WISE + _ALSO_ON_CPU
    if on_cpu and options.device == "auto" and not options.gpus:
        return options.model_copy(update={"device": "cpu"})
    return options


def is_row_wise(source: Source) -> bool:
    """Whether the model's library is known to answer each row by itself, so that requests can be merged."""
    flavor = source.flavors["python_function"]
    return flavor.get("loader_module") in _ROW_WISE and flavor.get("predict_fn") != "score"


def _config(request: LayoutRequest, inputs: list[Port], outputs: list[Port]) -> model_config.ModelConfig:
    fixed = [port["tensor"] for port in inputs + outputs if port["shape"][:1] != [-1]]
    max_batch_size = request.options.max_batch_size
    if max_batch_size and fixed:
        raise InvalidInput(f"max_batch_size needs a free first dimension, which the signature's {fixed} lack.")
    if max_batch_size is None:
        max_batch_size = DEFAULT_MAX_BATCH_SIZE if is_row_wise(request.source) and not fixed else 0
    config = generated_config(request, ModelKind.PYFUNC, "python", "")
    # Triton imports "<version>.<file name>", so the entry file cannot lie in the release's folder.
    config.default_model_filename = f"{request.release}.py"
    config.max_batch_size = max_batch_size
    if request.options.config:
        # The tensors, the entry file and the signature are ours. The user's config adds scheduling and the like.
        own = model_config.parse(own_config(request, None) or b"", CONFIG)
        for ours in ("input", "output", "platform", "backend", "default_model_filename", "version_policy"):
            own.ClearField(ours)
        for ours in (model_config.SIGNATURE, model_config.TRAITS, model_config.EXAMPLE):
            own.parameters.pop(ours, None)
        config.MergeFrom(own)
    batched = config.max_batch_size > 0
    if batched:
        config.dynamic_batching.SetInParent()
    for port in inputs:
        model_config.add_tensor(config.input, _on_the_wire(port, optional=True), batched)
    if rows := _rows_tensor(inputs):
        model_config.add_tensor(config.input, rows, batched)
    for port in outputs:
        model_config.add_tensor(config.output, _on_the_wire(port, optional=False), batched)
    model_config.add_tensor(config.input, TensorSpec(runtime.REQUEST, "BYTES", (1, 1), optional=bool(inputs)), batched)
    for name in (runtime.RESPONSE, runtime.RELEASE):
        model_config.add_tensor(config.output, TensorSpec(name, "BYTES", (1, 1)), batched)
    return config


def _rows_tensor(inputs: list[Port]) -> TensorSpec | None:
    """The one tensor that can stand for all columns, if they have the same type of number."""
    kinds = {port["kind"] for port in inputs}
    if len(kinds) != 1 or not kinds <= NUMBER_DTYPES.keys() or any(port["tensor"] == runtime.ROWS for port in inputs):
        return None
    return TensorSpec(runtime.ROWS, inputs[0]["datatype"], (-1, len(inputs)), optional=True)


def _on_the_wire(port: Port, optional: bool) -> TensorSpec:
    return TensorSpec(port["tensor"], port["datatype"], tuple(wire_shape(port["shape"])), optional)
