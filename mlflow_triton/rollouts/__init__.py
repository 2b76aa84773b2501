"""Judging a rollout by its evidence, taking the step that follows, and reporting the verdict."""

from .driver import abort, advance, promote, status, withdraw
from .report import report
from .results import Figures, RolloutStatus

__all__ = ["Figures", "RolloutStatus", "abort", "advance", "promote", "report", "status", "withdraw"]
