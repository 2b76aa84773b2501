"""Finding Pythons, and running uv with the package indexes that pip is set up for."""

from __future__ import annotations

import configparser
import glob
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..redaction import HIDDEN, redact
from . import caches, failures

_PIP_TO_UV = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}
_PATHS = ("UV_CACHE_DIR", "UV_PYTHON_INSTALL_DIR", "UV_CONFIG_FILE", "PIP_CACHE_DIR", "SSL_CERT_FILE")
ROOT = Path(os.path.abspath(os.sep))
"""Where uv runs. It takes settings from its working folder, and from each folder above that."""


def child_environment() -> dict[str, str]:
    """Our environment variables, less those that tie a process to Triton's own Python."""
    variables = {**os.environ, **caches.stand_in_user()}
    for name in ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV"):
        variables.pop(name, None)
    if "MLFLOW_TRITON_OUTER_LIBRARY_PATH" in variables:
        variables["LD_LIBRARY_PATH"] = variables.pop("MLFLOW_TRITON_OUTER_LIBRARY_PATH")
    return variables


def installer_environment() -> dict[str, str]:
    """The variables for uv and pip. Users set their mirrors up for pip, whose settings uv does not read."""
    variables = child_environment()
    for name, folder in caches.installer_folders().items():
        variables[name] = variables.get(name) or folder
    config = configparser.RawConfigParser()
    user = os.environ.get("XDG_CONFIG_HOME", "~/.config")
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", f"{user}/pip/pip.conf"]
    if os.environ.get("PIP_CONFIG_FILE") != os.devnull:
        config.read([os.path.expanduser(file) for file in [*files, os.environ.get("PIP_CONFIG_FILE", "")]])
    for key, name in _PIP_TO_UV.items():
        value = variables.get("PIP_" + key.upper().replace("-", "_"))
        value = value or config.get("install", key, fallback=config.get("global", key, fallback=""))
        values = value.split()
        if key == "extra-index-url":  # pip only warns about a folder that is not there
            values = [url for url in values if not url.startswith("file://") or os.path.isdir(url[len("file://") :])]
        if values:
            separator = "," if key == "find-links" else " "
            variables.setdefault(name, separator.join(values))
    if "UV_EXTRA_INDEX_URL" in variables and "UV_EXTRA_INDEX_URL" not in os.environ:
        variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # what pip does with that setting
    variables.setdefault("UV_HTTP_TIMEOUT", "300")
    variables["UV_NO_WRAP"] = "1"  # a line break in an error could split a name or a password
    for name in _PATHS:  # installers do not run in our working folder
        if variables.get(name):
            variables[name] = os.path.abspath(os.path.expanduser(variables[name]))
    return variables


def run(
    command: list[str],
    what: str,
    cwd: Path | None = None,
    keep: tuple[int, ...] = (),
    variables: dict[str, str] | None = None,
) -> str:
    """Run a tool and return its output, or raise ToolFailed. `keep` are descriptors that it inherits.

    It runs in an empty folder unless `cwd` names another: ours may be a model's, and Python imports from there.
    """
    program = os.path.abspath(command[0]) if os.path.dirname(command[0]) else command[0]
    variables = variables or installer_environment()
    with tempfile.TemporaryDirectory() as empty:
        done = subprocess.run(
            [program, *command[1:]],
            cwd=cwd or empty,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",  # Triton's Python would take it for ASCII
            errors="replace",
            pass_fds=keep,
        )
    if done.returncode:
        raise failures.ToolFailed(what, _without_secrets(done.stderr or done.stdout, variables))
    return done.stdout


def _without_secrets(output: str, variables: dict[str, str]) -> str:
    """uv expands ${VARIABLE} in a wheel's dependencies, and prints the result."""
    for name, value in variables.items():
        if value and name.startswith("UV_") and name.endswith(("_PASSWORD", "_TOKEN")):
            output = output.replace(value, HIDDEN)
    return redact(output)


def run_uv(command: list[str], what: str, keep: tuple[int, ...] = (), variables: dict[str, str] | None = None) -> str:
    with failures.summarised():
        return run(command, what, ROOT, keep, variables)


def run_pip(command: list[str], what: str, keep: tuple[int, ...] = ()) -> str:
    with failures.summarised():
        return run(command, what, keep=keep)


def on_path(name: str) -> list[str]:
    """Each program of this name on PATH. Entries such as "." are left out, since they can mean a model's folder."""
    found = (shutil.which(os.path.join(folder, name)) for folder in os.get_exec_path() if os.path.isabs(folder))
    return [program for program in found if program]


def installed_pythons(minor: str) -> Iterator[str]:
    """Working interpreters of a version such as "3.11": on PATH, then from pyenv, conda and uv."""
    name = f"python{minor}"
    pyenv = os.environ.get("PYENV_ROOT", "~/.pyenv")
    conda = ("/opt/conda", "~/mini*3", "~/mini*3/envs/*", "~/.conda/envs/*")
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    candidates = on_path(name)
    for pattern in (f"{pyenv}/versions/*", *conda, f"{data}/uv/python/cpython-*"):
        candidates += sorted(glob.glob(os.path.expanduser(f"{pattern}/bin/{name}")), reverse=True)
    script = "import os, sys; print(os.path.realpath(sys.executable))"
    for path in candidates:
        try:
            yield run([path, "-I", "-c", script], f"start {path}").strip()
        except (RuntimeError, OSError):
            continue  # pyenv leaves shims on PATH for versions that are not selected
