"""What runs beside each replica of a fleet: it loads what the repository has committed, and says when that is done."""

from .run import serve

__all__ = ["serve"]
