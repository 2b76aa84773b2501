"""Where this package's log lines go."""

from __future__ import annotations

import contextlib
import logging
import sys

from .runtime.redaction import printable

_ERASE_LINE = "\x1b[K"  # progress.step may have drawn on it


class _StderrUnlessConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or sys.stderr is None:
            return
        # A program may have replaced stderr with an object that can only write.
        start = _ERASE_LINE if hasattr(sys.stderr, "isatty") and sys.stderr.isatty() else ""
        level = "" if record.levelno < logging.WARNING else f"{record.levelname}: "
        with contextlib.suppress(OSError):  # a closed pipe must not abort a change
            print(f"{start}mlflow-triton: {level}{printable(self.format(record))}", file=sys.stderr, flush=True)


_HANDLER = _StderrUnlessConfigured()


def show_unless_configured() -> None:
    """`mlflow deployments` sets up no logging for plugins, yet its users must see what we chose."""
    logger = logging.getLogger(__package__)
    logger.addHandler(_HANDLER)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
