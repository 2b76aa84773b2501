"""What a caller is told of a failure, in the form of each protocol. It never has a traceback, a path or an address."""

from __future__ import annotations

import dataclasses
import logging
import re
from typing import Any

from mlflow.exceptions import ERROR_CODE_TO_HTTP_STATUS, MlflowException

from .. import errors
from ..runtime import DataError
from ..runtime.constants import MLFLOW_CODE
from ..runtime.redaction import redact, without_middle

log = logging.getLogger(__name__)

MAX_MESSAGE_CHARS = 2000
_RAISED = "The model raised "
_CODE = re.compile(rf"\n{MLFLOW_CODE}([A-Z_]+)\Z")
# One in quotes may have spaces. Any other is neither the rest of a URL nor one of our own routes.
_PATH = re.compile(
    r"""(?<=['"])/[\w.@+-][^'"\n]*(?=['"])"""
    r"""|(?:file://|sqlite:///|(?<![\w/.)\]<-]))/(?!v1/|serving-endpoints/)[\w.@+-]+(?:/[^\s'"`,;:)\]]*)*"""
)
_CODES = {
    400: "BAD_REQUEST",
    401: "UNAUTHENTICATED",
    404: "RESOURCE_DOES_NOT_EXIST",
    413: "RESOURCE_EXHAUSTED",
    503: "TEMPORARILY_UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found"}


@dataclasses.dataclass
class Refusal(Exception):
    status: int
    message: str
    code: str = ""
    """MLflow's, if the status does not tell it."""
    is_raised_by_model: bool = False

    def for_mlflow(self) -> tuple[int, dict[str, Any]]:
        """MLflow's server answers 400 to a model's exception, unless that is one of MLflow's own."""
        status = 400 if self.is_raised_by_model and not self.code else self.status
        code = self.code or _CODES.get(status, "BAD_REQUEST" if status < 500 else "INTERNAL_ERROR")
        return status, {"error_code": code, "message": self.message}

    def for_v2(self) -> tuple[int, dict[str, Any]]:
        return self.status, {"error": self.message}

    def for_openai(self) -> tuple[int, dict[str, Any]]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        code = None if self.is_raised_by_model else _OPENAI_CODES.get(self.status)
        return self.status, {"error": {"message": self.message, "type": kind, "param": None, "code": code}}


def of(error: Exception, request_id: str) -> Refusal:
    """What is kept from the caller is logged. Triton's log has the model's own failures."""
    if isinstance(error, Refusal):
        return dataclasses.replace(error, message=_public(error.message))
    if isinstance(error, errors.TooLarge):
        return Refusal(413, "The request is too large for the server." if "://" in error.message else error.message)
    if isinstance(error, (errors.InvalidInput, DataError)):
        return Refusal(400, _public(str(error)), "INVALID_PARAMETER_VALUE")
    if isinstance(error, errors.ModelFailed):
        return _of_model(error.message)
    if isinstance(error, errors.NotFound):
        return Refusal(404, "The deployment has been deleted.")
    if isinstance(error, errors.TritonError):
        log.warning("Request %s: %s", request_id, errors.without_traceback(error.message))
        if isinstance(error, errors.TimedOut):
            return Refusal(504, "The model did not answer in time.")
        if isinstance(error, (errors.Unavailable, errors.InvalidState)):
            return Refusal(503, "The model cannot take the request now. Try again.")
        return Refusal(502, "The gateway cannot use its server. Its log says why.")
    if isinstance(error, MlflowException):  # from MLflow's own readers
        return Refusal(error.get_http_status_code(), _public(error.message), error.error_code)
    log.error("Request %s failed.", request_id, exc_info=error)
    return Refusal(500, "The gateway has failed. Its log says why.")


def _of_model(message: str) -> Refusal:
    if not message.startswith(_RAISED):
        return Refusal(500, _public(message))
    found = _CODE.search(message)
    code = found[1] if found else ""
    headline = message.removesuffix(found[0] if found else "").partition("\n\nTraceback (most recent call last)")[0]
    return Refusal(ERROR_CODE_TO_HTTP_STATUS.get(code, 500), _public(headline), code, is_raised_by_model=True)


def _public(message: str) -> str:
    short = without_middle(errors.without_traceback(message), MAX_MESSAGE_CHARS)
    return _PATH.sub("<path>", redact(short))
