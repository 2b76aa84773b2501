"""Telling whether a model's folder is as we left it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from .. import sources
from ..record import CONFIG, Files, content, release_of
from ..repositories.protocol import size_of


def fingerprint(release: str, sizes: Mapping[str, int], config: bytes | None) -> str:
    """Identify a folder by its config, names and sizes, apart from what comes and goes around a release."""
    listed = [
        f"{path} {size}"
        for path, size in sorted(sizes.items())
        if release_of(path) in (None, release)
        and "__pycache__" not in path
        and not path.endswith("/")
        and f"1/{release}/{path[2:]}" not in sizes
    ]
    return hashlib.sha256("\n".join(listed).encode(errors="replace") + (config or b"")).hexdigest()[:16]


def fingerprint_of(release: str, files: Files) -> str:
    return fingerprint(release, {path: size_of(path, source) for path, source in files.items()}, content(files, CONFIG))


def files_digest(files: Files) -> str:
    """Of the names and the content, apart from the bytecode that Triton adds."""
    plain = (path for path, source in files.items() if isinstance(source, bytes) or not source.is_symlink())
    return sources.digest({path: files[path] for path in plain if "__pycache__" not in path})
