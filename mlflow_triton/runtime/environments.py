"""The Python environment of a model: built once for each set of requirements, and kept."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from .interpreters import installed_pythons, run

MAX_INCLUDE_DEPTH = 16


def python_for(release: str, manifest: dict[str, Any]) -> str:
    """The interpreter that runs this release's worker."""
    if manifest["env"] not in ("build", "packed"):
        python = shutil.which(os.path.expanduser(manifest["env"]))
        if python is None:
            raise RuntimeError(f"env={manifest['env']} is not a Python on the server. Use its path there.")
        return python
    wheels = Path(release, "wheels") if manifest["env"] == "packed" else None
    return build(Path(release, "model"), manifest["python"], wheels)


def build(model: Path, minor: str, wheels: Path | None = None, extra: tuple[str, ...] = ()) -> str:
    """The interpreter of an environment with the model's requirements, and `extra` beside them."""
    if wheels:
        packages = sorted(str(wheel) for wheel in wheels.glob("*.whl"))
        arguments = ["--offline", "--no-index", "--no-deps", *packages]
        content = [_file_identity(Path(wheel)) for wheel in packages]
    else:
        lines = list(requirement_lines(str(model), constraints=True))
        arguments = ["-r", "requirements.txt", *needed_beside(lines), *extra]
        content = [*sorted(_line_identity(model, line) for line in lines), *extra]
    key = hashlib.sha256("\n".join([minor, os.uname().machine, *content]).encode()).hexdigest()[:20]

    def install(folder: Path, lock: int) -> None:
        uv = _uv(wheels)
        python = next(installed_pythons(minor), minor)  # failing that, uv downloads one
        what = f"find Python {minor}, which the model needs. Install it on the server, or set env=<a Python>"
        run([uv, "venv", "-q", "--no-project", "--python", python, str(folder)], what, keep=(lock,))
        command = [uv, "pip", "install", "-q", "--python", str(folder / "bin/python"), *arguments]
        run(command, "install the model's requirements", cwd=model, keep=(lock,))

    return str(once(cache_folder() / "environments" / f"py{minor}-{key}", install, "bin/python") / "bin/python")


def needed_beside(lines: list[str]) -> list[str]:
    """What the worker imports, and what MLflow 2 needs but does not say."""
    mlflow = [line for line in lines if line.lower().startswith("mlflow")]
    needed = ["numpy", "pandas"] if mlflow else ["numpy", "pandas", "mlflow"]
    return [*needed, "sqlalchemy<2.1"] if any(line.startswith("mlflow==2.") for line in mlflow) else needed


def requirement_lines(
    folder: str, file: str = "requirements.txt", constraints: bool = False, depth: int = 0
) -> Iterator[str]:
    if depth > MAX_INCLUDE_DEPTH:
        raise RuntimeError(f"The model's requirements include each other over {MAX_INCLUDE_DEPTH} deep.")
    for raw in Path(folder, file).read_text(encoding="utf-8-sig").splitlines():
        line = f" {raw}".partition(" #")[0].strip()
        flag, _, included = line.partition(" ")
        if flag in ("-r", "-c") and Path(folder, included.strip()).is_file():
            if flag == "-r" or constraints:
                nested = requirement_lines(folder, included.strip(), constraints, depth + 1)
                yield from (each if flag == "-r" else f"-c {each}" for each in nested)
        elif line:
            yield line


def _line_identity(model: Path, line: str) -> str:
    return _file_identity(model / line) if os.path.isfile(model / line) else line


def _file_identity(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    return f"{path.name} {digest.hexdigest()}"


def cache_folder() -> Path:
    if os.environ.get("MLFLOW_TRITON_CACHE"):
        return Path(os.environ["MLFLOW_TRITON_CACHE"]).expanduser().absolute()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mlflow-triton")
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


def once(folder: Path, make: Callable[[Path, int], None], proof: str) -> Path:
    """Have `make` fill the folder, unless an earlier call finished and `proof` is still in it.

    `make` gets the lock's descriptor: an installer that outlives a killed caller must keep the lock.
    """
    import fcntl

    marker = folder / ".complete"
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
    found = shutil.which(os.environ.get("MLFLOW_TRITON_UV") or "uv") or shutil.which(beside)
    if found:
        return found

    def install(folder: Path, lock: int) -> None:
        pip = shutil.which("pip3") or shutil.which("pip")
        if pip is None:
            raise RuntimeError("The server has neither uv nor pip. Install one, or set env=<a Python>.")
        source = ["--no-index", "--find-links", str(wheels / "installer")] if wheels else []
        run([pip, "install", "-q", "--target", str(folder), *source, "uv"], "install uv", keep=(lock,))

    return str(once(cache_folder() / "uv", install, "bin/uv") / "bin/uv")
