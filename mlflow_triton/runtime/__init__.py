"""The code that is copied into each pyfunc release, and runs on the server.

It runs under other Pythons and without the rest of this package, so its imports are relative.
"""

from .constants import (
    BY_COLUMNS,
    CANNOT_BATCH,
    COLUMNS_KEY,
    FORMAT,
    LOAD_MARK,
    PACKAGE,
    PLAIN_TYPES,
    RELEASE,
    REQUEST,
    RESPONSE,
    ROWS,
    ROWS_INTERACT,
)
from .errors import DataError

__all__ = [
    "BY_COLUMNS",
    "CANNOT_BATCH",
    "COLUMNS_KEY",
    "FORMAT",
    "LOAD_MARK",
    "PACKAGE",
    "PLAIN_TYPES",
    "RELEASE",
    "REQUEST",
    "RESPONSE",
    "ROWS",
    "ROWS_INTERACT",
    "DataError",
]
