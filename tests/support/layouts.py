"""A model's Triton folder, as a server that has every backend would be given it."""

import contextlib
import json

from mlflow_triton import layouts, options, sources
from mlflow_triton.layouts import model_config
from mlflow_triton.layouts.base import LayoutRequest

NAME = "m"
RELEASE = "r1-0123abcd"


@contextlib.contextmanager
def layout_request(uri, sample=None, **given):
    with sources.fetch(sources.pin(uri)) as source:
        chosen = options.over_model_defaults(options.parse(given), source.mlmodel.get("metadata") or {})
        yield LayoutRequest(NAME, RELEASE, source, chosen, server=None, sample=sample)


def lay_out(uri, flavor=None, **given):
    with layout_request(uri, **given) as request:
        return layouts.lay_out(request, layouts.choose_flavor(request.source, flavor))


def config_of(layout):
    return model_config.parse(layout.files["config.pbtxt"], "the layout's config")


def parameter_of(layout, key):
    return config_of(layout).parameters[key].string_value


def recipe_of(layout):
    return json.loads(parameter_of(layout, model_config.RECIPE))


def model_file_of(layout, suffix=""):
    """The file that the config selects, or with a suffix one inside the folder that it selects."""
    return layout.files[f"1/{config_of(layout).default_model_filename}{suffix}"]


def declared(config):
    """The type and the dims of each input and output, and the shape that Triton gives it for the model."""
    described = {}
    for tensor in [*config.input, *config.output]:
        data_type = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number[tensor.data_type].name
        reshape = f" as {list(tensor.reshape.shape)}" if tensor.HasField("reshape") else ""
        described[tensor.name] = f"{data_type} {list(tensor.dims)}{reshape}"
    return described
