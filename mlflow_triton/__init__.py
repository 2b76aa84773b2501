"""The MLflow deployment plugin for Triton Inference Server."""

import logging
import sys

from .runtime.redaction import printable


class _StderrUnlessConfigured(logging.Handler):
    """`mlflow deployments` sets up no logging for plugins, yet its users must see what we chose."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            level = "" if record.levelno < logging.WARNING else f"{record.levelname}: "
            print(f"mlflow-triton: {level}{printable(self.format(record))}", file=sys.stderr, flush=True)


logging.getLogger(__name__).addHandler(_StderrUnlessConfigured())
if logging.getLogger(__name__).level == logging.NOTSET:
    logging.getLogger(__name__).setLevel(logging.INFO)
