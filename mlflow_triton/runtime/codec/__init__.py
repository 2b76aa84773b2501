"""Python values as messages. The client and the worker share it, and docs/encoding.md gives the format."""

from .messages import dumps, encode, is_binary, loads

__all__ = ["dumps", "encode", "is_binary", "loads"]
