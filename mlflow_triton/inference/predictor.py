"""The one path of a prediction: describe, encode, infer, decode."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .. import recipes
from ..errors import InvalidInput, ModelFailed, NoMetadata, NotFound, TooLarge, translated
from ..runtime import REQUEST, RESPONSE, DataError, codec, rows
from ..transports import Server, tensors
from ..transports.protocol import Json, Request
from ..transports.tensors import Tensor
from . import classes, inputs, results, spec
from .call import Call
from .spec import ModelSpec

SPEC_LIFETIME_S = 5.0  # a backstop: most changes show at once, as a refusal or as other outputs
CONCURRENT_PIECES = 4
Arrays = dict[str, np.ndarray]


class _Changed(InvalidInput):
    """The reply does not fit what we knew of the model."""


class Predictor:
    """Calls one model. Safe in threads and after a fork."""

    def __init__(self, server: Server, name: str, version: str = "", model_uri: str | None = None) -> None:
        self.server, self.name, self.version, self._model_uri = server, name, version, model_uri
        self._spec: ModelSpec | None = None
        self._expires = 0.0
        self._timeout_s = server.settings.timeout
        self._max_bytes: float = min(replica.max_body_bytes for replica in server.replicas)

    @translated
    def describe(self, refresh: bool = False, timeout_s: float | None = None, call: Call | None = None) -> ModelSpec:
        """`call` is the prediction that needs to know: the question goes with its headers and timeout."""
        if self._spec is None or (self._expires < math.inf and (refresh or time.monotonic() > self._expires)):
            call = call or Call()
            timeout_s = timeout_s or call.timeout or self._timeout_s
            try:
                self._spec = self.server.call(
                    lambda replica: spec.fetch(replica, self.name, self.version, timeout_s, call.asker),
                    time.monotonic() + timeout_s,
                )
                self._expires = time.monotonic() + SPEC_LIFETIME_S
            except NoMetadata:
                self._spec = (
                    spec.from_model(self.name, self._model_uri) if self._model_uri else ModelSpec(self.name, {}, {})
                )
                self._expires = math.inf
        return self._spec

    def forget(self) -> None:
        self._expires = min(self._expires, 0)

    @translated
    def predict(self, data: Any, params: Mapping[str, Any] | None = None, **options: Any) -> Any:
        call, data = Call.of(params, options), inputs.normalise(data)
        was_known = self._spec is not None
        known = self.describe(call=call)
        try:
            return self._predict(known, data, call)
        except (DataError, InvalidInput, NotFound):
            if not was_known or call.sequence or self.describe(True, call=call) == known:
                raise
        return self._predict(self.describe(call=call), data, call)

    def _predict(self, model: ModelSpec, data: Any, call: Call) -> Any:
        if not model.model_kind.is_pyfunc:
            return results.outputs(self._tensors(model, data, call), model.release)
        if call.outputs or call.top_k:
            raise InvalidInput("outputs and top_k are for models with tensor outputs, and this is a pyfunc model.")
        if model.recipe:  # pyfunc, too, ignores params that the signature lacks
            arrays = self._tensors(
                model, recipes.feed(data, model.recipe), dataclasses.replace(call, params=None) if call.params else call
            )
            return results.predictions(recipes.result(arrays, data, model.recipe), model.release)

        def encode(piece: Any) -> list[Tensor]:
            return [tensors.from_message(REQUEST, codec.encode({"data": piece, "params": call.params}, call.binary))]

        def send(sent: list[Tensor]) -> Any:
            return self._decode(self._infer(model, sent, call, {}, {}))

        replies = self._in_pieces(data, model.max_batch_size, encode, send)
        pieces = [reply["predictions"] for reply in replies]
        whole = pieces[0] if len(pieces) == 1 else rows.join(pieces, keep_index=any(map(rows.has_own_index, pieces)))
        # Workers of version 1.0 do not name their release.
        releases = dict.fromkeys(reply.get("release") or model.release or "" for reply in replies)
        return results.predictions(whole, ",".join(releases) or None)

    def _decode(self, arrays: Arrays) -> Any:
        if RESPONSE not in arrays:
            raise _Changed(f"{self.name!r} did not answer as a pyfunc model does.")
        return codec.loads(arrays[RESPONSE].item())

    def ask_worker(self, message: dict[str, Any]) -> Any:
        sent = [tensors.from_message(REQUEST, codec.encode(message))]
        return self._decode(self._infer(self.describe(), sent, Call(), {}, {}))

    def _tensors(self, model: ModelSpec, data: Any, call: Call) -> Arrays:
        model = model if model.inputs else spec.from_arrays(self.name, data)
        arrays, parameters = inputs.to_arrays(data, model), call.scalar_params()
        wanted = classes.requested_outputs(model, call)
        counts = {len(array) for array in arrays.values()}
        by_rows = all(model.inputs[name].shape[0] == -1 for name in arrays)
        if model.max_batch_size and by_rows and len(counts) > 1:
            raise DataError(
                f"The inputs have different numbers of rows: { {key: len(item) for key, item in arrays.items()} }."
            )
        if by_rows and counts == {0} and model.outputs and not model.stateful:
            return classes.empty_outputs(model, wanted)

        def encode(piece: Arrays) -> list[Tensor]:
            return [tensors.from_array(name, model.inputs[name].datatype, array) for name, array in piece.items()]

        def send(sent: list[Tensor]) -> Arrays:
            answers = self._infer(model, sent, call, wanted, parameters)
            if not wanted and answers.keys() != model.outputs.keys() and model.outputs:
                return classes.finished(answers, self._checked_again(model, answers, call), wanted)
            return classes.finished(answers, model, wanted)

        max_rows = 0 if model.stateful else model.max_batch_size
        if call.top_k and classes.ranks_whole_tensor(model, wanted) and by_rows:
            max_rows = 1
        pieces = self._in_pieces(arrays, max_rows, encode, send)
        return pieces[0] if len(pieces) == 1 else self._joined(pieces)

    def _checked_again(self, model: ModelSpec, answers: Arrays, call: Call) -> ModelSpec:
        """A model may leave outputs out, but one that we do not know means that it was replaced."""
        if answers.keys() <= model.outputs.keys():
            return model
        now = self.describe(refresh=True, call=call)
        if now.model_kind is not model.model_kind or model.recipe:
            raise _Changed(f"{self.name!r} was replaced during the call.")
        return now

    def _joined(self, pieces: list[Arrays]) -> Arrays:
        try:
            return rows.join(pieces)
        except (ValueError, KeyError) as error:
            raise ModelFailed(
                f"The request was split, and {self.name!r} gave the pieces other shapes. Send fewer rows."
            ) from error

    def _in_pieces(
        self,
        data: Any,
        max_rows: int,
        encode: Callable[[Any], list[Tensor]],
        send: Callable[[list[Tensor]], Any],
        max_bytes: float = math.inf,
    ) -> list[Any]:
        """The answers to as few pieces as the limits allow, in order. `max_rows` 0 forbids splitting."""
        count = (rows.count(data) or 0) if max_rows else 0
        step, max_bytes = max_rows, min(max_bytes, self._max_bytes)
        if count <= max_rows:
            sent = encode(data)
            size = sum(tensor.size for tensor in sent)
            if count < 2 or size <= max_bytes * 0.9:
                try:
                    return [send(sent)]
                except TooLarge:
                    if count < 2:
                        raise
                    max_bytes = min(max_bytes, size // 2)
            step = math.ceil(count / max(2, math.ceil(size / (max_bytes * 0.85))))

        def answer(start: int) -> list[Any]:
            try:
                piece = rows.cut(data, start, start + step, keep_index=True)
                return self._in_pieces(piece, max_rows, encode, send, max_bytes)
            except (DataError, InvalidInput) as error:
                raise InvalidInput(results.renumbered(str(error), start)) from error

        pool = ThreadPoolExecutor(CONCURRENT_PIECES * len(self.server.replicas))
        try:
            answers = [each for part in pool.map(answer, range(0, count, step)) for each in part]
        finally:
            pool.shutdown(cancel_futures=True)
        # A lower limit is believed only once smaller requests have passed.
        self._max_bytes = min(self._max_bytes, max_bytes)
        return answers

    def _infer(
        self, model: ModelSpec, sent: list[Tensor], call: Call, wanted: dict[str, Json], parameters: Json
    ) -> Arrays:
        timeout_s = call.timeout or self._timeout_s
        deadline = time.monotonic() + timeout_s
        request = Request(
            self.name,
            sent,
            timeout_s,
            self.version,
            wanted,
            {**parameters, **call.scheduling()},
            str(call.request_id or ""),
            call.headers,
            call.query_params,
            call.compression,
            call.binary,
            tuple(model.outputs),
        )
        return {name: out.array for name, out in self.server.infer(request, deadline).items() if out.array is not None}
