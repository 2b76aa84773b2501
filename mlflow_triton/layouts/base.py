"""What a flavor's `lay_out` function takes and gives, and the steps that the flavors share."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow.models import Model
from mlflow.models.utils import EXAMPLE_DATA_KEY, EXAMPLE_PARAMS_KEY

from ..compile.agreement import Reference
from ..errors import Denied, InvalidInput, Unavailable
from ..options import Options
from ..record import CONFIG, Files
from ..schema import ModelKind, Signature
from ..sources import Source
from ..transports.protocol import ControlTransport
from . import model_config, traits

EMBEDDED = "mlflow-triton"
"""The name by which the embedded server calls itself."""
MAX_EXAMPLE_BYTES = 512 << 20


class NeedsWorker(Exception):
    """A native backend cannot serve the model. The message completes "Runs through pyfunc, because ..."."""


@dataclass(frozen=True)
class LayoutRequest:
    """A model, and the deployment and release that it is to become."""

    name: str
    release: str
    source: Source
    options: Options
    server: ControlTransport | None
    sample: Any = None
    """The rows of the option compile_data."""
    not_native: str | None = None
    """Why a native backend has turned out not to serve the model."""
    no_engines: str | None = None
    """Why the worker must go without the engines of `compile=auto`."""

    def server_metadata(self) -> dict[str, Any]:
        """The server's name and version, or nothing if it cannot be asked: a dry run needs no server."""
        try:
            return self.server.server_metadata() if self.server else {}
        except (Denied, Unavailable):
            return {}

    def is_embedded(self) -> bool:
        return self.server_metadata().get("name") == EMBEDDED

    def triton_version(self) -> tuple[int, ...]:
        """The embedded server has a newer runtime than its version tells, so it counts as the newest."""
        metadata = self.server_metadata()
        if metadata.get("name", EMBEDDED) == EMBEDDED:
            return (99, 0)
        return tuple(int(part) for part in metadata["version"].split(".")[:2])


@dataclass
class Layout:
    """A Triton model folder, and what the model must pass once it is loaded."""

    files: Files
    generated: bool
    """Whether the files lie under 1/<release>, so that publishing them overwrites nothing."""
    notes: list[str] = field(default_factory=list)
    """What was chosen for the user."""
    example: Any = None
    """An input that the loaded model must answer."""
    details: dict[str, Any] = field(default_factory=dict)
    """Kept in the record."""
    references: list[Reference] = field(default_factory=list)
    """Answers that the loaded model must give."""
    onnx_file: Path | None = None
    """An ONNX file on which the client can try the example before the server loads it."""
    rows_checked: bool = False
    """Whether the client has shown that the rows are independent, so that the server need not."""
    may_trace: bool = False
    """Whether the user should be told where the model's traces go."""


def signature(source: Source) -> Signature:
    stored = source.mlmodel.get("signature") or {}
    return {part: json.loads(stored.get(part) or "[]") or [] for part in ("inputs", "outputs", "params")}


def generated_config(request: LayoutRequest, kind: ModelKind, backend: str, filename: str) -> model_config.ModelConfig:
    """The start of a config that selects a file in this release's folder."""
    config = model_config.new(
        name=request.name,
        backend=backend,
        default_model_filename=f"{request.release}/{filename}",
        version_policy={"specific": {"versions": [1]}},
    )
    parameters = {
        model_config.RELEASE: request.release,
        model_config.KIND: str(kind.value),
        model_config.SIGNATURE: json.dumps(signature(request.source)),
    }
    if found := traits.of(request.source):
        parameters[model_config.TRAITS] = json.dumps(found)
    if request.options.show_example and (example := traits.serving_example(request.source)):
        parameters[model_config.EXAMPLE] = example
    model_config.set_parameters(config, parameters)
    return config


def release_folder(request: LayoutRequest, config: model_config.ModelConfig, files: Files) -> Files:
    """A model folder with the config at its top, and the files under 1/<release>."""
    placed = {f"1/{request.release}/{path}": file for path, file in files.items()}
    return {**placed, CONFIG: model_config.dumps(config)}


def input_example(request: LayoutRequest) -> Any:
    return read_example(request.source) if request.options.check_example else None


def read_example(source: Source) -> Any:
    """The model's input example. MLflow would open any path that MLmodel or the example names, so both are checked."""
    info = source.mlmodel.get("saved_input_example_info")
    if not info:
        return None
    relative = source.inside(info.get("artifact_path"))
    if relative not in source.files or source.files[relative].stat().st_size > MAX_EXAMPLE_BYTES:
        raise _unreadable_example(f"{relative!r} is missing, or larger than {MAX_EXAMPLE_BYTES >> 20} MB")
    try:
        stored = json.loads(source.files[relative].read_bytes())
        data = stored[EXAMPLE_DATA_KEY] if info.get(EXAMPLE_PARAMS_KEY) else stored
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _unreadable_example(f"{relative!r} is not the JSON that MLflow writes") from error
    if isinstance(data, str) and info.get("type") != "json_object":
        raise _unreadable_example(f"{relative!r} holds a text in place of its values")
    model = Model.from_dict({**source.mlmodel, "saved_input_example_info": {**info, "artifact_path": relative}})
    return model.load_input_example(str(source.path))


def _unreadable_example(reason: str) -> InvalidInput:
    return InvalidInput(f"The model's input example cannot be read: {reason}. Set check_example=false to go without.")


def own_config(request: LayoutRequest, logged: Path | None) -> bytes | None:
    """The user's config, byte for byte unless its name or an option forces a change."""
    path = logged
    if request.options.config:
        path = Path(request.options.config)
        if not path.is_file():
            raise InvalidInput(f"The option config names {path}, which is not a file. Pass config= to drop it.")
    text = None
    if path:
        with path.open("rb") as file:
            text = file.read(model_config.MAX_CONFIG_BYTES + 1)
    given = model_config.parse(text or b"", request.options.config or f"The model's {CONFIG}")
    config = copy.deepcopy(given)
    if config.name:
        config.name = request.name
    if request.options.max_batch_size == 0:
        config.ClearField("dynamic_batching")
    elif request.options.max_batch_size:
        if text and not config.max_batch_size:
            raise InvalidInput("max_batch_size would change the shapes in this model's own config. Edit that instead.")
        config.max_batch_size = request.options.max_batch_size
        if not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    model_config.apply_options(config, request.options)
    return text if config == given else model_config.dumps(config)
