"""Model repositories: the folder or the bucket from which Triton loads."""

from .protocol import Repository
from .schemes import open_repository, prepare

__all__ = ["Repository", "open_repository", "prepare"]
