"""Errors on the server's side, where MLflow's exceptions do not exist."""

import traceback

MAX_ERROR_CHARS = 8000


class DataError(ValueError):
    """A value, a record or a file cannot be read, or does not fit the model. Users get it as InvalidInput."""


def remedy_for(error: BaseException) -> str:
    """What to do about a model's exception, or nothing if its kind does not tell."""
    if isinstance(error, ModuleNotFoundError):
        return "Add it to the model's pip_requirements or code_paths, or to the Python that the option env names."
    return ""


def fails_example(error: Exception) -> str:
    remedy = remedy_for(error) or "If the example is at fault, set check_example=false."
    return f"The model fails on its own input example: {error}\n{remedy}"


def with_traceback(error: BaseException) -> str:
    """The exception first, and then its frames. A client can tell those by their heading, so a cut keeps it."""
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    trace = trace.removesuffix("".join(traceback.format_exception_only(type(error), error)))
    if len(trace) > MAX_ERROR_CHARS:
        trace = f"Traceback (most recent call last):\n  ...{trace[-MAX_ERROR_CHARS:]}"
    return f"{type(error).__name__}: {str(error)[:MAX_ERROR_CHARS]}\n\n{trace}"
