"""What a layout function takes and gives."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow.models import Model

from .. import model_config
from ..errors import Denied, InvalidInput, Unavailable
from ..options import Options
from ..record import CONFIG, Files
from ..sources import Source
from ..transports.protocol import Transport

EMBEDDED = "mlflow-triton"
"""The name by which the embedded server calls itself."""


@dataclass(frozen=True)
class Job:
    name: str
    release: str
    source: Source
    options: Options
    server: Transport | None
    sample: Any = None
    """The rows of the option compile_data."""
    lacks: str | None = None
    """A backend that the server has turned out not to have."""

    def about_server(self) -> dict[str, Any]:
        """Its name and version, if it can be asked: a dry run needs no server."""
        try:
            return self.server.server_metadata() if self.server else {}
        except (Denied, Unavailable):
            return {}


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


def signature(source: Source) -> dict[str, list[dict[str, Any]]]:
    stored = source.mlmodel.get("signature") or {}
    return {part: json.loads(stored.get(part) or "[]") or [] for part in ("inputs", "outputs", "params")}


def input_example(job: Job) -> Any:
    if not (job.options.check_example and job.source.mlmodel.get("saved_input_example_info")):
        return None
    return Model.load(str(job.source.path)).load_input_example(str(job.source.path))


def own_config(job: Job, logged: Path | None) -> bytes | None:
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
