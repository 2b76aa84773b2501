"""From TensorFlow Serving: its model folders, archives and batching settings, into the MLflow registry."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import mlflow
import yaml
from google.protobuf import text_format
from mlflow import types
from mlflow.models import Model, ModelSignature
from mlflow.utils import PYTHON_VERSION

from .. import flavor, options, sources, text
from ..errors import InvalidInput
from ..runtime import DataError
from ..schema import DTYPES, TensorSpec
from . import saved_models
from .protobufs import message_class

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 200 << 30
REQUIREMENTS = (
    'tensorflow-cpu; sys_platform == "linux" and platform_machine == "x86_64"',
    'tensorflow; sys_platform != "linux" or platform_machine != "x86_64"',
)
_BATCHING = ("max_batch_size", "batch_timeout_micros", "max_enqueued_batches", "num_batch_threads")
_THREADS = ("intra_op_parallelism", "inter_op_parallelism")
_SAGEMAKER_BATCH_SIZE = 8


def unpack(archive: Path, folder: Path) -> None:
    """Unpack a tar archive. It may hold only plain files, and none may land outside the folder."""
    total_bytes = 0
    try:
        with tarfile.open(archive, "r:*") as tar:
            for count, entry in enumerate(tar):
                path = PurePosixPath(entry.name)
                total_bytes += entry.size
                if count > sources.MAX_FILES or total_bytes > MAX_UNPACKED_BYTES or len(path.parts) > sources.MAX_DEPTH:
                    raise InvalidInput(f"{archive} has over {sources.MAX_FILES:,} files, 200 GB or 64 levels.")
                leads_outside = path.is_absolute() or ".." in path.parts or "\\" in entry.name
                if leads_outside or not (entry.isfile() or entry.isdir()):
                    raise InvalidInput(f"In {archive}, {entry.name!r} is a link or leads outside. Pack plain files.")
                if entry.isfile():
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    tar.makefile(entry, str(folder / path))
    except (tarfile.TarError, EOFError) as error:
        raise InvalidInput(f"{archive} is neither a folder nor a whole tar archive: {error}") from error


def find(root: Path) -> dict[Path, dict[int, Path]]:
    """Each model's folder, with its versions in order."""
    models: dict[Path, dict[int, Path]] = {}
    for file in sorted(root.rglob("saved_model.pb")):
        folder = file.parent
        if folder.name.isascii() and folder.name.isdigit():
            other = models.setdefault(folder.parent, {}).setdefault(int(folder.name), folder)
            if other != folder:
                raise InvalidInput(f"{other} and {folder} are both version {int(folder.name)}. Remove one.")
    return {model: dict(sorted(versions.items())) for model, versions in models.items()}


def _batching_file(path: Path) -> dict[str, int]:
    fields = {name: (number, "Number") for number, name in enumerate(_BATCHING, 1)}
    message = message_class({"Batching": fields, "Number": {"value": (1, "int64")}})()
    try:
        with path.open("rb") as file:
            content = file.read(1 << 20)
        text_format.Parse(text.decode(content, path), message, allow_unknown_field=True)
    except (text_format.ParseError, DataError, RecursionError) as error:
        raise InvalidInput(f"{path} is not a TF Serving batching file: {error}") from error
    found = {field.name: number.value for field, number in message.ListFields()}
    if not found:
        raise InvalidInput(f"{path} sets none of {_BATCHING}.")
    return found


def _sagemaker_variables() -> dict[str, int]:
    """The settings that SageMaker's TF Serving container would take from this environment."""
    is_batching_off = os.environ.get("SAGEMAKER_TFS_ENABLE_BATCHING", "").lower() == "false"
    found = {}
    for name in _THREADS if is_batching_off else _BATCHING + _THREADS:
        variable = f"SAGEMAKER_TFS_{name.upper()}"
        value = os.environ.get(variable, "").strip()
        if value.isdecimal():
            found[name] = int(value)
        elif value:
            raise InvalidInput(f"{variable} must be a whole number, not {value!r}.")
    return found


def deployment_options(batching_file: Path | None) -> dict[str, int]:
    """TF Serving's settings as our options. The file overrides SageMaker's variables."""
    given = _sagemaker_variables()
    if batching_file:
        given.update(_batching_file(batching_file))
    is_batched = any(name in given for name in _BATCHING)
    size = given.get("max_batch_size", _SAGEMAKER_BATCH_SIZE if is_batched else 0)
    mapped = {
        "max_batch_size": size,
        "max_queue_delay_us": given.get("batch_timeout_micros") if size else None,
        "max_queue_size": size * given.get("max_enqueued_batches", 0),
        "instances": given.get("num_batch_threads"),
        "threads": given.get("intra_op_parallelism"),
        "inter_op_threads": given.get("inter_op_parallelism"),
    }
    return options.parse({key: value for key, value in mapped.items() if value}).stored()  # 0 is TensorFlow's "auto"


def _schema(tensors: list[TensorSpec]) -> types.Schema:
    return types.Schema([types.TensorSpec(DTYPES[each.datatype], each.shape, each.name) for each in tensors])


def save_model(
    path: str, mlflow_model: Model, folder: Path, defaults: dict[str, int], requirements: Sequence[str]
) -> None:
    """Save a SavedModel in MLflow's own `tensorflow` flavor, so that it also loads without this package."""
    key, inputs, outputs = saved_models.signature(folder / "saved_model.pb")
    if any(tensor.shape[:1] != (-1,) for tensor in inputs + outputs) and "max_batch_size" in defaults:
        log.warning("%s has a tensor without a free first dimension, so the batching settings are left out.", folder)
        defaults = {name: value for name, value in defaults.items() if not name.startswith("max_")}
    for name, file in sources.walk(folder.resolve()).items():
        target = Path(path, "saved_model", name)
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.is_dir():
            target.mkdir()
        else:
            shutil.copyfile(file, target)
    needed = [f"mlflow=={mlflow.__version__}", *requirements]
    Path(path, "requirements.txt").write_text("".join(f"{line}\n" for line in needed))
    environment = {"python": PYTHON_VERSION, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    Path(path, "python_env.yaml").write_text(yaml.safe_dump(environment))
    mlflow_model.signature = ModelSignature(_schema(inputs), _schema(outputs))
    mlflow_model.metadata = {options.MODEL_DEFAULTS: defaults, "tf_serving_version": int(folder.name)}
    mlflow_model.add_flavor(
        "tensorflow", saved_model_dir="saved_model", meta_graph_tags=["serve"], signature_def_key=key
    )
    mlflow_model.add_flavor(
        "python_function",
        loader_module="mlflow.tensorflow",
        python_version=PYTHON_VERSION,
        env={"virtualenv": "python_env.yaml"},
    )
    mlflow_model.save(str(Path(path, "MLmodel")))


def log_model(folder: Path, name: str, defaults: dict[str, int], requirements: Sequence[str]) -> Any:
    """Register one version folder of TF Serving, and tag the registry's version with its number."""
    logged = Model.log(
        **flavor.named("model"),
        flavor=sys.modules[__name__],
        registered_model_name=name,
        folder=folder,
        defaults=defaults,
        requirements=requirements or REQUIREMENTS,
    )
    mlflow.MlflowClient().set_model_version_tag(
        name, str(logged.registered_model_version), "tf_serving_version", str(int(folder.name))
    )
    return logged
