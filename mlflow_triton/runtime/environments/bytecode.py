"""Copying compiled modules between environments. Compiling them is two thirds of a model's first load."""

from __future__ import annotations

import contextlib
import os
import struct
from pathlib import Path


def borrow(packages: Path, lender: Path, minor: str) -> None:
    """Take the lender's bytecode of each module whose source is the same. Both are `site-packages` folders."""
    suffix = f".cpython-{minor.replace('.', '')}.pyc"
    for folder, children, names in os.walk(lender):
        own = packages / os.path.relpath(folder, lender)
        if own.name != "__pycache__":
            children[:] = [name for name in children if name == "__pycache__" or (own / name).is_dir()]
            continue
        for name in names:
            if name.endswith(suffix) and not (own / name).exists():
                with contextlib.suppress(OSError):  # one of the two lacks the source
                    _copy(Path(folder, name), own / name, name.removesuffix(suffix) + ".py")


def _copy(compiled: Path, target: Path, source_name: str) -> None:
    their_source = compiled.parents[1] / source_name
    own_source = target.parents[1] / source_name
    if their_source.read_bytes() != own_source.read_bytes():
        return
    code = compiled.read_bytes()
    if code[4:16] == _stamp(their_source):  # else it is of an earlier source
        target.parent.mkdir(exist_ok=True)
        partial = target.with_suffix(".part")  # Python would trust a file that a full disk has cut short
        partial.write_bytes(code[:4] + _stamp(own_source) + code[16:])
        partial.rename(target)


def _stamp(source: Path) -> bytes:
    """What follows the magic number in bytecode of this source, by PEP 552."""
    status = source.stat()
    return struct.pack("<III", 0, int(status.st_mtime) % 2**32, status.st_size % 2**32)
