"""What happens around every command: quiet libraries before it, and a short error instead of a traceback after it."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from typing import Any

import click

from .. import logs
from ..runtime import DataError
from ..runtime.redaction import printable, redact
from .common import without_middle

MAX_LINES = 10
MAX_LINE_CHARS = 600
MAX_CHARS = 1500
INTERRUPTED = 130  # the shell's status for SIGINT
_DEBUG = "mlflow_triton.debug"


def _debug_option() -> click.Option:
    def remember(context: click.Context, parameter: click.Parameter, given: bool) -> None:
        if given:
            context.meta[_DEBUG] = True

    text = "Show an error whole, with its traceback."
    return click.Option(["--debug"], is_flag=True, expose_value=False, callback=remember, help=text)


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(_debug_option())

    def invoke(self, context: click.Context) -> Any:
        from ..session import warn_of_rival_plugins

        if not context.meta.get(_DEBUG):
            _quieten_mlflow()
        logs.show_unless_configured()
        warn_of_rival_plugins()
        return super().invoke(context)


def _quieten_mlflow() -> None:
    """Call it once MLflow is imported, since the import sets its loggers' levels."""
    from mlflow.environment_variables import MLFLOW_LOGGING_LEVEL

    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    if not MLFLOW_LOGGING_LEVEL.get():
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)


class Group(click.Group):
    command_class = Command

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(_debug_option())

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (click.exceptions.Exit, BrokenPipeError):  # click ends these quietly
            raise
        except click.ClickException as error:
            # It may quote an argument.
            error.message = printable(redact(error.message))  # type: ignore[misc]
            raise
        except KeyboardInterrupt:
            _print_traceback_if_asked(context)
            click.echo("\nInterrupted. Run the command again to finish it.", err=True)
            sys.exit(INTERRUPTED)
        except Exception as error:
            _print_traceback_if_asked(context)
            raise click.ClickException(explain(error)) from None


def _print_traceback_if_asked(context: click.Context) -> None:
    if context.meta.get(_DEBUG):
        click.echo(printable(redact(traceback.format_exc())), err=True)


def explain(error: Exception) -> str:
    """An error in a few lines that are safe to print."""
    whole = printable(redact(_message(error)))
    if "mlflow" not in sys.modules:  # its import is what failed, as it does on a bad variable
        return _shortened(whole)
    return abridged(whole, "--debug")


def abridged(message: str, flag: str) -> str:
    """A message without a model's traceback and of bounded length. It names the flag that shows the rest."""
    from ..errors import without_traceback

    short = _shortened(without_traceback(message))
    return short if short.split() == message.split() else f"{short}\nRun it again with {flag} to see the whole error."


def _message(error: Exception) -> str:
    if hasattr(error, "error_code") or isinstance(error, DataError):  # MLflow's errors, and so ours, have a code
        return str(error)
    if isinstance(error, OSError):
        return f"{error}. Check the path, who owns it, and the free space." if error.errno else str(error)
    return (
        f"{type(error).__name__}: {error}\nThis was not expected. Check your MLFLOW_* and TRITON_* variables. "
        "For a bug report, run it again with --debug."
    )


def _shortened(message: str) -> str:
    """Leave out the middle, since a message starts with what failed and ends with the cause or the remedy."""
    lines = [without_middle(line, MAX_LINE_CHARS) for line in dict.fromkeys(message.splitlines())]
    if len(lines) > MAX_LINES:
        lines = [*lines[:3], "...", *lines[4 - MAX_LINES :]]
    return without_middle("\n".join(lines), MAX_CHARS)
