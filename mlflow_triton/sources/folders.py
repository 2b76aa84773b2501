"""Listing and hashing the files of a model's folder."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Mapping
from pathlib import Path

from ..errors import InvalidInput

MAX_FILES = 200_000
MAX_DEPTH = 64


def walk(root: Path) -> dict[str, Path]:
    """Every file under `root`, and every empty folder as "name/". Symlinks must stay inside it."""
    found: dict[str, Path] = {}

    def visit(folder: Path, prefix: str) -> None:
        if prefix.count("/") > MAX_DEPTH or len(found) > MAX_FILES:
            raise InvalidInput(f"The model has over {MAX_FILES:,} files, or folders over {MAX_DEPTH} deep.")
        children = sorted(child for child in folder.iterdir() if child.name != "__pycache__")
        if prefix and not children:
            found[prefix] = folder
        for child in children:
            name, real = prefix + child.name, Path(os.path.realpath(child))
            if not real.is_relative_to(root) or folder.is_relative_to(real):
                raise InvalidInput(
                    f"The model's {name} is a link that leads out of it, or in a circle. Copy the file in."
                )
            if real.is_dir():
                visit(real, f"{name}/")
            elif real.is_file():
                found[name] = real
            else:
                raise InvalidInput(f"The model's {name} is neither a file nor a folder.")

    visit(root, "")
    return found


def digest(files: Mapping[str, Path | bytes]) -> str:
    total = hashlib.sha256()
    for name, path in sorted(files.items()):
        if name.endswith("/") or name == "registered_model_meta":  # MLflow adds that one as it downloads
            continue
        size = len(path) if isinstance(path, bytes) else path.stat().st_size
        total.update(os.fsencode(f"{name}\0{size}\0"))
        with io.BytesIO(path) if isinstance(path, bytes) else path.open("rb") as file:
            while block := file.read(1 << 20):
                total.update(block)
    return f"sha256:{total.hexdigest()}"
