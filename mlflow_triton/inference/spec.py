"""What the server says that a model takes and gives."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from .. import model_config
from ..errors import Denied
from ..transports.protocol import Json, Transport


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    shape: tuple[int, ...]
    """With the batch dimension, if there is one."""
    optional: bool = False
    padded: bool = False
    """Whether the last dimension is one that Triton needs and the model does not have."""

    def __str__(self) -> str:
        return f"{self.name} {self.datatype} {list(self.shape)}{' (optional)' if self.optional else ''}"


@dataclass(frozen=True)
class ModelSpec:
    name: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_batch_size: int = 0
    stateful: bool = False
    kind: str | None = None
    """Which of our layouts wrote its config, if one did."""
    release: str | None = None
    signature: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    config: Json = field(default_factory=dict, compare=False)

    @property
    def expects(self) -> str:
        return f"{self.name!r} expects {', '.join(map(str, self.inputs.values()))}"


def fetch(transport: Transport, name: str, version: str = "") -> ModelSpec:
    try:
        return from_config(transport.config(name, version))
    except Denied:  # a server can restrict the config and leave the metadata open
        metadata = transport.metadata(name, version)
    inputs, outputs = (
        {
            each["name"]: TensorSpec(each["name"], each["datatype"], tuple(map(int, each["shape"])))
            for each in metadata[side]
        }
        for side in ("inputs", "outputs")
    )
    return ModelSpec(name, inputs, outputs, kind="pyfunc" if "mlflow_request" in inputs else None)


def from_config(config: Json) -> ModelSpec:
    max_batch_size, kind = (
        int(config.get("max_batch_size", 0)),
        model_config.parameter(config, model_config.KIND),
    )

    def tensor(entry: Json) -> TensorSpec:
        batch = (-1,) if max_batch_size and not entry.get("is_shape_tensor") else ()
        return TensorSpec(
            entry["name"],
            entry["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES"),
            (*batch, *map(int, entry.get("dims", ()))),
            entry.get("optional", False),
            bool(kind and "reshape" in entry and not entry["reshape"].get("shape")),
        )

    return ModelSpec(
        config["name"],
        {entry["name"]: tensor(entry) for entry in config.get("input", ())},
        {entry["name"]: tensor(entry) for entry in config.get("output", ())},
        max_batch_size,
        "sequence_batching" in config,
        kind,
        model_config.parameter(config, model_config.RELEASE),
        json.loads(model_config.parameter(config, model_config.SIGNATURE) or "{}"),
        config,
    )
