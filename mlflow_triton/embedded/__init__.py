"""The server behind `triton:/local`, and the same server in the foreground."""

from .server import State, ensure_running, key_file, log_file, repository, run, running, stop, with_key

__all__ = ["State", "ensure_running", "key_file", "log_file", "repository", "run", "running", "stop", "with_key"]
