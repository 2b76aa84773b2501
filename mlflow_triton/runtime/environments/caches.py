"""Where environments, installers and workers keep their files, also for a user who has no home."""

from __future__ import annotations

import contextlib
import getpass
import glob
import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    if os.environ.get("MLFLOW_TRITON_CACHE"):
        return Path(os.path.expanduser(os.environ["MLFLOW_TRITON_CACHE"])).absolute()
    usual = _users_caches() / "mlflow-triton"
    if usual.is_absolute():  # without HOME and a passwd entry, it starts with "~"
        with contextlib.suppress(OSError):
            usual.mkdir(parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual
    # Containers often run as a user without a home.
    fallback = Path(tempfile.gettempdir(), f"mlflow-triton-{os.getuid()}")
    fallback.mkdir(mode=0o700, exist_ok=True)
    if fallback.lstat().st_uid != os.getuid():
        raise RuntimeError(f"{fallback} belongs to another user. Set MLFLOW_TRITON_CACHE for the server.")
    return fallback


def installer_folders() -> dict[str, str]:
    """The variables that put uv's and pip's files in our cache, which in a container is a volume."""
    variables = {"UV_PYTHON_INSTALL_DIR": str(cache_folder() / "pythons")}  # environments link to these
    for tool, name in (("uv", "UV_CACHE_DIR"), ("pip", "PIP_CACHE_DIR")):
        if not os.access(_users_caches() / tool, os.W_OK):  # one that is in use has downloads worth sharing
            variables[name] = str(cache_folder() / f"{tool}-cache")
    return variables


def stand_in_user() -> dict[str, str]:
    """The variables that give a name and a home to a user who lacks them, as under `docker run --user`."""
    variables = {}
    try:
        getpass.getuser()
    except (KeyError, OSError):
        variables["USER"] = f"uid{os.getuid()}"
    home = os.path.expanduser("~")
    if os.path.isdir(home) and os.access(home, os.W_OK):
        return variables
    ours = cache_folder() / "home"
    with contextlib.suppress(OSError):
        ours.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A read-only home can still hold credentials, settings and downloaded weights.
    settings = set(glob.glob(os.path.join(glob.escape(home), ".*"))) - {"/.dockerenv"}
    if not settings:
        variables["HOME"] = str(ours)
    elif not os.path.isdir(_users_caches()):
        variables["XDG_CACHE_HOME"] = str(ours / ".cache")
    return variables


def _users_caches() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
