"""The ways of reaching Triton."""

from .replicas import Server
from .schemes import connect

__all__ = ["Server", "connect"]
