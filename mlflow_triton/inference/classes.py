"""Choosing outputs, and Triton's classification: the top k of a tensor, as "score:index:label"."""

from __future__ import annotations

import numpy as np

from ..runtime import DataError
from ..schema import DTYPES
from ..transports.protocol import Json
from .call import Call
from .spec import ModelSpec

CLASS = np.dtype([("score", np.float64), ("index", np.int64), ("label", object)])


def requested_outputs(model: ModelSpec, call: Call) -> dict[str, Json]:
    if not (call.outputs or call.top_k):
        return {}
    names = list(call.outputs or model.outputs)
    if model.outputs and not set(names) <= set(model.outputs):
        raise DataError(f"{model.name!r} has the outputs {list(model.outputs)}, but {names} were asked for.")
    if not call.top_k:
        return {name: {} for name in names}
    scores = [name for name in names if name not in model.outputs or _holds_scores(model, name)]
    if not scores:
        raise DataError(f"top_k needs an output with a score for each class, and {model.name!r} has none in {names}.")
    return {name: {"classification": int(call.top_k)} if name in scores else {} for name in names}


def _holds_scores(model: ModelSpec, name: str) -> bool:
    output = model.outputs[name]
    one_per_row = output.padded or (output.shape == (-1,) and len(model.outputs) > 1)
    return output.datatype not in ("BYTES", "BOOL") and not one_per_row


def ranks_whole_tensor(model: ModelSpec, wanted: dict[str, Json]) -> bool:
    """Without a batch dimension Triton ranks all rows together, so each must be sent alone."""
    ranked = [model.outputs[name].shape for name, extra in wanted.items() if extra and name in model.outputs]
    return not model.max_batch_size and any(len(shape) > 1 and shape[0] in (-1, 1) for shape in ranked)


def has_lost_rows(answers: dict[str, np.ndarray], model: ModelSpec, wanted: dict[str, Json]) -> bool:
    """Whether Triton has ranked all rows together, although we know the model as one with a batch dimension."""
    return bool(model.max_batch_size) and any(wanted.get(name) and array.ndim == 1 for name, array in answers.items())


def finished(answers: dict[str, np.ndarray], model: ModelSpec, wanted: dict[str, Json]) -> dict[str, np.ndarray]:
    """The outputs in the config's order and the model's own shapes."""
    done = {}
    for name in wanted or model.outputs or answers:
        if name not in answers:
            continue
        array = answers[name]
        if wanted.get(name):
            array = _parsed(array)
            # A description that was made from the model's files does not know whether the server batches.
            if array.ndim == 1 and ranks_whole_tensor(model, {name: wanted[name]}):
                array = array[np.newaxis]
        elif name in model.outputs and model.outputs[name].padded and array.ndim > 1:
            array = array[..., 0]
        done[name] = array
    return done


def _parsed(texts: np.ndarray) -> np.ndarray:
    cells = (text.decode(errors="replace").split(":", 2) for text in texts.flat)
    parsed = [(float(score), int(index), label[0].rstrip("\r") if label else None) for score, index, *label in cells]
    return np.array(parsed, CLASS).reshape(texts.shape)


def empty_outputs(model: ModelSpec, wanted: dict[str, Json]) -> dict[str, np.ndarray]:
    """The answer to no rows, which Triton itself refuses to give."""
    empty = {}
    for name in wanted or model.outputs:
        output = model.outputs[name]
        if wanted.get(name):
            empty[name] = np.empty((0, wanted[name]["classification"]), CLASS)
        else:
            rest = () if output.padded else [max(dim, 0) for dim in output.shape[1:]]
            empty[name] = np.empty((0, *rest), DTYPES[output.datatype])
    return empty
