"""What a caller must know of a model beyond its signature. The config carries it, so that callers need no registry."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from ..schema import Traits
from ..sources import Source

MAX_EXAMPLE_BYTES = 16 << 10
"""Every client fetches the config every few seconds."""
_MAX_FILE_BYTES = 16 << 20


def of(source: Source) -> Traits:
    """Only those that the model has."""
    traits = Traits()
    metadata = source.mlmodel.get("metadata")
    if isinstance(metadata, dict) and isinstance(metadata.get("task"), str):
        traits["task"] = metadata["task"][:100]
    if (source.flavors.get("python_function") or {}).get("streamable"):
        traits["streams"] = True
    if source.mlmodel.get("is_signature_from_type_hint"):
        traits["takes_list"] = True
    return traits


def serving_example(source: Source) -> str | None:
    """The input example as MLflow has written it for /invocations. A large one is cut to its first row."""
    info = source.mlmodel.get("saved_input_example_info")
    file = source.files.get(str(info.get("serving_input_path"))) if isinstance(info, dict) else None
    if file is None or file.stat().st_size > _MAX_FILE_BYTES:
        return None
    with contextlib.suppress(ValueError, RecursionError):  # it is only for show
        body = json.loads(file.read_bytes(), parse_constant=lambda name: None)
        for each in (body, _first_row(body)):
            text = json.dumps(each, separators=(",", ":"))
            if len(text) <= MAX_EXAMPLE_BYTES:
                return text
    return None


def _first_row(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key in ("columns", "params") else _first_row(item) for key, item in value.items()}
    return value[:1] if isinstance(value, list) else value
