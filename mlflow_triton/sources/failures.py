"""Turning whatever a registry or an artifact store raises into one of our errors."""

from __future__ import annotations

import contextlib
import re
import socket
import sys
from collections.abc import Callable, Iterator

import mlflow
import requests

from ..errors import Denied, InvalidInput, NotFound, TritonError, Unavailable
from ..runtime.redaction import redact

_BUSY = ("TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED", "DEADLINE_EXCEEDED")
_UNREACHABLE = (
    ConnectionError,
    TimeoutError,
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.RetryError,
)
REGISTERED_FORMS = "For a registered model, write models:/NAME/VERSION or models:/NAME@ALIAS."
# MLflow takes models:/NAME for the id of a logged model, which starts with "m-", and models://NAME for a profile.
MISSPELT = re.compile(r"model:.*|models:/(?!m-)[^/@]+/?|models://[^/@]+/[^/@]+")


def public(uri: str) -> str:
    """A URI without the password or the signed query that it may carry."""
    shown = redact(uri)  # first, since a password may hold a "?"
    return shown.partition("?")[0] if "://" in shown else shown


@contextlib.contextmanager
def reading(uri: str, otherwise: Callable[[], type[TritonError]] = lambda: InvalidInput) -> Iterator[None]:
    """`otherwise` gives the class of an error whose type and code say nothing. Its text can be a user's."""
    callers = sys.exc_info()[1]
    try:
        yield
    except TritonError:
        raise
    except Exception as error:
        kind = class_of(error, callers) or otherwise()
        shown = _connection_error(error, callers) or error
        text = str(shown).replace(uri, public(uri)).rstrip(". \n")
        raise kind(f"Could not read the model {public(uri)}: {text}. {_remedy(uri)}") from error


def _remedy(uri: str) -> str:
    if MISSPELT.fullmatch(uri):
        return REGISTERED_FORMS
    return f"Check the URI, and that MLFLOW_TRACKING_URI is right: it is {public(mlflow.get_tracking_uri())}."


def _chain(error: BaseException | None, callers: BaseException | None) -> Iterator[BaseException]:
    """An error and its causes. They go on into the error that our caller was handling, which is left out."""
    while error is not None and error is not callers:
        yield error
        error = error.__cause__ or error.__context__


def _connection_error(error: BaseException, callers: BaseException | None) -> BaseException | None:
    """The system's own words, which three libraries have wrapped in theirs."""
    causes = _chain(error, callers)
    return next((cause for cause in causes if isinstance(cause, (ConnectionError, socket.gaierror))), None)


def class_of(outermost: BaseException | None, callers: BaseException | None) -> type[TritonError] | None:
    """By the first error in the chain that says anything: MLflow wraps those of its HTTP library."""
    for error in _chain(outermost, callers):
        code = getattr(error, "error_code", None)
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", 0)
        if isinstance(response, dict):  # boto3's
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code in ("PERMISSION_DENIED", "UNAUTHENTICATED") or status in (401, 403):
            return Denied
        if code == "RESOURCE_DOES_NOT_EXIST" or status == 404 or isinstance(error, FileNotFoundError):
            return NotFound
        if code in _BUSY or status == 429 or status >= 500 or isinstance(error, _UNREACHABLE):
            return Unavailable
        if isinstance(error, OSError):
            return Denied if isinstance(error, PermissionError) else TritonError
    return None
