"""What happens around every command: quiet libraries before it, and a short error instead of a traceback after it."""

from __future__ import annotations

import errno
import logging
import os
import sys
import traceback
from typing import Any

import click

from ..runtime import DataError
from ..runtime.redaction import printable, redact, without_middle

FIRST_LINES = 3
LAST_LINES = 6
MAX_LINE_CHARS = 600
MAX_CHARS = 1500
INTERRUPTED = 130  # the shell's status for SIGINT
PIPE_CLOSED = 141  # and for SIGPIPE
_DEBUG = "mlflow_triton.debug"


def _remember_debug(context: click.Context, parameter: click.Parameter, given: bool) -> None:
    if given:
        context.meta[_DEBUG] = True


class _WithDebugOption(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        text = "Show an error whole, with its traceback."
        click.option("--debug", is_flag=True, expose_value=False, callback=_remember_debug, help=text)(self)


class Command(_WithDebugOption):
    def invoke(self, context: click.Context) -> Any:
        from ..session import warn_of_rival_plugins

        if not context.meta.get(_DEBUG):
            _quieten_mlflow()
        warn_of_rival_plugins()
        return super().invoke(context)


def _quieten_mlflow() -> None:
    """Call it once MLflow is imported, since the import sets its loggers' levels."""
    from ..settings import set_defaults

    set_defaults(MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false", MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
    if not os.environ.get("MLFLOW_LOGGING_LEVEL"):
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)


class Group(_WithDebugOption, click.Group):
    command_class = Command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        finally:
            _drop_unread_output()

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except click.exceptions.Exit:
            raise
        except BrokenPipeError:  # click would exit with 1, which says that the work failed
            sys.exit(PIPE_CLOSED)
        except click.ClickException as error:
            # It may quote an argument.
            error.message = printable(redact(error.message))  # type: ignore[misc]
            raise
        except KeyboardInterrupt as interrupt:
            _print_traceback_if_asked(context)
            if isinstance(interrupt.__cause__, Exception):  # the change had failed, and was being undone
                click.echo(f"\nError: {explain(interrupt.__cause__)}", err=True)
            click.echo("\nInterrupted. It is safe to run the command again.", err=True)
            sys.exit(INTERRUPTED)
        except Exception as error:
            _print_traceback_if_asked(context)
            raise click.ClickException(explain(error)) from None


def _drop_unread_output() -> None:
    """Python flushes once more as it exits, and a closed pipe would then turn any status into 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _print_traceback_if_asked(context: click.Context) -> None:
    if context.meta.get(_DEBUG):
        click.echo(printable(redact(traceback.format_exc())), err=True)


def explain(error: Exception) -> str:
    """An error in a few lines that are safe to print, with its remedy."""
    if "mlflow" not in sys.modules:  # its import is what failed, as it does on a bad variable
        return _shortened(printable(redact(_unexpected(error))))
    return abridged(printable(redact(_with_remedy(error))), "--debug")


def abridged(message: str, flag: str) -> str:
    """A message without a model's traceback and of bounded length. It names the flag that shows the rest."""
    from ..errors import without_traceback

    short = _shortened(without_traceback(message))
    return short if short.split() == message.split() else f"{short}\nRun it again with {flag} to see the whole error."


def _with_remedy(error: Exception) -> str:
    from mlflow.exceptions import MlflowException

    from ..errors import TritonError

    if isinstance(error, (TritonError, DataError)):  # ours have one
        return str(error)
    if isinstance(error, MlflowException):
        return f"{error}\nMLflow reported this. Check MLFLOW_TRACKING_URI, and your access to it."
    if type(error).__module__.startswith(("botocore", "boto3")):
        return f"{error}\nCheck your AWS credentials, profile and region, and the bucket's address."
    if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
        return f"{error}\nCheck the path, who owns it, and the free space."
    return _unexpected(error)


def _unexpected(error: Exception) -> str:
    return (
        f"{type(error).__name__}: {error}\nThis was not expected. Check your MLFLOW_* and TRITON_* variables. "
        "For a bug report, run it again with --debug."
    )


def _shortened(message: str) -> str:
    """Leave out the middle, since a message starts with what failed and ends with the cause or the remedy."""
    distinct_lines = dict.fromkeys(message.splitlines())
    lines = [without_middle(line, MAX_LINE_CHARS) for line in distinct_lines]
    if len(lines) > FIRST_LINES + 1 + LAST_LINES:
        lines = [*lines[:FIRST_LINES], "...", *lines[-LAST_LINES:]]
    return without_middle("\n".join(lines), MAX_CHARS)
