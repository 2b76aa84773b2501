"""Reading the host's requests as calls of the model, and writing the replies."""

from __future__ import annotations

import functools
import json
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from .. import BY_COLUMNS, COLUMNS_KEY, RESPONSE, ROWS, DataError, codec, parts, rows, wire
from ..codec import replies
from ..constants import MLFLOW_CODE
from ..environments import needs
from ..errors import text_of, with_traceback
from . import example, tensors
from .loading import LoadedModel
from .merging import ModelRequest

Reply = dict[str, Any]


class Request(ModelRequest):
    id = 0
    caller_id = ""
    """The id by which the caller, the logs and the traces know it."""
    outputs: Any = None
    """The tensors that a plain client wants. Others get an encoded reply."""
    is_question = False
    is_binary = True
    is_stream = False
    is_cancelled = False
    is_announced = False
    """Whether the host already counts the call that starts with it as running."""

    def rows_scored(self) -> int:
        return 0 if self.is_question or isinstance(self.error, DataError) else rows.count(self.data) or 1


class Handler:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._manifest = model.manifest
        self._score = model.score
        self._release = model.release.name
        self._model_path = str(parts.folder(model.release, model.manifest, parts.MODEL))
        self._columns_key = tensors.columns_key([port["name"] for port in self._manifest["inputs"]])

    def read(self, job_id: int, message: dict[str, Any]) -> Request:
        """A request that cannot be read becomes a call that raises."""
        request = Request(self._score)
        request.id = job_id
        request.caller_id = message.get("id", "")
        try:
            if "encoded" in message:
                self._read_encoded(request, wire.unpack_bytes(message["encoded"]))
            else:
                self._read_tensors(request, message)
        except DataError as error:
            request.error = error
        except Exception as error:
            request.error = DataError(f"The request cannot be read: {type(error).__name__}: {error}")
        if "stream" in message:
            request.is_stream = True
            request.is_binary = False  # server-sent events hold only text
            if request.is_question:
                request.error = _not_a_request()
        request.can_merge = request.can_merge and not (request.is_stream or request.error)
        return request

    def _read_tensors(self, request: Request, message: dict[str, Any]) -> None:
        score = self._score
        ports = self._manifest["inputs"]
        given = _parameters(message["parameters"])
        if score.param_names:
            request.params = {name: given[name] for name in score.param_names.intersection(given)} or None
        request.outputs = message["outputs"]
        arrays = {name: wire.unpack_array(packed) for name, packed in message["tensors"].items()}
        if ROWS not in arrays or not self._manifest["takes_rows"]:
            request.data = tensors.to_model_input(arrays, ports, score.takes_list, score.hinted)
            return
        if len(arrays) > 1:
            raise DataError(f"{ROWS} holds all columns, so send no other input with it.")
        if given.get(BY_COLUMNS) is True:
            arrays[ROWS] = arrays[ROWS].reshape(arrays[ROWS].shape[::-1]).T
        if COLUMNS_KEY in given:
            if given[COLUMNS_KEY] != self._columns_key:
                raise DataError(f"{COLUMNS_KEY} is not the digest of this release's columns, {self._columns_key}.")
            request.outputs = None
        elif score.takes_list:
            columns = {port["tensor"]: column for port, column in zip(ports, arrays[ROWS].T)}
            request.data = tensors.to_model_input(columns, ports, True, score.hinted)
            return
        request.data = arrays[ROWS]
        request.score = score.rows

    def _read_encoded(self, request: Request, encoded: Any) -> None:
        request.is_binary = codec.is_binary(encoded)
        body = codec.loads(encoded, hinted=self._score.hinted)
        request.params = body.get("params") if type(body) is dict else None
        if type(body) is dict and (isinstance(request.params, dict) or not request.params):
            if "data" in body:
                request.data = body["data"]
                return
            request.is_question = True
            request.can_merge = False
            request.score = self._answer_question
            request.data = body
            return
        raise _not_a_request()

    def _answer_question(self, body: dict[str, Any], params: Any) -> Any:
        if "example" in body:
            return {"answer": example.blank_answer(self._score, self._model_path, params)}
        if "tracing" in body:
            return self._model.tracing.report()
        if "engines" in body:
            return self._model.timings
        # Only the deployer of a release on a Python that we did not build has a reason to ask.
        if "mismatches" in body and self._manifest["env"] not in ("build", "packed"):
            return needs.mismatches(Path(self._model_path))
        raise _not_a_request()

    def parts(self, request: Request) -> Generator[Reply, None, None]:
        """A reply for each chunk that the model yields. Closing this closes the model's stream."""
        has_begun = False
        if request.error is None:
            chunks = self._score.stream(request.data, request.params)
            try:
                for request.result in chunks:
                    has_begun = True
                    yield self.reply(request)
                return
            except Exception as error:
                request.error = error
            finally:
                _close(chunks)
        if isinstance(request.error, NotImplementedError) and not has_begun:  # MLflow marks every agent as streamable
            yield {"error": "its model does not implement predict_stream", "code": "UNSUPPORTED"}
        else:
            yield self.reply(request)

    def reply(self, request: Request) -> Reply:
        """Each error starts with our words, since the client knows Triton's own refusals by how they start."""
        if isinstance(request.error, DataError):
            return {"error": text_of(request.error), "code": "INVALID_ARG"}
        if request.error is not None:
            return {"error": f"The model raised {with_traceback(request.error)}{_mlflow_code(request.error)}"}
        try:
            if request.is_question:
                return {**self._encoded(request.result, binary=request.is_binary), "is_question": True}
            if request.outputs is None:
                return self._encoded(request.result, binary=request.is_binary)
            return self._reply_to_plain_client(request.result, request.outputs)
        except Exception as error:
            return {"error": f"The model's result cannot be returned: {text_of(error)}"}

    def _encoded(self, result: Any, **options: bool) -> Reply:
        return {"encoded": wire.pack_bytes(replies.dumps(result, self._release, **options))}

    def _reply_to_plain_client(self, result: Any, outputs: set[str]) -> Reply:
        wanted = outputs - {RESPONSE}
        typed = tensors.from_model_result(result, self._manifest["outputs"]) if wanted else None
        if typed:
            return {"tensors": {name: wire.pack_array(array) for name, array in typed.items() if name in wanted}}
        if RESPONSE not in outputs:
            return {"error": f"The result does not fit the output signature. Ask for {RESPONSE!r} instead."}
        return self._encoded(result, binary=False, for_json=True)


@functools.lru_cache(maxsize=1)
def _parameters(text: str) -> dict[str, Any]:
    """Most requests have those of the one before."""
    return json.loads(text or "{}")


def _close(chunks: Generator[Any, None, None]) -> None:
    """The model's clean-up may raise, when no caller is left to tell."""
    try:
        chunks.close()
    except Exception:
        traceback.print_exc()


def _mlflow_code(error: Exception) -> str:
    return f"{MLFLOW_CODE}{error.error_code}" if isinstance(error, MlflowException) else ""


def _not_a_request() -> DataError:
    return DataError('The request must be {"data": ..., "params": {...}}.')
