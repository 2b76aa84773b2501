"""The ways of reaching Triton."""

from .replicas import Server, connect

__all__ = ["Server", "connect"]
