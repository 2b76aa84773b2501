"""What a model says that it needs, in MLmodel, requirements.txt, python_env.yaml and conda.yaml.

Triton's Python has no YAML parser, so the client reads these and puts the result in the manifest.
"""

from __future__ import annotations

import importlib.metadata
import logging
import re
import sys
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from ..redaction import redact
from . import requirement_files
from .requirement_files import CONSTRAINT, INCLUDES, OPTIONS, Requirement, canonical, inside, parse

log = logging.getLogger(__name__)

MLFLOW = ("mlflow", "mlflow-skinny")
PYPI = ("https://pypi.org/simple", "https://pypi.python.org/simple")
_INSTALLERS = ("pip", "wheel")
_LAST_DAY_OF_PKG_RESOURCES = "2024-08-30"  # MLflow 2.16 is the first that does not import it


@dataclass(frozen=True)
class Needs:
    """The lines of a model's requirements, by their kind. The fields are stored in a release's manifest."""

    packages: list[str]
    constraints: list[str]
    options: list[str]
    build_dependencies: list[str]
    day: str | None
    """When the model was logged, such as 2024-01-31."""
    conda: list[str] = field(default_factory=list)
    """conda's own packages that only conda.yaml names."""
    conda_pip: list[str] = field(default_factory=list)
    """The same of its `pip:` list."""
    channels: list[str] = field(default_factory=list)

    def in_conda(self) -> Needs:
        """What uv installs into an environment that conda has made."""
        return replace(self, packages=[*self.packages, *self.conda_pip])

    def missing_without_conda(self) -> list[str]:
        names = [*map(_conda_name, self.conda), *(parse(line).name for line in self.conda_pip)]
        return [name for name in dict.fromkeys(names) if name not in self.implied()]

    def option_values(self, flag: str) -> list[str]:
        return [line.partition(" ")[2] for line in self.options if line.partition(" ")[0] == flag]

    def mlflow(self) -> Requirement | None:
        return next((each for each in map(parse, self.packages) if each.name in MLFLOW), None)

    def implied(self) -> list[str]:
        """What the worker imports, and what older versions of MLflow need but do not say."""
        mlflow = self.mlflow()
        needed = ["numpy", "pandas"] if mlflow else ["numpy", "pandas", "mlflow"]
        version = [int(number) for number in re.findall(r"[0-9]+", mlflow.pin)] if mlflow else []
        if any(re.match(r"mlflow(\[.*\])?(==2\.|<3)", line) for line in self.packages):
            needed.append("sqlalchemy<2.1")
        logged_early = self.day is not None and self.day <= _LAST_DAY_OF_PKG_RESOURCES
        imports_pkg_resources = version < [2, 16] if version else logged_early
        if imports_pkg_resources:
            needed.append("setuptools<82")  # the last with pkg_resources
        return needed


def read(model: Path) -> Needs:
    text = _requirements_text(model)
    if text is None:
        raise RuntimeError(
            "The model has no requirements.txt, and no conda.yaml that can be read. Log it again, or set "
            "env=<a Python on the server>."
        )
    packages, constraints, options = [], [], []
    for line in requirement_files.flatten(model, text):
        flag, _, value = line.partition(" ")
        if flag in INCLUDES:
            raise RuntimeError(f"The model's requirements include {redact(value)!r}, which is not a file of the model.")
        if flag == CONSTRAINT:
            constraints.append(value)
        elif flag in OPTIONS:
            options.append(line)
        elif line.startswith("-"):
            raise RuntimeError(f"The model's requirements have the option {flag!r}, which is not supported.")
        else:
            packages.append(line)
    needs = Needs(packages, constraints, options, _build_dependencies(model), _day(model))
    return _with_conda(model, needs)


def mismatches(model: Path) -> list[str]:
    """How the running interpreter's packages differ from the model's. The last item is its version of Python."""
    from packaging.requirements import InvalidRequirement, Requirement  # a worker has it, and Triton's Python need not

    found = []
    for line in requirement_files.flatten(model, _requirements_text(model) or ""):
        try:
            wanted = Requirement(requirement_files.without_hashes(line))
            if wanted.marker and not wanted.marker.evaluate():
                continue
            installed = importlib.metadata.version(wanted.name)
        except InvalidRequirement:  # an option, a constraint or a path
            continue
        except importlib.metadata.PackageNotFoundError:
            found.append(f"{wanted.name}{wanted.specifier} is not installed")  # its URL may hold a token
            continue
        if not wanted.specifier.contains(installed, prereleases=True):
            found.append(f"{wanted.name} is {installed}, not {wanted.specifier}")
    return [*found, f"Python {sys.version_info.major}.{sys.version_info.minor}"]


def _with_conda(model: Path, needs: Needs) -> Needs:
    conda, pip = _conda_dependencies(model)
    if not (conda or pip) and (model / "conda.yaml").is_file():
        log.warning("The model's conda.yaml is no YAML with a list of dependencies, so it is passed over.")
    required = (parse(line).name for line in [*needs.packages, *needs.build_dependencies])
    named = {"", "python", "setuptools", *_INSTALLERS, *required}
    conda = [entry for entry in conda if _conda_name(entry) not in named]
    pip = [line for line in pip if parse(line).name not in named and not parse(line).location]
    if not (conda or pip):
        return needs
    channels = _texts(_environment_file(model, "conda", "conda.yaml").get("channels"))
    channels += [entry.rpartition("::")[0] for entry in conda if "::" in entry]  # a lock names no channel
    # An entry that starts with a dash would be an option of conda's.
    return replace(needs, conda=[each for each in conda if each[0] != "-"], conda_pip=pip, channels=channels)


def python_version(model: Path) -> str | None:
    """The version in python_env.yaml, or else in conda.yaml."""
    version = _environment_file(model, "virtualenv", "python_env.yaml").get("python")
    if isinstance(version, str):
        return version
    entries = (entry for entry in _conda_dependencies(model)[0] if _conda_name(entry) == "python")
    return next((entry.rpartition("python")[2].lstrip("= ") for entry in entries), None)


def _requirements_text(model: Path) -> str | None:
    if (model / "requirements.txt").is_file():
        return requirement_files.read_text(model / "requirements.txt")
    conda, pip = _conda_dependencies(model)
    return "\n".join(pip) if conda or pip else None


def _conda_dependencies(model: Path) -> tuple[list[str], list[str]]:
    """conda's own packages, and those under `pip:`."""
    entries = _environment_file(model, "conda", "conda.yaml").get("dependencies")
    if not isinstance(entries, list):
        return [], []
    pip = next((entry["pip"] for entry in entries if isinstance(entry, dict) and "pip" in entry), None)
    return _texts(entries), _texts(pip)


def _conda_name(entry: str) -> str:
    """The name in an entry such as conda-forge::numpy=1.26."""
    return canonical(re.split(r"[^\w.-]", entry.rpartition("::")[2])[0])


def _build_dependencies(model: Path) -> list[str]:
    listed = _texts(_environment_file(model, "virtualenv", "python_env.yaml").get("build_dependencies"))
    text = re.sub(r"\.post20[0-9]{6}\b", "", "\n".join(listed))  # conda's builds add a day, which no index has
    lines = [line for line in requirement_files.flatten(model, text) if not line.startswith("-")]
    return [line for line in lines if parse(line).name not in _INSTALLERS]


def _day(model: Path) -> str | None:
    created = _yaml(model / "MLmodel").get("utc_time_created")
    try:
        return date.fromisoformat(created[:10]).isoformat() if isinstance(created, str) else None
    except ValueError:
        return None


def _environment_file(model: Path, manager: str, usual: str) -> dict[str, Any]:
    """MLmodel names a file for each manager. Before MLflow 2, it named only conda's."""
    named: Any = _yaml(model / "MLmodel")
    for key in ("flavors", "python_function", "env"):
        named = named.get(key) if isinstance(named, dict) else None
    names = named if isinstance(named, dict) else {"conda": named}
    name = names.get(manager)
    file = inside(model, name if isinstance(name, str) else usual)
    return _yaml(file) if file else {}


def _yaml(file: Path) -> dict[str, Any]:
    """Every scalar stays text, or Python 3.10 would be 3.1. A broken file counts as empty."""
    import yaml

    try:
        content = yaml.load(requirement_files.read_text(file), yaml.BaseLoader)
    except (OSError, RuntimeError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def _texts(entries: Any) -> list[str]:
    return list(dict.fromkeys(each for each in entries if isinstance(each, str))) if isinstance(entries, list) else []
