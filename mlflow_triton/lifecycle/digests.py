"""Telling whether a model's folder is as we left it."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Mapping

from .. import sources
from ..record import CONFIG, Files, content, is_router_file, release_of
from ..repositories.protocol import size_of


def is_own_file(release: str, path: str, folder: Container[str]) -> bool:
    """Whether a path of the model's folder is of the live release itself, and no copy of one of its files."""
    is_copy = f"1/{release}/{path[2:]}" in folder
    return release_of(path) in (None, release) and not ("__pycache__" in path or is_copy or is_router_file(path))


def fingerprint(release: str, sizes: Mapping[str, int], config: bytes | None) -> str:
    """Identify a folder by its config, names and sizes, apart from what comes and goes around a release."""
    files = sorted(path for path in sizes if is_own_file(release, path, sizes) and not path.endswith("/"))
    listed = [f"{path} {sizes[path]}" for path in files]
    return hashlib.sha256("\n".join(listed).encode(errors="replace") + (config or b"")).hexdigest()[:16]


def fingerprint_of(release: str, files: Files) -> str:
    return fingerprint(release, {path: size_of(path, source) for path, source in files.items()}, content(files, CONFIG))


def files_digest(files: Files) -> str:
    """Of the names and the content, apart from the bytecode that Triton adds."""
    plain = (path for path, source in files.items() if isinstance(source, bytes) or not source.is_symlink())
    return sources.digest({path: files[path] for path in plain if "__pycache__" not in path})
