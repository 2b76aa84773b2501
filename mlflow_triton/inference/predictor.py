"""The one path of a prediction: describe, encode, infer, decode."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import InvalidInput, NotFound, translated
from ..runtime import REQUEST, RESPONSE, BadInput, codec
from ..transports import Server, tensors
from ..transports.protocol import Request
from . import inputs, results, spec
from .spec import ModelSpec

TIMEOUT_S = 300.0


class Predictor:
    def __init__(self, server: Server, name: str, version: str = "") -> None:
        self.server, self.name, self.version = server, name, version
        self._spec: ModelSpec | None = None

    def describe(self, refresh: bool = False) -> ModelSpec:
        if refresh or self._spec is None:
            self._spec = self.server.call(lambda replica: spec.fetch(replica, self.name, self.version))
        return self._spec

    @translated
    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        data, known = inputs.normalise(data), self.describe()
        try:
            return self._predict(known, data, params)
        except (BadInput, InvalidInput, NotFound):
            if self.describe(refresh=True) == known:
                raise
        return self._predict(self.describe(), data, params)

    def _predict(self, model: ModelSpec, data: Any, params: dict[str, Any] | None) -> Any:
        if model.kind == "pyfunc":
            return results.Predictions(self.ask_worker({"data": data, "params": params}))
        arrays = inputs.to_arrays(data, model)
        sent = [tensors.from_array(name, model.inputs[name].datatype, array) for name, array in arrays.items()]
        answers = self._infer(Request(self.name, sent, TIMEOUT_S, self.version, parameters=params or {}))
        return results.outputs(
            {name: answers[name][..., 0] if out.padded else answers[name] for name, out in model.outputs.items()}
        )

    def ask_worker(self, message: dict[str, Any]) -> Any:
        request = Request(self.name, [tensors.from_message(REQUEST, codec.encode(message))], TIMEOUT_S)
        return codec.loads(self._infer(request)[RESPONSE].item())

    def _infer(self, request: Request) -> dict[str, np.ndarray]:
        outputs = self.server.call(lambda replica: replica.infer(request))
        return {name: output.array for name, output in outputs.items() if output.array is not None}
