"""What the server says that a model takes and gives."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .. import layouts, sources
from ..errors import Denied
from ..layouts import model_config
from ..layouts.base import LayoutRequest
from ..options import Options
from ..record import CONFIG, content
from ..runtime import REQUEST, ROWS, DataError, routing
from ..runtime.recipes import Recipe
from ..runtime.worker.tensors import columns_key
from ..schema import DTYPES, ModelKind, Signature, TensorSpec, Traits, datatype_of
from ..transports.protocol import CallExtras, Json, Transport


class RowsInput(NamedTuple):
    """The columns that a worker takes side by side in one tensor."""

    labels: pd.Index
    dtypes: list[np.dtype]
    datatype: str
    key: str


@dataclass(frozen=True)
class ModelSpec:
    """What a deployed model takes and gives.

    Attributes:
        name: The model's name on the server.
        inputs: Its input tensors, by name.
        outputs: Its output tensors, by name.
        max_batch_size: The most rows in one request, or 0 if the server does not batch it.
        stateful: Whether it takes sequences.
        model_kind: How it is served.
        release: The release that is loaded, if its config names one.
        signature: Its MLflow signature, under the keys `inputs`, `outputs` and `params`.
        recipe: For a pyfunc model on a native backend, what the client does around the model.
        config: Triton's whole config of the model, as JSON.
        rollout: During a rollout, the plan of the router that answers under the model's name.
        traits: What else MLflow says of it: its `task`, whether it `streams`, and whether it `takes_list`.
    """

    name: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_batch_size: int = 0
    stateful: bool = False
    model_kind: ModelKind = ModelKind.TRITON
    release: str | None = None
    signature: Signature = field(default_factory=dict)
    recipe: Recipe | None = None
    config: Json = field(default_factory=dict, compare=False, repr=False)
    rollout: routing.Plan | None = field(default=None, compare=False, repr=False)
    traits: Traits = field(default_factory=Traits)

    @property
    def kind(self) -> str | None:
        """The value of `model_kind`, such as `pyfunc` or `onnx`, or None for a model with a config of its own."""
        return self.model_kind.value

    @property
    def expects(self) -> str:
        return f"{self.name!r} expects {', '.join(map(str, self.inputs.values()))}"


def rows_input(model: ModelSpec) -> RowsInput | None:
    names: list[Any] = [column.get("name") for column in model.signature.get("inputs", ())]
    if ROWS not in model.inputs or ROWS in names or set(map(type, names)) != {str}:
        return None
    datatype = model.inputs[ROWS].datatype
    return RowsInput(pd.Index(names), [DTYPES[datatype]] * len(names), datatype, columns_key(names))


def fetch(transport: Transport, name: str, version: str, extras: CallExtras) -> ModelSpec:
    try:
        return from_config(transport.config(name, version, extras))
    except Denied:  # a server can restrict the config and leave the metadata open
        metadata = transport.metadata(name, version, extras)
    inputs = _from_metadata(metadata["inputs"])
    return ModelSpec(name, inputs, _from_metadata(metadata["outputs"]), model_kind=_kind_by_inputs(inputs))


def _from_metadata(tensors: list[Json]) -> dict[str, TensorSpec]:
    return {
        each["name"]: TensorSpec(each["name"], each["datatype"], tuple(map(int, each["shape"]))) for each in tensors
    }


def _kind_by_inputs(inputs: dict[str, TensorSpec]) -> ModelKind:
    return ModelKind.PYFUNC if REQUEST in inputs else ModelKind.TRITON


def from_model(name: str, model_uri: str) -> ModelSpec:
    """What this plugin would deploy for a model, where the server cannot be asked."""
    with sources.fetch(sources.pin(model_uri)) as source:
        layout = layouts.lay_out(
            LayoutRequest(name, "r0", source, Options(), None), layouts.choose_flavor(source, None)
        )
        model = from_stored_config(name, model_config.parse(content(layout.files, CONFIG) or b"", CONFIG))
    model.inputs.pop(ROWS, None)  # an earlier version may have deployed it
    return model


def from_stored_config(name: str, config: model_config.ModelConfig) -> ModelSpec:
    return from_config({**json.loads(model_config.to_json(config)), "name": name})


def from_arrays(name: str, data: Any) -> ModelSpec:
    """With no description at all, the arrays are taken as they are."""
    if not hasattr(data, "items"):
        raise DataError("This server has no metadata. Pass a dict of arrays, or model_uri= to take the types from.")
    inputs = {}
    for key, value in data.items():
        array = np.atleast_1d(np.asarray(value))
        inputs[str(key)] = TensorSpec(str(key), datatype_of(array.dtype) or "BYTES", array.shape)
    return ModelSpec(name, inputs, {})


def from_config(config: Json) -> ModelSpec:
    max_batch_size = int(config.get("max_batch_size", 0))
    kind = model_config.parameter(config, model_config.KIND)
    plan = model_config.plan_of(config)
    if plan and plan["max_rows"]:
        max_batch_size = min(max_batch_size, plan["max_rows"])

    def tensor(entry: Json) -> TensorSpec:
        batch = (-1,) if max_batch_size and not entry.get("is_shape_tensor") else ()
        return TensorSpec(
            entry["name"],
            entry["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES"),
            (*batch, *map(int, entry.get("dims", ()))),
            entry.get("optional", False),
            bool(kind and "reshape" in entry and not entry["reshape"].get("shape")),
        )

    inputs = {entry["name"]: tensor(entry) for entry in config.get("input", ())}
    is_known = any(kind == each.value for each in ModelKind)  # a newer client may have deployed another kind
    return ModelSpec(
        name=config["name"],
        inputs=inputs,
        outputs={entry["name"]: tensor(entry) for entry in config.get("output", ())},
        max_batch_size=max_batch_size,
        stateful="sequence_batching" in config,
        model_kind=ModelKind(kind) if is_known else _kind_by_inputs(inputs),
        release=model_config.parameter(config, model_config.RELEASE),
        signature=json.loads(model_config.parameter(config, model_config.SIGNATURE) or "{}"),
        recipe=json.loads(model_config.parameter(config, model_config.RECIPE) or "null"),
        config=config,
        rollout=plan,
        traits=json.loads(model_config.parameter(config, model_config.TRAITS) or "{}"),
    )
