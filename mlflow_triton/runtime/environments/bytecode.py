"""Sharing compiled modules between environments. Compiling them is two thirds of a model's first load."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def borrow(packages: Path, lender: Path) -> None:
    """Link to the lender's bytecode of each module that is the very same file, as uv's hard links are.

    Both are `site-packages` folders. Python still checks the bytecode against its source, and never writes into it.
    """
    for folder, _, names in os.walk(lender):
        parent, last = os.path.split(os.path.relpath(folder, lender))
        if last != "__pycache__":
            continue
        own = os.path.join(packages, parent)
        for name in names:
            source = f"{name.partition('.')[0]}.py"
            with contextlib.suppress(OSError):  # we lack the module, or have its bytecode already
                if os.path.samefile(os.path.join(own, source), os.path.join(lender, parent, source)):
                    os.makedirs(os.path.join(own, last), exist_ok=True)
                    os.link(os.path.join(folder, name), os.path.join(own, last, name))
