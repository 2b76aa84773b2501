"""Making a server follow the model registry, as a sync file says."""

from .result import Result
from .run import run_forever, run_once
from .webhooks import register_webhook

__all__ = ["Result", "register_webhook", "run_forever", "run_once"]
