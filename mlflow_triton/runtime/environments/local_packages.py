"""The wheels, source trees and package folders that a model carries, and names in its requirements."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
from pathlib import Path
from typing import Callable

from .needs import Needs
from .requirement_files import SOURCES, inside, parse, without_hashes


def relocated(needs: Needs, model: Path, replace: Callable[[Path], str]) -> Needs:
    """The same needs, in which each path into the model is replaced by what `replace` gives for it."""

    def located(location: str) -> str:
        if re.match(r"[\w+.-]+://|/|file:/|\$\{", location):
            return location
        path = inside(model, location.removeprefix("file:").partition("#")[0])
        if path is None:
            raise RuntimeError(f"The model's requirements name {location!r}, which lies outside the model.")
        return replace(path)

    def package(line: str) -> str:
        found = parse(line)
        location = located(found.location) if found.location else ""
        if location == found.location:
            return line
        text = f"{found.name}{found.extras} @ {location}" if found.name else location + found.extras
        marker = f" ; {found.marker}" if found.marker else ""
        hashes = line.removeprefix(without_hashes(line))
        return text + marker + hashes

    def option(line: str) -> str:
        flag, _, value = line.partition(" ")
        return f"{flag} {located(value)}" if flag in SOURCES else line

    return dataclasses.replace(
        needs,
        packages=[package(line) for line in needs.packages],
        constraints=[package(line) for line in needs.constraints],
        build_dependencies=[package(line) for line in needs.build_dependencies],
        options=[option(line) for line in needs.options],
    )


def identity(path: Path) -> str:
    """A digest of the names and the content of a file, or of the files in a folder."""
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, [path, *path.rglob("*")])):
        digest.update(os.fsencode(f"{file.relative_to(path.parent)}\0{file.stat().st_size}\0"))
        with file.open("rb") as content:
            while block := content.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
