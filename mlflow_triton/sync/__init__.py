"""Making a server follow the model registry, as a sync file says."""

from .reconcile import Result
from .run import register_webhook, run_forever, run_once

__all__ = ["Result", "register_webhook", "run_forever", "run_once"]
