"""Installing and running a real Triton server on this machine."""

from .server import State, ensure_running, key_file, log_file, repository, run, running, stop, with_key

__all__ = ["State", "ensure_running", "key_file", "log_file", "repository", "run", "running", "stop", "with_key"]
