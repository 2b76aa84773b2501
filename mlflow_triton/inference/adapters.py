"""How each kind of model is called: from the user's data to tensors, and from tensors to a result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ..errors import InvalidInput, ModelFailed
from ..runtime import BY_COLUMNS, COLUMNS_KEY, REQUEST, RESPONSE, ROWS, DataError, codec, recipes, rows
from ..runtime.codec import replies
from ..schema import ModelKind
from ..transports import tensors
from ..transports.protocol import Json
from ..transports.tensors import Tensor
from . import classes, inputs, numeric_frames, results, spec
from .call import Call
from .remote import Arrays, RemoteModel
from .results import Outputs, Predictions
from .spec import ModelSpec

Adapter = Callable[[RemoteModel, ModelSpec, Any, Call], Outputs | Predictions]


class _Replaced(InvalidInput):
    """The reply does not fit what we knew of the model."""


def _call_tensor_model(remote: RemoteModel, model: ModelSpec, data: Any, call: Call) -> Outputs:
    return results.outputs(_exchange_tensors(remote, model, data, call), model.release)


def _call_native_model(remote: RemoteModel, model: ModelSpec, data: Any, call: Call) -> Predictions:
    assert model.recipe is not None
    if call.params:  # pyfunc, too, ignores params that the signature lacks
        call = dataclasses.replace(call, params=None)
    arrays = _exchange_tensors(remote, model, recipes.feed(data, model.recipe), call)
    return results.predictions(recipes.result(arrays, data, model.recipe), model.release)


def _call_worker(remote: RemoteModel, model: ModelSpec, data: Any, call: Call) -> Predictions:
    answers = _send_as_rows(remote, model, data, call) or _send_encoded(remote, model, data, call)
    if len(answers) == 1:  # workers of version 1.0 do not name their release
        return results.predictions(answers[0]["predictions"], answers[0].get("release") or model.release)
    chunks = [answer["predictions"] for answer in answers]
    whole = rows.join(chunks, keep_index=any(map(rows.has_own_index, chunks)))
    releases = dict.fromkeys(answer.get("release") or model.release or "" for answer in answers)
    return results.predictions(whole, ",".join(releases) or None)


def _send_encoded(remote: RemoteModel, model: ModelSpec, data: Any, call: Call) -> list[Any]:
    def encode(chunk: Any) -> list[Tensor]:
        return [tensors.from_message(REQUEST, codec.encode({"data": chunk, "params": call.params}, call.binary))]

    return remote.in_chunks(data, model.max_batch_size, encode, lambda sent: ask_worker(remote, model, sent, call))


def _send_as_rows(remote: RemoteModel, model: ModelSpec, data: Any, call: Call) -> list[Any] | None:
    """None if the data has to be encoded."""
    wanted = remote.rows_input
    if wanted is None or call.params or not call.binary:
        return None
    matrix = numeric_frames.matrix_of(data, wanted)
    # A chunk of a matrix would lose its place in the frame's index.
    if matrix is None or not remote.fits_in_one(matrix, model.max_batch_size):
        return None
    by_columns = not matrix.flags.c_contiguous  # else both ends would transpose it
    sent = tensors.from_array(ROWS, wanted.datatype, matrix.T if by_columns else matrix)
    sent.shape = matrix.shape
    try:
        return [ask_worker(remote, model, [sent], call, {COLUMNS_KEY: wanted.key, BY_COLUMNS: by_columns})]
    except InvalidInput:  # an update may have changed the columns, which the encoding names
        remote.forget()
        return None


ADAPTERS: dict[ModelKind, Adapter] = {
    ModelKind.TRITON: _call_tensor_model,
    ModelKind.ONNX: _call_tensor_model,
    ModelKind.NATIVE: _call_native_model,
    ModelKind.PYFUNC: _call_worker,
}


def ask_worker(
    remote: RemoteModel, model: ModelSpec, sent: list[Tensor], call: Call, params: Json | None = None
) -> Any:
    timeout_us = int((call.timeout or remote.server.settings.timeout) * 1e6)  # the host then drops it in time
    arrays = remote.infer(model, sent, call, {}, {"timeout": timeout_us, **(params or {})})
    if RESPONSE not in arrays:
        raise _Replaced(f"{remote.name!r} did not answer as a pyfunc model does.")
    return replies.loads(arrays[RESPONSE].item())


def _exchange_tensors(remote: RemoteModel, model: ModelSpec, data: Any, call: Call) -> Arrays:
    if not model.inputs:
        model = spec.from_arrays(remote.name, data)
    arrays = inputs.to_arrays(data, model)
    params = call.scalar_params()
    wanted = classes.requested_outputs(model, call)
    counts = {len(array) for array in arrays.values()}
    by_rows = all(model.inputs[name].shape[0] == -1 for name in arrays)
    if model.max_batch_size and by_rows and len(counts) > 1:
        sizes = {name: len(array) for name, array in arrays.items()}
        raise DataError(f"The inputs have different numbers of rows: {sizes}.")
    if by_rows and counts == {0} and model.outputs and not model.stateful:
        return classes.empty_outputs(model, wanted)

    def encode(chunk: Arrays) -> list[Tensor]:
        return [tensors.from_array(name, model.inputs[name].datatype, array) for name, array in chunk.items()]

    def send(sent: list[Tensor]) -> Arrays:
        answers = remote.infer(model, sent, call, wanted, params)
        if wanted and classes.has_lost_rows(answers, model, wanted):
            raise _Replaced(f"{remote.name!r} was replaced during the call.")
        # A model may leave outputs out, but one that we do not know means that it was replaced.
        if model.outputs and not wanted and not answers.keys() <= model.outputs.keys():
            return classes.finished(answers, _successor(remote, model, call), wanted)
        return classes.finished(answers, model, wanted)

    max_rows = 0 if model.stateful else model.max_batch_size
    if call.top_k and classes.ranks_whole_tensor(model, wanted) and by_rows:
        max_rows = 1
    chunks = remote.in_chunks(arrays, max_rows, encode, send)
    try:
        return chunks[0] if len(chunks) == 1 else rows.join(chunks)
    except (ValueError, KeyError) as error:
        raise ModelFailed(
            f"The request was split, and {remote.name!r} gave the pieces other shapes. Send fewer rows."
        ) from error


def _successor(remote: RemoteModel, model: ModelSpec, call: Call) -> ModelSpec:
    """The model that has replaced this one, if its answer can stand."""
    successor = remote.describe(refresh=True, call=call)
    if successor.model_kind is not model.model_kind or model.recipe:
        raise _Replaced(f"{remote.name!r} was replaced during the call.")
    return successor
