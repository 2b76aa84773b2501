"""Building the Python environment of a model. It needs only the standard library."""

from .building import build, described, python_for
from .store import held, once

__all__ = ["build", "described", "held", "once", "python_for"]
