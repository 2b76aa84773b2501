"""Errors on the server's side, where MLflow's exceptions do not exist."""

import traceback

from . import secrets

MAX_ERROR_CHARS = 8000


class DataError(ValueError):
    """A value, a record or a file cannot be read, or does not fit the model. Users get it as InvalidInput."""


class ExampleFailed(RuntimeError):
    """The model raised on its own input example. Its exception is the cause of this one."""


def fails_example(reason: object, remedy: str = "") -> str:
    remedy = remedy or "If the example is at fault, set check_example=false."
    return f"The model fails on its own input example: {reason}\n{remedy}"


def remedy_for(error: BaseException) -> str:
    """What to do about a model's exception, or nothing if its kind does not tell."""
    if isinstance(error, ModuleNotFoundError):
        return "Add it to the model's pip_requirements or code_paths, or to the Python that the option env names."
    return ""


def why_not_loaded(error: BaseException) -> str:
    if isinstance(error, ExampleFailed) and error.__cause__:
        return f"{error}\n\n{_frames(error.__cause__)}"
    return with_traceback(error) + remedy_for(error)


def text_of(error: BaseException) -> str:
    """Secrets go first, since the cut could leave half of one."""
    return secrets.hidden(str(error))[:MAX_ERROR_CHARS]


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {text_of(error)}"


def with_traceback(error: BaseException) -> str:
    """The exception first, and then its frames."""
    return f"{headline(error)}\n\n{_frames(error)}"


def _frames(error: BaseException) -> str:
    """A client can tell them by their heading, so a cut keeps it."""
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    trace = trace.removesuffix("".join(traceback.format_exception_only(type(error), error)))
    trace = secrets.hidden(trace)
    if len(trace) > MAX_ERROR_CHARS:
        return f"Traceback (most recent call last):\n  ...{trace[-MAX_ERROR_CHARS:]}"
    return trace
