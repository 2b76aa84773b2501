"""What a layout function takes and gives."""

from __future__ import annotations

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
from ..sources import Source
from ..transports.protocol import ControlTransport
from . import model_config

EMBEDDED = "mlflow-triton"
"""The name by which the embedded server calls itself."""
MAX_EXAMPLE_BYTES = 512 << 20


@dataclass(frozen=True)
class LayoutRequest:
    name: str
    release: str
    source: Source
    options: Options
    server: ControlTransport | None
    sample: Any = None
    """The rows of the option compile_data."""
    not_native: str | None = None
    """Why a native backend has turned out not to serve the model."""

    def about_server(self) -> dict[str, Any]:
        """Its name and version, if it can be asked: a dry run needs no server."""
        try:
            return self.server.server_metadata() if self.server else {}
        except (Denied, Unavailable):
            return {}

    def triton_version(self) -> tuple[int, ...]:
        """The embedded server has a newer runtime than its version tells, so it counts as the newest."""
        about = self.about_server()
        if about.get("name", EMBEDDED) == EMBEDDED:
            return (99, 0)
        return tuple(int(part) for part in about["version"].split(".")[:2])


@dataclass
class Layout:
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


def signature(source: Source) -> dict[str, list[dict[str, Any]]]:
    stored = source.mlmodel.get("signature") or {}
    return {part: json.loads(stored.get(part) or "[]") or [] for part in ("inputs", "outputs", "params")}


def input_example(job: LayoutRequest) -> Any:
    return read_example(job.source) if job.options.check_example else None


def read_example(source: Source) -> Any:
    """MLflow's loader opens any path that MLmodel or the example names, so both are checked first."""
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


def own_config(job: LayoutRequest, logged: Path | None) -> bytes | None:
    """The user's config, byte for byte unless its name or an option forces a change."""
    path = Path(job.options.config) if job.options.config else logged
    if job.options.config and path and not path.is_file():
        raise InvalidInput(f"The option config names {path}, which is not a file. Pass config= to drop it.")
    text = None
    if path:
        with path.open("rb") as file:
            text = file.read(model_config.MAX_CONFIG_BYTES + 1)
    given = model_config.parse(text or b"", job.options.config or f"The model's {CONFIG}")
    config = model_config.new()
    config.CopyFrom(given)
    if config.name:
        config.name = job.name
    rows = job.options.max_batch_size
    if rows == 0:
        config.ClearField("dynamic_batching")
    elif rows:
        if text and not config.max_batch_size:
            raise InvalidInput("max_batch_size would change the shapes in this model's own config. Edit that instead.")
        config.max_batch_size = rows
        if not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    model_config.apply_options(config, job.options)
    return text if config == given else model_config.dumps(config)
