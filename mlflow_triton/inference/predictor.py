"""The one path of a prediction: describe the model, then call it through the adapter of its kind."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidInput, NotFound, translated
from ..runtime import REQUEST, DataError, codec, routing
from ..transports import tensors
from . import adapters, canary, inputs
from .call import Call
from .remote import RemoteModel
from .results import Outputs, Predictions
from .spec import ModelSpec
from .streams import Exchange, Stream

log = logging.getLogger(__name__)


class Predictor(RemoteModel):
    """Calls one model. It is safe in threads and after a fork."""

    @translated
    def predict(self, data: Any, params: Mapping[str, Any] | None = None, **options: Any) -> Outputs | Predictions:
        """Run the model. The options are those of `TritonPlugin.predict` that do not choose the model."""
        return self.run(data, Call.of({"params": params, **options}))

    def run(self, data: Any, call: Call) -> Outputs | Predictions:
        data = inputs.normalise(data)
        was_cached = self._spec is not None
        model = self.describe(call=call)
        try:
            return self._call(model, data, call)
        except (DataError, InvalidInput, NotFound):
            # The refusal may only mean that an update has changed what the model takes.
            if not was_cached or call.sequence or self.describe(refresh=True, call=call) == model:
                raise
        return self._call(self.describe(call=call), data, call)

    def stream(self, data: Any, call: Call) -> Stream:
        model = self.describe(call=call)
        if not model.traits.get("streams"):
            model = self.describe(refresh=True, call=call)
        self._warn_of_ignored_params(model, call)
        return Stream(Exchange(self, model, inputs.normalise(data), call))

    def _warn_of_ignored_params(self, model: ModelSpec, call: Call) -> None:
        if call.params and model.model_kind.is_pyfunc and model.signature:
            known = tuple(each["name"] for each in model.signature.get("params", ()))
            if ignored := tuple(key for key in map(str, call.params) if key not in known):
                _warn_once_of_ignored(self.name, ignored, known)

    def _call(self, model: ModelSpec, data: Any, call: Call) -> Outputs | Predictions:
        if (call.outputs or call.top_k) and model.model_kind.is_pyfunc:
            raise InvalidInput("outputs and top_k are for models with tensor outputs, and this is a pyfunc model.")
        self._warn_of_ignored_params(model, call)
        adapter = adapters.ADAPTERS[model.model_kind]
        if model.rollout is None and not self.avoids_canaries:
            return adapter(self, model, data, call)

        def send(model: ModelSpec, call: Call) -> Outputs | Predictions:
            return adapter(self, model, data, call)

        if self.avoids_canaries:
            return canary.by_live_release(model, call, send)
        return canary.by_either_release(model, data, call, send)

    def ask_worker(self, message: dict[str, Any]) -> Any:
        """Send a pyfunc model's worker a message that is no prediction."""
        sent = [tensors.from_message(REQUEST, codec.encode(message))]
        return adapters.ask_worker(self, self.describe(), sent, Call(route=routing.LIVE_ONLY))


@functools.lru_cache
def _warn_once_of_ignored(name: str, ignored: tuple[str, ...], known: tuple[str, ...]) -> None:
    """MLflow's own warning reaches only the server's log."""
    log.warning("%r ignores the params %s. Its signature has %s.", name, list(ignored), list(known) or "none")
