"""Building the Python environment of a model. It needs only the standard library."""

from .building import build, once, python_for

__all__ = ["build", "once", "python_for"]
