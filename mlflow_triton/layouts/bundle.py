"""The `triton` flavor: a ready-made model folder, deployed as it is."""

from __future__ import annotations

import re

from ..errors import InvalidInput
from ..record import ARCHIVE, CONFIG, JOURNAL, RECORD, Files
from . import model_config
from .base import Layout, LayoutRequest, own_config


def lay_out(request: LayoutRequest) -> Layout:
    folder = request.source.flavors["triton"].get("data", "")
    found = request.source.under(folder)
    if not found:
        raise InvalidInput(f"The model's MLmodel names the folder {folder!r}, which is empty or missing.")
    reserved = (ARCHIVE, JOURNAL, RECORD, CONFIG)
    files: Files = {path: file for path, file in found.items() if path.split("/")[0] not in reserved}
    text = own_config(request, found.get(CONFIG))
    if text is not None:
        files[CONFIG] = text
    config = model_config.parse(text or b"", CONFIG)
    versions = _versions(files)
    if not versions and config.platform != "ensemble":
        raise InvalidInput("The model folder has no version folder, such as 1/. Add one and publish it again.")
    if not versions:
        files["1/"] = b""  # an ensemble needs one, and artifact stores drop empty folders
    if model_config.backend(config) == "python":
        filename = config.default_model_filename or "model.py"
        for version in _served_versions(config, versions):
            if f"{version}/{filename}" not in files:  # it would hang this load, and every later one of the name
                raise InvalidInput(f"The Python model has no {version}/{filename}. Add it and publish it again.")
    return Layout(files, generated=False)


def _versions(files: Files) -> list[int]:
    folders = {path.split("/")[0] for path in files if "/" in path}
    for folder in folders:
        # Triton reads "2.tmp" as version 2, and aborts on a number past 64 bits.
        if re.match(r"\s*[+-]?[0-9]", folder) and not re.fullmatch(r"[0-9]{1,18}", folder):
            raise InvalidInput(f"Triton would misread the folder {folder!r} as a version. Rename or remove it.")
    return sorted(int(folder) for folder in folders if re.fullmatch(r"0|[1-9][0-9]*", folder))


def _served_versions(config: model_config.ModelConfig, versions: list[int]) -> list[int]:
    policy = config.version_policy
    if policy.HasField("specific"):
        return list(policy.specific.versions)
    newest = policy.latest.num_versions or 1
    return versions if policy.HasField("all") else versions[-newest:]
