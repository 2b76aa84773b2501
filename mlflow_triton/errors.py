"""The errors that this package raises. Each is an MlflowException with its own error code.

TritonError
├── InvalidInput
│   ├── TooLarge
│   └── CannotStream
├── NotFound
├── AlreadyExists
├── InvalidState
│   ├── NoModelControl
│   ├── NoBackend
│   └── NoMetadata
├── Denied
├── Unavailable
│   └── ConnectionLost
├── TimedOut
├── ModelFailed
└── LoadFailed
    └── CannotBatch
"""

from __future__ import annotations

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import ErrorCode

from .runtime import DataError
from .runtime.redaction import printable, redact

P = ParamSpec("P")
T = TypeVar("T")

# Python's own tracebacks, and the list of frames that Triton's Python backend appends.
_FRAMES = re.compile(
    r"Traceback \(most recent call last\):\n(?:[ \t].*(?:\n|\Z))*"
    r"|^(?:During handling of the above exception|The above exception was the direct cause).*\n"
    r"|^At:\n(?:[ \t].*(?:\n|\Z))+;?",
    re.MULTILINE,
)


class TritonError(MlflowException):
    """The base of them all, and the error for a failure that no other class describes."""

    code = "INTERNAL_ERROR"

    def __init__(self, message: str) -> None:
        super().__init__(printable(redact(message)), ErrorCode.Value(self.code))


class InvalidInput(TritonError):
    """A name, an option, a file or a request is not valid."""

    code = "INVALID_PARAMETER_VALUE"


class TooLarge(InvalidInput):
    """The server or a proxy refused the size of a request."""


class CannotStream(InvalidInput):
    """The model, its release or the address gives only whole answers."""


class NotFound(TritonError, ValueError):
    """There is no such deployment, release or model. It is also a ValueError, as in NVIDIA's plugin."""

    code = "RESOURCE_DOES_NOT_EXIST"


class AlreadyExists(TritonError):
    """The name or the folder is taken."""

    code = "RESOURCE_ALREADY_EXISTS"


class InvalidState(TritonError):
    """The server or the repository is not set up for what was asked."""

    code = "INVALID_STATE"


class NoModelControl(InvalidState):
    """The server takes no load and unload calls."""


class NoBackend(InvalidState):
    """The server lacks the backend that a config names."""


class NoMetadata(InvalidState):
    """The address has only a route for inference."""


class Denied(TritonError):
    """The server, the registry or the repository refused access."""

    code = "PERMISSION_DENIED"


class Unavailable(TritonError):
    """The request did not run, and may work later."""

    code = "TEMPORARILY_UNAVAILABLE"


class ConnectionLost(Unavailable):
    """The request may or may not have run."""


class TimedOut(TritonError):
    """A request or a load took longer than its timeout."""

    code = "DEADLINE_EXCEEDED"


class ModelFailed(TritonError):
    """The model raised, died or hung on a request."""


class LoadFailed(TritonError):
    """A release did not load, or failed its checks."""


class CannotBatch(LoadFailed):
    """A row's answer depends on the rows beside it."""


def unknown_name(what: str, key: object, known: list[str]) -> str:
    return f"Unknown {what} {key!r}. The nearest is {difflib.get_close_matches(str(key), known, 1, 0)[0]!r}."


def without_traceback(message: str) -> str:
    """A message without the frames of the model's traceback that it may quote. The exception's own line stays."""
    return "\n".join(line for line in _FRAMES.sub("", message).splitlines() if line.strip())


def _unknown_argument(function: Callable[..., Any], given: Iterable[str]) -> InvalidInput | None:
    parameters = inspect.signature(function).parameters
    unknown = [name for name in given if name not in parameters]
    if not unknown or not parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return None
    if "config" in parameters and not difflib.get_close_matches(unknown[0], parameters):
        known = ", ".join(name for name in parameters if name != "self")
        return InvalidInput(
            f"{function.__name__} has no argument {unknown[0]!r}. It takes {known}. Deployment options go in config."
        )
    return InvalidInput(unknown_name(f"option of {function.__name__}", unknown[0], list(parameters)))


def _translation(error: Exception, action: str) -> MlflowException:
    if isinstance(error, MlflowException):
        message = printable(redact(error.message))
        return error if message == error.message else MlflowException(message, ErrorCode.Value(error.error_code))
    if isinstance(error, DataError):
        return InvalidInput(str(error))
    if isinstance(error, PermissionError):
        return Denied(f"{error}. Check who owns that path.")
    if isinstance(error, FileNotFoundError):
        return NotFound(str(error))
    return TritonError(f"{action} failed: {type(error).__name__}: {error}")


def _hides_something(error: BaseException | None) -> bool:
    """Whether an error or one of its causes holds a secret or a control character."""
    while error is not None:
        if printable(redact(str(error))) != str(error):
            return True
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def translated(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a public entry point: whatever goes wrong inside comes out as an MlflowException."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            misspelt = _unknown_argument(function, kwargs) if isinstance(error, TypeError) else None
            ours = misspelt or _translation(error, function.__name__)
            if _hides_something(error):  # a traceback prints the causes too
                raise ours from None
            if ours is error:
                raise
            raise ours from error

    return wrapper
