"""Sequences: calls to a stateful model that share an id, and stay on one replica."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
from mlflow.exceptions import MlflowException
from typing_extensions import Unpack

from ..errors import InvalidInput, InvalidState, translated
from ..transports.protocol import Transport
from . import inputs
from .call import Call, CallOptions
from .predictor import Predictor
from .results import Outputs, Predictions

log = logging.getLogger(__name__)


class Sequence:
    """The steps of one sequence of a stateful model. `TritonPlugin.sequence` opens it, for a `with` block.

    All steps go to one replica, and no step is ever sent twice. Leaving the block ends the sequence.

    Attributes:
        id: The sequence's id.
    """

    def __init__(self, predictor: Predictor, sequence_id: int | str | None = None, **options: Any) -> None:
        """`options` are those of predict, for every step."""
        self._params = options.pop("params", None)
        self._options = options
        self._predictor = _on_one_replica(predictor)
        self._model = self._predictor.describe(call=Call.of(options))
        if self._model.config and not self._model.stateful:
            raise InvalidInput(f"{predictor.name!r} has no sequence_batching in its config. Call predict.")
        if sequence_id in (0, ""):
            raise InvalidInput("A sequence id cannot be 0 or empty.")
        self.id = sequence_id or self._new_id()
        self._last: Any = None
        self._last_headers: dict[str, Any] = {}
        self._ended = False

    def _new_id(self) -> int | str:
        controls = self._model.config.get("sequence_batching", {}).get("control_input", ())
        types = {
            each.get("data_type")
            for entry in controls
            for each in entry["control"]
            if each.get("kind") == "CONTROL_SEQUENCE_CORRID"
        }
        if "TYPE_STRING" in types:
            return secrets.token_hex(16)
        return 1 + secrets.randbits(30 if types & {"TYPE_INT32", "TYPE_UINT32"} else 62)

    @translated
    def predict(
        self, data: Any, params: Mapping[str, Any] | None = None, *, end: bool = False, **options: Unpack[CallOptions]
    ) -> Outputs | Predictions:
        """Send one step.

        Args:
            data: The step's inputs, in any form that `TritonPlugin.predict` takes.
            params: The step's request parameters, in place of the sequence's.
            end: Whether this is the last step. Otherwise, leaving the block sends a closing step of zeros.
            **options: The options of `TritonPlugin.predict`, over those of the sequence.

        Returns:
            The model's outputs for the step.

        Raises:
            InvalidInput: The data does not fit the model.
            InvalidState: The sequence has ended.
        """
        if self._ended:
            raise InvalidState("This sequence has ended. Open a new one.")
        if self._model.inputs:  # a step that is refused here never reaches the server, and starts nothing
            data = inputs.to_arrays(inputs.normalise(data), self._model)
        self._last_headers = {key: value for key, value in options.items() if key in ("headers", "query_params")}
        flags = {"sequence_id": self.id, "sequence_start": self._last is None, "sequence_end": end}
        try:
            result = self._predictor.predict(
                data, params or self._params, sequence=flags, **{**self._options, **options}
            )
        except InvalidInput:
            raise
        except MlflowException:
            self._last = data  # it may have arrived
            raise
        self._last, self._ended = data, end
        return result

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Triton has no empty request, so the closing step holds zeros in the shapes of the last one."""
        try:
            if self._last is not None and not self._ended:
                zeros = {
                    name: np.full_like(array, b"" if array.dtype == object else 0) for name, array in self._last.items()
                }
                self.predict(zeros, end=True, timeout=30, **self._last_headers)
        except MlflowException as failure:
            if error is None:
                raise
            log.warning("The sequence could not be ended, and will time out on the server: %s", failure.message)
        finally:
            self._ended = True


def _on_one_replica(predictor: Predictor) -> Predictor:
    def if_reachable(replica: Transport) -> Transport:
        replica.ready()
        return replica

    server = predictor.server
    if not server.has_replicas:
        return predictor
    return Predictor(server.only(server.call(if_reachable)), predictor.name, predictor.version, predictor.model_uri)
