"""Naming a release's weights by their content, so that a bucket holds them once for all releases that have them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .. import sources
from ..record import CONFIG, Files, content, is_router_file
from ..runtime import parts
from . import model_config, pyfunc
from .base import Layout

_IN_A_FOLDER = re.compile(r"1/(w-[0-9a-f]{16})/")
_IN_PLACE = "f-"


def folder_at(path: str) -> str | None:
    """The weights whose own folder holds this path of a model's folder."""
    found = _IN_A_FOLDER.match(path)
    return found[1] if found else None


def weights_at(path: str, weights: Sequence[str]) -> str | None:
    """Which of a release's weights a path belongs to. A user's own folder counts as weights, but for its config."""
    if weights and weights[0].startswith(_IN_PLACE):
        return None if path == CONFIG or is_router_file(path) else weights[0]
    return next((each for each in weights if each == folder_at(path)), None)


def set_apart(layout: Layout, release: str) -> None:
    own = f"1/{release}/"
    if not layout.generated:
        found = [_IN_PLACE + _digest({path: file for path, file in layout.files.items() if path != CONFIG})]
    elif "python" in layout.details:
        moved = {part: _move(layout, f"{own}{part}/") for part in (parts.MODEL, parts.WHEELS, parts.ENGINES)}
        folders = {part: folder for part, folder in moved.items() if folder}
        layout.files = pyfunc.with_manifest(layout.files, release, parts=folders)
        found = list(folders.values())
    else:
        found = [_move(layout, own)]
        config = model_config.parse(content(layout.files, CONFIG) or b"", CONFIG)
        config.default_model_filename = config.default_model_filename.replace(release, found[0], 1)
        layout.files[CONFIG] = model_config.dumps(config)
    layout.details["weights"] = found


def _move(layout: Layout, prefix: str) -> str:
    """Returns the new folder's name, or "" if no file has the prefix."""
    moved = {path: layout.files.pop(path) for path in list(layout.files) if path.startswith(prefix)}
    if not moved:
        return ""
    # With a slash in front, since `digest` passes over a file of MLflow's at the top.
    folder = "w-" + _digest({path[len(prefix) - 1 :]: file for path, file in moved.items()})
    layout.files.update({f"1/{folder}/{path.removeprefix(prefix)}": file for path, file in moved.items()})
    return folder


def _digest(files: Files) -> str:
    return sources.digest(files).removeprefix("sha256:")[:16]
