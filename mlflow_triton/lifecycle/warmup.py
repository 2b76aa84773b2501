"""The input example as Triton's own warm-up: each instance must answer it before it takes traffic."""

from __future__ import annotations

import json
from typing import Any

from .. import model_config
from ..errors import LoadFailed
from ..inference import inputs, spec
from ..record import CONFIG, Files, content
from ..runtime import BadInput
from ..transports import tensors


def added(files: Files, release: str, example: Any) -> Files:
    """A generated layout for a native backend, with the warm-up in it."""
    config = model_config.parse(content(files, CONFIG) or b"", CONFIG)
    model = spec.from_config(json.loads(model_config.to_json(config)))
    sample, data = config.model_warmup.add(name="input example", batch_size=1), {}
    try:
        arrays = inputs.to_arrays(example, model)
        for number, entry in enumerate(config.input):
            array, filename = arrays[entry.name], f"{release}-{number}"
            array = array[0] if config.max_batch_size else array
            tensor = tensors.from_array(entry.name, model.inputs[entry.name].datatype, array)
            data[f"warmup/{filename}"] = b"".join(tensor.parts)
            given = sample.inputs[entry.name]
            given.data_type, given.input_data_file, given.dims[:] = entry.data_type, filename, array.shape
    except (BadInput, IndexError) as error:
        raise LoadFailed(
            f"The model fails on its own input example: {error}\nIf the example is at fault, set check_example=false."
        ) from error
    return {**files, **data, CONFIG: model_config.dumps(config)}
