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

from .. import phases
from . import bytecode, failures, local_packages
from .caches import cache_folder
from .interpreters import installed_pythons, on_path, run_pip, run_uv
from .needs import Needs, read
from .resolution import Resolver

SHARED_WITHIN_DAYS = 7
LENDERS = 3
_COMPLETE = ".complete"
_INSTALL = "install the model's requirements"


def python_for(release: Path, manifest: dict[str, Any], report: phases.Report) -> str:
    """The interpreter that runs this release's worker."""
    if manifest["env"] == "build":
        return _from_index(release / "model", manifest["python"], Needs(**manifest["needs"]), (), report)
    if manifest["env"] == "packed":
        packed = manifest["architecture"]
        own = os.uname().machine
        if packed != own:
            raise RuntimeError(f"The wheels are for {packed}, and the server is {own}. Set architecture={own}.")
        return _from_wheels(release.absolute() / "wheels", manifest["python"], report)
    python = shutil.which(os.path.expanduser(manifest["env"]))
    if python is None:
        raise RuntimeError(
            f"env={manifest['env']} is not a Python on the server. Give build, packed or its path there."
        )
    return python


def build(model: Path, minor: str, extra: tuple[str, ...] = (), report: phases.Report = phases.ignore) -> str:
    """The interpreter of an environment with the model's requirements, and the packages `extra` beside them."""
    return _from_index(model, minor, read(model), extra, report)


def _from_wheels(wheels: Path, minor: str, report: phases.Report) -> str:
    files = sorted(wheels.glob("*.whl"))

    def install(uv: str, python: Path, lock: int) -> None:
        report(f"installing {len(files)} packages")
        command = [uv, "pip", "install", "-q", "--python", str(python), "--offline", "--no-index", "--no-deps"]
        run_uv([*command, *map(str, files)], _INSTALL, (lock,))

    folder = _folder(minor, [local_packages.identity(file) for file in files])
    return _environment(folder, minor, install, wheels, report)


def _from_index(model: Path, minor: str, needs: Needs, extra: tuple[str, ...], report: phases.Report) -> str:
    def install(uv: str, python: Path, lock: int) -> None:
        with tempfile.TemporaryDirectory(dir=python.parents[1]) as work:
            copied = local_packages.relocated(needs, model, lambda path: _copy_source_tree(path, work))
            target = ["--python", str(python)]
            resolver = Resolver(uv, copied, Path(work), target, _INSTALL, extra, (lock,), report=report)
            report("resolving the requirements")
            pins = resolver.pins()
            report(f"installing {len(pins.read_bytes().splitlines())} packages")
            resolver.run("install", "-c", str(pins))

    # Two models share an environment if they carry the same files, wherever those lie.
    hashed = local_packages.relocated(needs, model, local_packages.identity)
    listed = [sorted(hashed.packages), sorted(hashed.constraints), hashed.options, hashed.build_dependencies]
    folder = _folder(minor, [*listed, needs.implied(), extra])
    if needs.day:
        folder = _folder_for_day(folder, needs.day)
    return _environment(folder, minor, install, None, report)


def _copy_source_tree(path: Path, work: str) -> str:
    """A source tree is built where it lies, and that must not be the model's folder."""
    if (path / "pyproject.toml").exists() or (path / "setup.py").exists():
        path = shutil.copytree(path, Path(tempfile.mkdtemp(dir=work), "package"))
    return path.as_uri()


def _folder(minor: str, content: list[Any]) -> Path:
    key = hashlib.sha256(json.dumps([os.uname().machine, content]).encode()).hexdigest()[:20]
    return cache_folder() / "environments" / f"py{minor}-{key}"


def _folder_for_day(stem: Path, day: str) -> Path:
    """The environment of this day, or of a day close to it. The first built is taken, so a restart takes the same."""
    own = Path(f"{stem}-{day}")
    if (own / _COMPLETE).exists():
        return own
    for marker in sorted(stem.parent.glob(f"{stem.name}-*/{_COMPLETE}"), key=os.path.getmtime):
        apart = date.fromisoformat(marker.parent.name.removeprefix(f"{stem.name}-")) - date.fromisoformat(day)
        if abs(apart.days) <= SHARED_WITHIN_DAYS:
            return marker.parent
    return own


def _environment(
    folder: Path, minor: str, install: Callable[[str, Path, int], None], wheels: Path | None, report: phases.Report
) -> str:
    """The interpreter of the environment in `folder`. If there is none yet, it is created, and `install` fills it."""
    python = folder / "bin/python"

    def make(folder: Path, lock: int) -> None:
        with failures.with_remedy(failures.NO_UV):
            uv = _find_uv() or _install_uv(wheels, report)
        report(f"finding Python {minor}")
        base = next(installed_pythons(minor), minor)  # given only a version, uv downloads one
        with failures.with_remedy(failures.NO_PYTHON):
            command = [uv, "venv", "-q", "--no-project", "--python", base, str(folder)]
            run_uv(command, f"find Python {minor}, which the model needs", (lock,))
        with failures.with_remedy(failures.BAD_REQUIREMENTS):
            install(uv, python, lock)
        packages = f"lib/python{minor}/site-packages"
        for lender in _lenders(folder.parent, minor, packages):
            bytecode.borrow(folder / packages, lender, minor)

    once(folder, make, "bin/python", report)
    return str(python)


def _lenders(environments: Path, minor: str, packages: str) -> list[Path]:
    """The packages of the newest environments, and of the client that has started an embedded server."""
    markers = sorted(environments.glob(f"py{minor}-*/{_COMPLETE}"), key=os.path.getmtime)
    named = os.environ.get("MLFLOW_TRITON_BYTECODE_FROM")
    return [marker.parent / packages for marker in markers[-LENDERS:]] + ([Path(named)] if named else [])


def once(folder: Path, make: Callable[[Path, int], None], program: str, report: phases.Report = phases.ignore) -> Path:
    """Have `make` fill the folder, unless an earlier call has finished and the file `program` is still in it.

    `make` gets the lock's descriptor: an installer that outlives a killed caller must keep the lock.
    """
    import fcntl  # Windows has none, and its clients import this module

    def is_complete() -> bool:
        return (folder / _COMPLETE).exists() and (folder / program).exists()

    if is_complete():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report("waiting for another load to build the same environment")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_complete():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                make(folder, lock.fileno())
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / _COMPLETE).touch()
    return folder


def _find_uv() -> str | None:
    named = os.environ.get("MLFLOW_TRITON_UV") or "uv"
    found = shutil.which(named) if os.path.dirname(named) else next(iter(on_path(named)), None)
    # A client, which builds an environment to compile a model, has uv beside its Python.
    return found or shutil.which(os.path.join(os.path.dirname(sys.executable), "uv"))


def _install_uv(wheels: Path | None, report: phases.Report) -> str:
    """NVIDIA's container has pip, but no uv. A packed release brings uv's wheel."""

    def install(folder: Path, lock: int) -> None:
        pips = on_path("pip3") + on_path("pip")
        if not pips:
            raise RuntimeError("The server has neither uv nor pip. Install one, or set env=<a Python>.")
        report("installing uv")
        source = ["--no-index", "--find-links", str(wheels / "installer")] if wheels else []
        run_pip([pips[0], "install", "-q", "--target", str(folder), *source, "uv"], "install uv", (lock,))

    return str(once(cache_folder() / "uv", install, "bin/uv") / "bin/uv")
