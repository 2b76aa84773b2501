"""The Python environment of a model: built once for each set of requirements, and kept."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, Any, Callable

from .. import parts, phases
from . import bytecode, conda, failures, local_packages, locks, store, uv_lock
from .caches import cache_folder
from .interpreters import installed_pythons, on_path, run_pip, run_uv
from .locks import Lock
from .needs import Needs, read
from .requirement_files import parse
from .resolution import Resolver

LENDERS = 3
_INSTALL = "install the model's requirements"
_Install = Callable[[str, Path, int], None]
"""Fills a folder, given uv, the folder and the descriptor of its lock."""


def python_for(release: Path, manifest: dict[str, Any], report: phases.Report) -> tuple[str, IO[bytes] | None]:
    """The interpreter that runs this release's worker, and the file to keep open for as long as it may do so."""
    minor = manifest["python"]
    if manifest["env"] == "build":
        model, needs = parts.folder(release, manifest, parts.MODEL), Needs(**manifest["needs"])
        return store.held(lambda: _from_index(model, minor, needs, (), locks.read(release), report))
    if manifest["env"] == "packed":
        packed = manifest["architecture"]
        own = os.uname().machine
        if packed != own:
            raise RuntimeError(f"The wheels are for {packed}, and the server is {own}. Set architecture={own}.")
        return store.held(lambda: _from_wheels(parts.folder(release.absolute(), manifest, parts.WHEELS), minor, report))
    python = shutil.which(os.path.expanduser(manifest["env"]))
    if python is None:
        raise RuntimeError(
            f"env={manifest['env']} is not a Python on the server. Give build, packed or its path there."
        )
    return python, None


def build(model: Path, minor: str, extra: tuple[str, ...] = (), report: phases.Report = phases.ignore) -> str:
    """The interpreter of an environment with the model's requirements, and the packages `extra` beside them."""
    return _from_index(model, minor, uv_lock.applied(model, read(model)), extra, None, report)


def described(python: str) -> dict[str, str | None]:
    """What the deployer keeps with a release, of an environment that we have built."""
    folder = Path(python).parents[1]
    lock = locks.read(folder)
    return {"identity": store.identity_of(folder), "lock": lock.dumps() if lock else None}


def _from_wheels(wheels: Path, minor: str, report: phases.Report) -> str:
    files = sorted(wheels.glob("*.whl"))
    content = [minor, [local_packages.identity(file) for file in files]]

    def install(uv: str, folder: Path, descriptor: int) -> None:
        _make_venv(uv, folder, minor, descriptor, report)
        report(f"installing {len(files)} packages")
        command = [uv, "pip", "install", "-q", "--python", str(folder / "bin/python"), "--offline", "--no-index"]
        with failures.with_remedy(failures.BAD_REQUIREMENTS):
            run_uv([*command, "--no-deps", *map(str, files)], _INSTALL, (descriptor,))
        (folder / store.IDENTITY).write_text(store.digest(content))

    return _environment(store.folder_for(minor, content), minor, install, wheels, report)


def _from_index(
    model: Path, minor: str, needs: Needs, extra: tuple[str, ...], lock: Lock | None, report: phases.Report
) -> str:
    """Without a lock, the requirements are resolved, and the environment holds the lock that results."""
    # Two models share an environment if they carry the same files, wherever those lie.
    hashed = local_packages.relocated(needs, model, local_packages.identity)
    listed = [sorted(hashed.packages), sorted(hashed.constraints), hashed.options, hashed.build_dependencies]
    content = [minor, *listed, needs.implied(), extra, needs.conda, needs.conda_pip, needs.channels]
    uses_conda = bool(lock.conda if lock else (needs.conda or needs.conda_pip) and conda.find())

    def install(uv: str, folder: Path, descriptor: int) -> None:
        wanted = needs.in_conda() if uses_conda else needs
        if uses_conda:
            report("installing the packages of conda.yaml")
            conda.create(folder, lock.conda if lock else [f"python={minor}", *needs.conda], needs.channels, descriptor)
        else:
            _make_venv(uv, folder, minor, descriptor, report)
        packages = folder / _site_packages(minor)
        with tempfile.TemporaryDirectory(dir=folder) as work, failures.with_remedy(failures.BAD_REQUIREMENTS):
            wanted = local_packages.relocated(wanted, model, lambda path: _copy_source_tree(path, work))
            wanted = lock.with_commits(wanted) if lock else wanted
            target = ["--python", str(folder / "bin/python")]
            resolver = Resolver(uv, wanted, Path(work), target, _INSTALL, extra, (descriptor,), report=report)
            pins = lock.packages if lock else _resolved(resolver, packages)
            report(f"installing {len(pins)} packages")
            resolver.install(pins)
        built = lock or locks.of_environment(folder, packages)
        (folder / locks.FILE).write_text(built.dumps())
        (folder / store.IDENTITY).write_text(store.digest([content, built.dumps()]))

    if lock:
        folder = store.folder_with(minor, store.digest([content, lock.dumps()]))
    else:
        folder = store.folder_for(minor, [content, uses_conda])
        folder = store.folder_for_day(folder, needs.day) if needs.day else folder
    return _environment(folder, minor, install, None, report)


def _resolved(resolver: Resolver, packages: Path) -> list[str]:
    """What conda has installed gets no pin, so that it stays if it meets the requirements."""
    resolver.report("resolving the requirements")
    present = {parse(found.name.partition("-")[0]).name for found in packages.glob("*.*-info")}
    return [line for line in resolver.pins().read_text("utf-8").splitlines() if parse(line).name not in present]


def _copy_source_tree(path: Path, work: str) -> str:
    """A source tree is built where it lies, and that must not be the model's folder."""
    if (path / "pyproject.toml").exists() or (path / "setup.py").exists():
        path = shutil.copytree(path, Path(tempfile.mkdtemp(dir=work), "package"))
    return path.as_uri()


def _site_packages(minor: str) -> str:
    return f"lib/python{minor}/site-packages"


def _make_venv(uv: str, folder: Path, minor: str, descriptor: int, report: phases.Report) -> None:
    report(f"finding Python {minor}")
    base = next(installed_pythons(minor), minor)  # given only a version, uv downloads one
    with failures.with_remedy(failures.NO_PYTHON):
        command = [uv, "venv", "-q", "--no-project", "--python", base, str(folder)]
        run_uv(command, f"find Python {minor}, which the model needs", (descriptor,))


def _environment(folder: Path, minor: str, install: _Install, wheels: Path | None, report: phases.Report) -> str:
    """The interpreter of the environment in `folder`. If there is none yet, `install` makes it."""

    def make(folder: Path, descriptor: int) -> None:
        with failures.with_remedy(failures.NO_UV):
            uv = _find_uv() or _install_uv(wheels, report)
        install(uv, folder, descriptor)
        for lender in _lenders(minor):
            bytecode.borrow(folder / _site_packages(minor), lender, minor)

    return str(store.once(folder, make, "bin/python", report) / "bin/python")


def _lenders(minor: str) -> list[Path]:
    """The packages of the newest environments, and of the client that has started an embedded server."""
    newest = store.finished(f"py{minor}-*")[-LENDERS:]
    named = os.environ.get("MLFLOW_TRITON_BYTECODE_FROM")
    return [folder / _site_packages(minor) for folder in newest] + ([Path(named)] if named else [])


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

    return str(store.once(cache_folder() / "uv", install, "bin/uv") / "bin/uv")
