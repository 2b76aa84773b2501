"""A real tritonserver, from NVIDIA's nvidia-pytriton wheel, in an environment of its own."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import platform
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import uv

from .. import progress, settings
from ..errors import InvalidState
from ..repositories.schemes import scheme_of
from ..runtime import environments
from ..runtime.environments import failures, interpreters

WHEEL = (
    "nvidia-pytriton==0.7.0"
    " --hash=sha256:21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df"  # x86_64
    " --hash=sha256:f99e07ee56fe065337453956afba17d2673e02ec6a632c3de26ce6e7b32a0898"  # aarch64
)
# Under NumPy 2 the Python backend returns empty outputs, and NumPy 1 ends at Python 3.12.
PACKAGES = ("numpy<2", "onnxruntime")
PYTHONS = ("3.12", "3.11", "3.10")
IMAGE = "nvcr.io/nvidia/tritonserver:26.07-py3"
_BACKEND = Path(__file__).with_name("onnxruntime_backend.py")
_CHECK_INDEX = "Check the network and pip's index settings."
_GET_PYTHON = "Install a Python 3.10 to 3.12 that has libpython (Debian: libpython3.X)."
_DESCRIBE = (
    "import json, sys, sysconfig; v = '%d.%d' % sys.version_info[:2];"
    "print(json.dumps([v, [sys.base_prefix + '/lib', sysconfig.get_config_var('LIBDIR')]]))"
)


@dataclass(frozen=True)
class _Python:
    program: str
    minor: str
    library: Path
    """Its libpython, which the Python backend links against."""


@dataclass(frozen=True)
class Installation:
    folder: Path

    @property
    def binary(self) -> Path:
        return self.folder / "wheel/pytriton/tritonserver/bin/tritonserver"

    def environment(self) -> dict[str, str]:
        variables = settings.without_defaults(interpreters.child_environment())
        outer = variables.get("LD_LIBRARY_PATH", "")
        libraries = [str(self.folder / "wheel/nvidia_pytriton.libs"), str(self.folder / "libpython"), outer]
        return {
            **variables,
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "MLFLOW_TRITON_OUTER_LIBRARY_PATH": outer,
            # The Python backend finds its environment through PATH, and hangs if bash is not there.
            "PATH": os.pathsep.join([str(self.folder / "venv/bin"), variables.get("PATH") or os.defpath, os.defpath]),
            "MLFLOW_TRITON_BYTECODE_FROM": variables.get("MLFLOW_TRITON_BYTECODE_FROM", sysconfig.get_path("purelib")),
            "MLFLOW_TRITON_CACHE": str(settings.cache()),
            "MLFLOW_TRITON_UV": variables.get("MLFLOW_TRITON_UV", uv.find_uv_bin()),
        }


def check_platform(repository: str, system: str, machine: str, libc: tuple[str, str]) -> None:
    glibc = tuple(int(part) for part in libc[1].split(".")[:2]) if libc[0] == "glibc" else ()
    if system == "linux" and machine in ("x86_64", "aarch64") and glibc >= (2, 35):
        return
    variables = scheme_of(repository).server_variables
    if variables:
        access = " ".join(f"-e {variable}" for variable in variables)
        address = shlex.quote(repository)
    else:
        access = f"-v {shlex.quote(f'{repository}:/models')}"
        address = "/models"
    raise InvalidState(
        f"The embedded server needs Linux on x86_64 or aarch64 with glibc 2.35 or later, and this is {system} "
        f"{machine} {' '.join(libc)}. Serve the same repository with:\n"
        f"  docker run --rm --shm-size=1g -p 127.0.0.1:8000-8001:8000-8001 --user $(id -u):$(id -g) {access} "
        f"{IMAGE} tritonserver --model-repository={address} "
        "--model-control-mode=explicit --load-model='*'\n"
        f"Then set TRITON_MODEL_REPO={shlex.quote(repository)} and use the target triton."
    )


def ensure(repository: str) -> Installation:
    """Install on first use."""
    check_platform(repository, sys.platform, platform.machine(), platform.libc_ver())
    own = f"{sys.version_info[0]}.{sys.version_info[1]}"
    key = hashlib.sha256(repr((WHEEL, PACKAGES, own)).encode() + _BACKEND.read_bytes()).hexdigest()[:12]
    phases = ["waiting for another process to finish it"]
    install = functools.partial(_install, report=phases.append)
    try:
        with progress.step("Installing the Triton server (about 80 MB, once)", lambda: phases[-1]):
            return Installation(environments.once(settings.cache() / "server" / key, install, "venv/bin/python"))
    except RuntimeError as error:
        raise InvalidState(f"The embedded server could not be installed. {error}") from error


def _uv(what: str, remedy: str, *arguments: str | Path, keep: tuple[int, ...] = ()) -> str:
    with failures.with_remedy(remedy):
        return interpreters.run_uv([uv.find_uv_bin(), *map(str, arguments)], what, keep)


def _candidate_pythons(report: Callable[[str], None]) -> Iterator[str]:
    """Ours, then those that are installed, and only then a download."""
    yield os.path.realpath(sys.executable)
    for minor in PYTHONS:
        yield from interpreters.installed_pythons(minor)
    report("fetching Python 3.12")
    _uv("install Python 3.12", _GET_PYTHON, "python", "install", "--no-bin", "3.12")
    yield _uv("find Python 3.12", _GET_PYTHON, "python", "find", "--system", "--managed-python", "3.12").strip()


def _find_python(report: Callable[[str], None]) -> _Python:
    for program in _candidate_pythons(report):
        minor, folders = json.loads(interpreters.run([program, "-I", "-c", _DESCRIBE], f"start {program}"))
        for folder in filter(None, folders):
            library = Path(folder, f"libpython{minor}.so.1.0")
            if minor in PYTHONS and library.exists():
                return _Python(program, minor, library)
    raise RuntimeError(_GET_PYTHON)


def _install(folder: Path, lock: int, report: Callable[[str], None]) -> None:
    report("looking for a Python (step 1 of 3)")
    python = _find_python(report)
    folder.mkdir()
    venv = folder / "venv"
    _uv("create an environment", _GET_PYTHON, "venv", "--no-project", "--python", python.program, venv, keep=(lock,))
    install = ["pip", "install", "--python", str(venv / "bin/python")]

    report("installing NumPy and onnxruntime (step 2 of 3)")
    _uv("install NumPy and onnxruntime", _CHECK_INDEX, *install, "--compile-bytecode", *PACKAGES, keep=(lock,))

    report("downloading Triton (step 3 of 3)")
    (folder / "wheel.txt").write_text(WHEEL)
    install += ["--no-deps", "--require-hashes", "--target", str(folder / "wheel")]
    _uv("download Triton", _CHECK_INDEX, *install, "-r", folder / "wheel.txt", keep=(lock,))
    _add_backends(folder, python)


def _add_backends(folder: Path, python: _Python) -> None:
    server = folder / "wheel/pytriton/tritonserver"
    shutil.copytree(server / "backends", folder / "backends")
    stub = folder / "backends/python/triton_python_backend_stub"
    shutil.copy(server / "python_backend_stubs" / python.minor / stub.name, stub)
    for program in (stub, server / "bin/tritonserver"):
        program.chmod(0o755)
    (folder / "backends/onnxruntime").mkdir()
    shutil.copy(_BACKEND, folder / "backends/onnxruntime/model.py")
    # Only this one file: the folder around it can hold libraries that would replace the system's.
    (folder / "libpython").mkdir()
    (folder / "libpython" / python.library.name).symlink_to(python.library)
