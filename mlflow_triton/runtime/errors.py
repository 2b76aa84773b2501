"""Errors on the server's side, where MLflow's exceptions do not exist."""

import traceback

MAX_ERROR_CHARS = 8000


class DataError(ValueError):
    """A value, a record or a file cannot be read, or does not fit the model. Users get it as InvalidInput."""


def fails_example(error: Exception) -> str:
    return f"The model fails on its own input example: {error}\nIf the example is at fault, set check_example=false."


def with_traceback(error: BaseException) -> str:
    """The exception first, and then its frames. A client can tell those by their heading, so a cut keeps it."""
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    trace = trace.removesuffix("".join(traceback.format_exception_only(type(error), error)))
    if len(trace) > MAX_ERROR_CHARS:
        trace = f"Traceback (most recent call last):\n  ...{trace[-MAX_ERROR_CHARS:]}"
    return f"{type(error).__name__}: {str(error)[:MAX_ERROR_CHARS]}\n\n{trace}"
