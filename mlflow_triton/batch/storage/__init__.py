"""Where a transform reads and writes."""

from .protocol import STATE_FOLDER, File, Storage
from .schemes import open_storage

__all__ = ["STATE_FOLDER", "File", "Storage", "open_storage"]
