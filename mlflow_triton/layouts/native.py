"""What the flavors share that put a pyfunc model's own file on a native backend.

A model goes there only if its files show that the backend will run the very function that pyfunc calls.
"""

from __future__ import annotations

import numpy as np

from ..record import Files
from ..runtime.recipes import InputRecipe, Recipe
from ..schema import DTYPES, ModelKind, TensorSpec, datatype_of
from . import model_config
from .base import Layout, LayoutRequest, NeedsWorker, generated_config, input_example, release_folder, signature


def only_tensor(request: LayoutRequest, side: str, name: str) -> TensorSpec:
    """The one tensor of the signature's "inputs" or "outputs", under the name that the backend gives it."""
    entries = signature(request.source)[side]
    if len(entries) != 1 or entries[0]["type"] != "tensor" or "name" in entries[0]:
        raise NeedsWorker(f"a native backend needs a signature whose {side} are one unnamed tensor")
    stored = entries[0]["tensor-spec"]
    return TensorSpec(name, datatype_of(np.dtype(stored["dtype"])) or "BYTES", tuple(stored["shape"]))


def input_recipe(tensor: TensorSpec) -> InputRecipe:
    return {"tensor": tensor.name, "dtype": DTYPES[tensor.datatype].name}


def array_recipe(takes: TensorSpec, gives: TensorSpec) -> Recipe:
    """The recipe of a model that takes one array and gives one."""
    return {
        "inputs": [input_recipe(takes)],
        "result": {"style": "array", "output": gives.name, "dtype": DTYPES[gives.datatype].name},
    }


def config(
    request: LayoutRequest, backend: str, filename: str, inputs: list[TensorSpec], outputs: list[TensorSpec]
) -> model_config.ModelConfig:
    if signature(request.source)["params"] or request.options.config:
        raise NeedsWorker("params and a config of your own are not supported on a native backend")
    if any(not tensor.shape for tensor in inputs + outputs):
        raise NeedsWorker("it has a tensor that is a scalar or of unknown rank")
    made = generated_config(request, ModelKind.NATIVE, backend, filename)
    model_config.declare_tensors(made, inputs, outputs, request.options)
    return made


def layout(request: LayoutRequest, config: model_config.ModelConfig, recipe: Recipe, files: Files) -> Layout:
    model_config.set_recipe(config, recipe)
    return Layout(
        release_folder(request, config, files),
        generated=True,
        notes=[f"Runs on Triton's {config.backend} backend, since its file is in that backend's format."],
        example=input_example(request),
        details={"backend": config.backend},
    )
