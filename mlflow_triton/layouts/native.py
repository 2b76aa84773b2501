"""TorchScript and SavedModel files on Triton's `pytorch` and `tensorflow` backends.

A model goes there only if its files show that the backend will run the very function that pyfunc calls.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ..errors import InvalidInput
from ..record import CONFIG, Files
from ..schema import DTYPES, datatype_of
from . import model_config, saved_models, script_modules
from .base import Layout, LayoutRequest, input_example, signature
from .model_config import Port


class Unfit(Exception):
    """Why the model has to run in a worker."""


def torchscript(job: LayoutRequest) -> Layout:
    file = job.source.under(job.source.flavors["pytorch"].get("model_data", "data")).get("model.pth")
    if not file or not script_modules.is_script_module(file):
        raise Unfit("the pytorch backend takes only a ScriptModule that was logged with serialization_format='pickle'")
    if reason := script_modules.differs_from_pyfunc(file):
        raise Unfit(reason)
    inputs, outputs = _one_tensor(job, "inputs", "INPUT__0"), _one_tensor(job, "outputs", "OUTPUT__0")
    if {inputs.datatype, outputs.datatype} & {"BYTES", "UINT16", "UINT32", "UINT64"}:
        raise Unfit("the pytorch backend lacks a type of its signature")
    recipe = {"inputs": [_entry(inputs)], "result": _array_result(outputs)}
    return _layout(job, "pytorch", "model.pt", {"model.pt": file}, [inputs], [outputs], recipe, {})


def saved_model(job: LayoutRequest) -> Layout:
    flavor = job.source.flavors["tensorflow"]
    files = job.source.under(flavor["saved_model_dir"]) if "saved_model_dir" in flavor else {}
    if "saved_model.pb" not in files:
        raise Unfit("the tensorflow backend takes only a SavedModel, and this is a Keras file")
    tags, key = flavor.get("meta_graph_tags") or ["serve"], flavor.get("signature_def_key", "serving_default")
    try:
        _, inputs, outputs = saved_models.signature(files["saved_model.pb"], tags, key)
    except InvalidInput as error:
        raise Unfit(error.message) from error
    if "signature_def_key" in flavor:
        by_column = [each["type"] != "tensor" for each in signature(job.source)["inputs"]] or [True]
        recipe = {
            "inputs": [{**_entry(port), "key": port.name} for port in inputs],
            "result": {"style": "saved_model", "frames": by_column[0]},
        }
    elif not saved_models.is_the_call(files["saved_model.pb"], tags, key):
        raise Unfit(f"pyfunc calls the module, and its signature {key!r} is not known to be the same function")
    elif len(inputs) == len(outputs) == 1 and _one_tensor(job, "outputs", outputs[0].name) == outputs[0]:
        recipe = {"inputs": [_entry(inputs[0])], "result": _array_result(outputs[0])}
    else:
        raise Unfit("its serving signature is not the one tensor in and out that MLflow calls it with")
    placed: Files = {f"model.savedmodel/{path}": file for path, file in files.items()}
    parameters = {"TF_GRAPH_TAG": tags[0], "TF_SIGNATURE_DEF": key}
    return _layout(job, "tensorflow", "model.savedmodel", placed, inputs, outputs, recipe, parameters)


def _one_tensor(job: LayoutRequest, side: str, name: str) -> Port:
    specs = signature(job.source)[side]
    if len(specs) != 1 or specs[0]["type"] != "tensor" or "name" in specs[0]:
        raise Unfit(f"a native backend needs a signature whose {side} are one unnamed tensor")
    spec = specs[0]["tensor-spec"]
    return Port(name, datatype_of(np.dtype(spec["dtype"])) or "BYTES", spec["shape"])


def _entry(port: Port) -> dict[str, Any]:
    return {"tensor": port.name, "dtype": DTYPES[port.datatype].name}


def _array_result(port: Port) -> dict[str, Any]:
    return {"style": "array", "output": port.name, "dtype": DTYPES[port.datatype].name}


def _layout(
    job: LayoutRequest,
    backend: str,
    filename: str,
    files: Files,
    inputs: list[Port],
    outputs: list[Port],
    recipe: dict[str, Any],
    parameters: dict[str, str],
) -> Layout:
    schema = signature(job.source)
    if schema["params"] or job.options.config:
        raise Unfit("params and a config of your own are not supported on a native backend")
    if any(not port.shape for port in inputs + outputs):
        raise Unfit("it has a tensor that is a scalar or of unknown rank")
    config = model_config.for_tensors(job.name, job.release, "native", backend, filename, inputs, outputs, job.options)
    stored = {model_config.SIGNATURE: json.dumps(schema), model_config.RECIPE: json.dumps(recipe)}
    model_config.set_parameters(config, {**parameters, **stored})
    placed = {f"1/{job.release}/{path}": file for path, file in files.items()}
    note = f"Runs on Triton's {backend} backend, since its file is in that backend's format."
    return Layout(
        {**placed, CONFIG: model_config.dumps(config)}, True, [note], input_example(job), {"backend": backend}
    )
