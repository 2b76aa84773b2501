"""The `tensorflow` flavor: a SavedModel on Triton's tensorflow backend."""

from __future__ import annotations

from ..errors import InvalidInput
from ..runtime.recipes import Recipe
from . import model_config, native, saved_models
from .base import Layout, LayoutRequest, NeedsWorker, signature


def lay_out(request: LayoutRequest) -> Layout:
    flavor = request.source.flavors["tensorflow"]
    files = request.source.under(flavor["saved_model_dir"]) if "saved_model_dir" in flavor else {}
    if "saved_model.pb" not in files:
        raise NeedsWorker("the tensorflow backend takes only a SavedModel, and this is a Keras file")
    tags = flavor.get("meta_graph_tags") or ["serve"]
    key = flavor.get("signature_def_key", "serving_default")
    try:
        _, inputs, outputs = saved_models.signature(files["saved_model.pb"], tags, key)
    except InvalidInput as error:
        raise NeedsWorker(error.message) from error

    recipe: Recipe
    if "signature_def_key" in flavor:  # pyfunc calls that signature too
        logged = signature(request.source)["inputs"]
        recipe = {
            "inputs": [{**native.input_recipe(tensor), "key": tensor.name} for tensor in inputs],
            "result": {"style": "saved_model", "frames": not logged or logged[0]["type"] != "tensor"},
        }
    elif not saved_models.signature_wraps_call(files["saved_model.pb"], tags, key):
        raise NeedsWorker(f"pyfunc calls the module, and its signature {key!r} is not known to be the same function")
    elif len(inputs) == len(outputs) == 1 and native.only_tensor(request, "outputs", outputs[0].name) == outputs[0]:
        recipe = native.array_recipe(inputs[0], outputs[0])
    else:
        raise NeedsWorker("its serving signature is not the one tensor in and out that MLflow calls it with")

    config = native.config(request, "tensorflow", "model.savedmodel", inputs, outputs)
    config.platform = "tensorflow_savedmodel"
    model_config.set_parameters(config, {"TF_GRAPH_TAG": tags[0], "TF_SIGNATURE_DEF": key})
    return native.layout(request, config, recipe, {f"model.savedmodel/{path}": file for path, file in files.items()})
