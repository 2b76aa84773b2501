"""A model's uv.lock, as requirements. Only a client reads it."""

from __future__ import annotations

import collections
import dataclasses
import logging
import re
import tempfile
from pathlib import Path

from . import requirement_files
from .interpreters import run_uv
from .needs import PYPI, Needs
from .requirement_files import parse

log = logging.getLogger(__name__)

FILE = "uv.lock"
MAX_BYTES = 64 << 20
_PROJECT = re.compile(r'^name = "([\w.-]+)"\n(?:version = .*\n)?source = \{ (?:virtual|editable) = "\." \}', re.M)
_FROM_AN_INDEX = re.compile(r'^name = "([\w.-]+)"\nversion = "([\w.!+-]+)"\nsource = \{ registry = "([^"\s]+)"', re.M)


def applied(model: Path, needs: Needs) -> Needs:
    """What `uv sync --no-dev` would install, and the other requirements, at the lock's versions where it has them."""
    if not (model / FILE).is_file() or "--no-index" in needs.options:
        return needs
    try:
        text = requirement_files.read_text(model / FILE, MAX_BYTES).replace("\r\n", "\n")
        exported = list(requirement_files.flatten(model, _export(text)))
    except RuntimeError as error:
        log.warning("The model's %s is passed over, and its requirements are resolved anew. %s", FILE, error)
        return needs
    carried = {each.name for each in map(parse, needs.packages) if each.location and "://" not in each.location}
    packages = [line for line in exported if parse(line).name not in carried]
    entries = [entry for entry in _FROM_AN_INDEX.findall(text) if entry[0] not in carried]
    counts = collections.Counter(name for name, _, _ in entries)
    pins = {name: f"{name}=={version}" for name, version, _ in entries if counts[name] == 1}
    locked = {parse(line).name for line in packages} | pins.keys()
    log.info("The model's %s gives the versions of %d packages.", FILE, len(packages))
    for line in needs.packages:
        wanted = parse(line)
        if wanted.name in locked:
            # Without its version, the line can still ask for an extra, or for a package of one of the lock's groups.
            packages.append(f"{wanted.name}{wanted.extras} ; {wanted.marker}".rstrip("; "))
            if wanted.pin and (pin := pins.get(wanted.name)) and parse(pin).pin != wanted.pin:
                log.warning("The model requires %s==%s, but gets %s from its %s.", wanted.name, wanted.pin, pin, FILE)
        elif wanted.location.startswith(".") and not (model / wanted.location).exists():
            log.warning(
                "%s of the uv workspace is not in the model, which needs it in its code_paths.", wanted.location
            )
        else:
            packages.append(line)
    used = {parse(line).name for line in packages}
    indexes = {url for name, _, url in entries if name in used and "://" in url and url.rstrip("/") not in PYPI}
    return dataclasses.replace(
        needs,
        packages=packages,
        constraints=[*(line for line in needs.constraints if parse(line).name not in locked), *pins.values()],
        options=[*needs.options, *(f"--extra-index-url {url}" for url in sorted(indexes))],
    )


def _export(text: str) -> str:
    """In a project of our own, so that uv reads none of the model's settings."""
    import uv

    project = _PROJECT.search(text)
    if project is None:
        raise RuntimeError("It does not name its project, so uv has not written it.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, FILE).write_text(text, encoding="utf-8")
        Path(folder, "pyproject.toml").write_text(f'[project]\nname = "{project[1]}"\nversion = "0"\n', "utf-8")
        command = [uv.find_uv_bin(), "export", "--project", folder, "--frozen", "--offline", "--no-config"]
        return run_uv(
            [*command, "--no-cache", "--no-header", "--no-annotate", "--no-emit-local", "--no-dev"], "read it"
        )
