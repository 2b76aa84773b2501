"""Reading the host's messages, having the model answer them, and writing the replies."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .. import RESPONSE, DataError, codec, phases
from ..environments import needs
from ..errors import MAX_ERROR_CHARS, with_traceback
from . import example, tensors
from .merging import Merger, ModelRequest
from .scoring import Scorer


class Handler:
    def __init__(self, release: Path, report: phases.Report) -> None:
        self._manifest = json.loads((release / "manifest.json").read_bytes())  # the host has checked its format
        self._release = release.name
        self._model_path = str(release / "model")
        self._score = Scorer(self._model_path, self._manifest["inputs"])
        max_rows = self._manifest["max_batch_size"]
        findings = example.Findings()
        if self._manifest["check_example"] and self._score.model.metadata.saved_input_example_info:
            report("trying its input example")
            findings = example.check(self._score, self._model_path, batched=max_rows > 0)
        self.cannot_batch = findings.cannot_batch
        self._merger = Merger(self._score, max_rows, findings.rows_independent)

    def answer(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        requests = [self._read(message) for message in messages]
        self._merger.run([request for request in requests if request.error is None and request.result is None])
        return [self._reply(request, message) for request, message in zip(requests, messages)]

    def _read(self, message: dict[str, Any]) -> ModelRequest:
        try:
            return self._read_encoded(message["encoded"]) if "encoded" in message else self._read_tensors(message)
        except DataError as error:
            return ModelRequest(error=error)
        except Exception as error:
            return ModelRequest(error=DataError(f"The request cannot be read: {type(error).__name__}: {error}"))

    def _read_tensors(self, message: dict[str, Any]) -> ModelRequest:
        score = self._score
        given = json.loads(message["parameters"] or "{}")
        params = {name: given[name] for name in score.param_names.intersection(given)}
        data = tensors.to_model_input(message["tensors"], self._manifest["inputs"], score.takes_list, score.hinted)
        return ModelRequest(data, params or None)

    def _read_encoded(self, encoded: Any) -> ModelRequest:
        body = codec.loads(encoded, hinted=self._score.hinted)
        params = body.get("params") if type(body) is dict else None
        if type(body) is dict and (isinstance(params, dict) or not params):
            if "data" in body:
                return ModelRequest(body["data"], params)
            if "example" in body:
                return ModelRequest(result={"answer": example.blank_answer(self._score, self._model_path, params)})
            # Only the deployer of a release on a Python that we did not build has a reason to ask.
            if "mismatches" in body and self._manifest["env"] not in ("build", "packed"):
                return ModelRequest(result=needs.mismatches(Path(self._model_path)))
        raise DataError('The request must be {"data": ..., "params": {...}}.')

    def _reply(self, request: ModelRequest, message: dict[str, Any]) -> dict[str, Any]:
        """Each error starts with our words, since the client knows Triton's own refusals by how they start."""
        if isinstance(request.error, DataError):
            return {"error": str(request.error)[:MAX_ERROR_CHARS], "bad_input": True}
        if request.error is not None:
            return {"error": f"The model raised {with_traceback(request.error)}"}
        body = {"predictions": request.result, "release": self._release}
        try:
            if "encoded" in message:
                return {"encoded": codec.dumps(body, codec.is_binary(message["encoded"]), result=True)}
            return self._reply_to_plain_client(body, message["outputs"])
        except Exception as error:
            return {"error": f"The model's result cannot be returned: {str(error)[:MAX_ERROR_CHARS]}"}

    def _reply_to_plain_client(self, body: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
        wanted = set(outputs) - {RESPONSE}
        typed = tensors.from_model_result(body["predictions"], self._manifest["outputs"]) if wanted else None
        if typed:
            return {"tensors": {name: array for name, array in typed.items() if name in wanted}}
        if RESPONSE not in outputs:
            return {"error": f"The result does not fit the output signature. Ask for {RESPONSE!r} instead."}
        return {"encoded": codec.dumps(body, binary=False, result=True, for_json=True)}
