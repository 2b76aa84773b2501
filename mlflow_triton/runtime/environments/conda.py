"""Environments that conda makes, for the packages that only a model's conda.yaml names."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from . import failures, locks
from .caches import cache_folder
from .interpreters import installer_environment, on_path, run

_ACTIVATE = 'for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script"; done >/dev/null; env -0'


def find() -> str | None:
    named = os.environ.get("MLFLOW_TRITON_CONDA")
    if named == "none":
        return None
    if named and not shutil.which(named):
        raise RuntimeError(f"The server's MLFLOW_TRITON_CONDA={named} is no program. Correct it, or set it to none.")
    # After `conda init`, conda is a function of the shell, and only these variables name the program.
    names = [named, *on_path("micromamba"), os.environ.get("MAMBA_EXE"), *on_path("conda"), os.environ.get("CONDA_EXE")]
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def create(folder: Path, packages: list[str], channels: list[str], lock: int) -> None:
    program = find()
    if program is None:
        raise RuntimeError("The release has conda packages, and the server has neither micromamba nor conda.")
    downloads = cache_folder() / "downloads"
    downloads.mkdir(exist_ok=True)
    sources = [f"--channel={channel}" for channel in channels if channel != "nodefaults"]
    if "nodefaults" in channels:
        sources.append("--override-channels")
    command = [program, "create", "--yes", "--prefix", str(folder), *sources, *packages]
    with tempfile.TemporaryDirectory(dir=downloads) as own, failures.with_remedy(failures.BAD_CONDA):
        variables = {"CONDA_PKGS_DIRS": own, **installer_environment()}
        home = variables.get("HOME", "")
        if not os.access(home, os.W_OK):  # conda lists each environment there
            settings = {"CONDARC": os.path.join(home, ".condarc"), "NETRC": os.path.join(home, ".netrc")}
            found = {name: file for name, file in settings.items() if os.path.isfile(file)}
            variables = {**found, **variables, "HOME": own}
        with failures.summarised():
            run(command, "install the packages of the model's conda.yaml", keep=(lock,), variables=variables)


def activated(python: str, variables: dict[str, str]) -> dict[str, str]:
    """The variables with those that conda's packages set, such as the place of GDAL's data."""
    prefix = Path(python).parent.parent
    if not ((prefix / "conda-meta").is_dir() and (prefix / locks.FILE).exists()):
        return variables
    variables = {**variables, "CONDA_PREFIX": str(prefix), "PYTHONNOUSERSITE": "1"}
    if not any(prefix.glob("etc/conda/activate.d/*.sh")):
        return variables
    listed = run(["bash", "-c", _ACTIVATE], "activate the model's conda environment", variables=variables)
    after = dict(entry.split("=", 1) for entry in listed.split("\0") if entry)
    return {**variables, **{name: value for name, value in after.items() if name not in ("PWD", "SHLVL", "_")}}
