"""The Python environment of a model: built once for each set of requirements, and kept."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import sys
import tempfile
from datetime import date
from pathlib import Path
from typing import Any, Callable

from . import local_packages
from .caches import cache_folder
from .interpreters import installed_pythons, on_path, run, run_uv
from .needs import Needs, read
from .resolution import Resolver

SHARED_WITHIN_DAYS = 7
_MARKER = ".complete"
_INSTALLING = "install the model's requirements"


def python_for(release: str, manifest: dict[str, Any]) -> str:
    """The interpreter that runs this release's worker."""
    if manifest["env"] == "build":
        return _from_index(Path(release, "model"), manifest["python"], Needs(**manifest["needs"]))
    if manifest["env"] == "packed":
        packed, own = manifest["architecture"], os.uname().machine
        if packed != own:
            raise RuntimeError(f"The wheels are for {packed}, and the server is {own}. Set architecture={own}.")
        return _from_wheels(Path(release, "wheels"), manifest["python"])
    python = shutil.which(os.path.expanduser(manifest["env"]))
    if python is None:
        raise RuntimeError(f"env={manifest['env']} is not a Python on the server. Use its path there.")
    return python


def build(model: Path, minor: str, wheels: Path | None = None, extra: tuple[str, ...] = ()) -> str:
    """The interpreter of an environment with the model's requirements, and `extra` beside them."""
    return _from_wheels(wheels, minor) if wheels else _from_index(model, minor, read(model), extra)


def _from_wheels(wheels: Path, minor: str) -> str:
    files = sorted(wheels.absolute().glob("*.whl"))

    def install(folder: Path, lock: int) -> None:
        uv = _uv(wheels.absolute())
        python = _create(uv, folder, minor, lock)
        command = [uv, "pip", "install", "-q", "--python", python, "--offline", "--no-index", "--no-deps"]
        run_uv([*command, *map(str, files)], _INSTALLING, (lock,))

    folder = _folder(minor, [local_packages.identity(file) for file in files])
    return str(once(folder, install, "bin/python") / "bin/python")


def _from_index(model: Path, minor: str, needs: Needs, extra: tuple[str, ...] = ()) -> str:
    def install(folder: Path, lock: int) -> None:
        uv = _uv(None)
        python = _create(uv, folder, minor, lock)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            copied = local_packages.relocated(needs, model, lambda path: _copy(path, work))
            resolver = Resolver(uv, copied, Path(work), ["--python", python], _INSTALLING, extra, (lock,))
            resolver.run("install", "-c", str(resolver.pins()))

    same = local_packages.relocated(needs, model, local_packages.identity)
    content = [sorted(same.packages), sorted(same.constraints), same.options, same.build_dependencies, needs.beside()]
    folder = _folder(minor, [*content, extra])
    return str(once(_near(folder, needs.day) if needs.day else folder, install, "bin/python") / "bin/python")


def _copy(path: Path, work: str) -> str:
    """A source tree is built where it lies, and that must not be the model's folder."""
    if (path / "pyproject.toml").exists() or (path / "setup.py").exists():
        path = shutil.copytree(path, Path(tempfile.mkdtemp(dir=work), "package"))
    return path.as_uri()


def _folder(minor: str, content: list[Any]) -> Path:
    key = hashlib.sha256(json.dumps([os.uname().machine, content]).encode()).hexdigest()[:20]
    return cache_folder() / "environments" / f"py{minor}-{key}"


def _near(stem: Path, day: str) -> Path:
    """The environment of this day, or of a day close to it. The first built is taken, so a restart takes the same."""
    own = Path(f"{stem}-{day}")
    if (own / _MARKER).exists():
        return own
    for marker in sorted(stem.parent.glob(f"{stem.name}-*/{_MARKER}"), key=os.path.getmtime):
        apart = date.fromisoformat(marker.parent.name.removeprefix(f"{stem.name}-")) - date.fromisoformat(day)
        if abs(apart.days) <= SHARED_WITHIN_DAYS:
            return marker.parent
    return own


def _create(uv: str, folder: Path, minor: str, lock: int) -> str:
    python = next(installed_pythons(minor), minor)  # failing that, uv downloads one
    what = f"find Python {minor}, which the model needs. Install it on the server, or set env=<a Python>"
    run_uv([uv, "venv", "-q", "--no-project", "--python", python, str(folder)], what, (lock,))
    return str(folder / "bin/python")


def once(folder: Path, make: Callable[[Path, int], None], proof: str) -> Path:
    """Have `make` fill the folder, unless an earlier call finished and `proof` is still in it.

    `make` gets the lock's descriptor: an installer that outlives a killed caller must keep the lock.
    """
    import fcntl

    marker = folder / _MARKER
    if marker.exists() and (folder / proof).exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (marker.exists() and (folder / proof).exists()):
            print(f"mlflow-triton: installing {folder}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            try:
                make(folder, lock.fileno())
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            marker.touch()
    return folder


def _uv(wheels: Path | None) -> str:
    """uv, installed with pip if the server has none, as NVIDIA's container does not."""
    beside = os.path.join(os.path.dirname(sys.executable), "uv")  # when the client builds one, to compile
    named = os.environ.get("MLFLOW_TRITON_UV") or "uv"
    found = shutil.which(named) if os.path.dirname(named) else next(iter(on_path(named)), None)
    if found := found or shutil.which(beside):
        return found

    def install(folder: Path, lock: int) -> None:
        pip = next(iter(on_path("pip3") + on_path("pip")), None)
        if pip is None:
            raise RuntimeError("The server has neither uv nor pip. Install one, or set env=<a Python>.")
        source = ["--no-index", "--find-links", str(wheels / "installer")] if wheels else []
        run([pip, "install", "-q", "--target", str(folder), *source, "uv"], "install uv", keep=(lock,))

    return str(once(cache_folder() / "uv", install, "bin/uv") / "bin/uv")
