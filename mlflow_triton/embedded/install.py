"""A real tritonserver, from NVIDIA's nvidia-pytriton wheel, in an environment of its own."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import uv

from .. import settings
from ..errors import InvalidState
from ..runtime import environments
from ..runtime.environments import interpreters

log = logging.getLogger(__name__)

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
_DESCRIBE = (
    "import json, sys, sysconfig; v = '%d.%d' % sys.version_info[:2];"
    "print(json.dumps([v, [sys.base_prefix + '/lib', sysconfig.get_config_var('LIBDIR')]]))"
)


@dataclass(frozen=True)
class Installation:
    folder: Path

    @property
    def binary(self) -> Path:
        return self.folder / "wheel/pytriton/tritonserver/bin/tritonserver"

    def environment(self) -> dict[str, str]:
        variables = interpreters.child_environment()
        outer = variables.get("LD_LIBRARY_PATH", "")
        libraries = [str(self.folder / "wheel/nvidia_pytriton.libs"), str(self.folder / "libpython"), outer]
        return {
            **variables,
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "MLFLOW_TRITON_OUTER_LIBRARY_PATH": outer,
            # The Python backend finds its environment through PATH, and hangs if bash is not there.
            "PATH": os.pathsep.join([str(self.folder / "venv/bin"), variables.get("PATH") or os.defpath, os.defpath]),
            "MLFLOW_TRITON_CACHE": str(settings.cache()),
            "MLFLOW_TRITON_UV": variables.get("MLFLOW_TRITON_UV", uv.find_uv_bin()),
        }


def check_platform(repository: str, system: str, machine: str, libc: tuple[str, str]) -> None:
    glibc = tuple(int(part) for part in libc[1].split(".")[:2]) if libc[0] == "glibc" else ()
    if system == "linux" and machine in ("x86_64", "aarch64") and glibc >= (2, 35):
        return
    on_s3 = repository.startswith("s3://")
    mount = (
        "-e AWS_ACCESS_KEY_ID -e AWS_SECRET_ACCESS_KEY -e AWS_DEFAULT_REGION"
        if on_s3
        else f"-v {shlex.quote(f'{repository}:/models')}"
    )
    raise InvalidState(
        f"The embedded server needs Linux on x86_64 or aarch64 with glibc 2.35 or later, and this is {system} "
        f"{machine} {' '.join(libc)}. Serve the same repository with:\n"
        f"  docker run --rm --shm-size=1g -p 127.0.0.1:8000-8001:8000-8001 --user $(id -u):$(id -g) {mount} "
        f"{IMAGE} tritonserver --model-repository={shlex.quote(repository) if on_s3 else '/models'} "
        "--model-control-mode=explicit --load-model='*'\n"
        f"Then set TRITON_MODEL_REPO={shlex.quote(repository)} and use the target triton."
    )


def ensure(repository: str) -> Installation:
    """Install on first use."""
    check_platform(repository, sys.platform, platform.machine(), platform.libc_ver())
    own = f"{sys.version_info[0]}.{sys.version_info[1]}"
    key = hashlib.sha256(repr((WHEEL, PACKAGES, own)).encode() + _BACKEND.read_bytes()).hexdigest()[:12]
    try:
        return Installation(environments.once(settings.cache() / "server" / key, _install, "venv/bin/python"))
    except RuntimeError as error:
        raise InvalidState(f"The embedded server could not be installed. {error}") from error


def _shared_library(python: str) -> tuple[str, Path] | None:
    """The interpreter's version and its libpython, which the Python backend links against."""
    minor, folders = json.loads(interpreters.run([python, "-I", "-c", _DESCRIBE], f"start {python}"))
    libraries = (Path(folder, f"libpython{minor}.so.1.0") for folder in folders if folder)
    return next(((minor, library) for library in libraries if minor in PYTHONS and library.exists()), None)


def _find_python() -> tuple[str, str, Path]:
    installed = (python for minor in PYTHONS for python in interpreters.installed_pythons(minor))
    for group in ([os.path.realpath(sys.executable)], installed):
        for python in group:
            if found := _shared_library(python):
                return python, *found
    log.info("Installing Python 3.12 for the server.")
    what = "install Python 3.12. Install a Python 3.10 to 3.12 that has libpython (Debian: libpython3.X)"
    interpreters.run_uv([uv.find_uv_bin(), "python", "install", "--no-bin", "3.12"], what)
    python = interpreters.run_uv(
        [uv.find_uv_bin(), "python", "find", "--system", "--managed-python", "3.12"], what
    ).strip()
    if not (found := _shared_library(python)):
        raise RuntimeError(f"Could not {what}.")
    return python, *found


def _install(folder: Path, lock: int) -> None:
    python, minor, library = _find_python()
    log.info("Installing the Triton server (about 80 MB, once) with Python %s.", minor)
    folder.mkdir()
    pinned = folder / "wheel.txt"
    pinned.write_text(WHEEL)
    install = ["pip", "install", "--python", str(folder / "venv/bin/python")]
    for arguments in (
        ["venv", "-q", "--no-project", "--python", python, str(folder / "venv")],
        [*install, "--compile-bytecode", *PACKAGES],
        [*install, "--no-deps", "--require-hashes", "--target", str(folder / "wheel"), "-r", str(pinned)],
    ):
        # uv draws its progress on our standard error.
        command, variables = [uv.find_uv_bin(), *arguments], interpreters.installer_environment()
        if subprocess.run(command, cwd=interpreters.ROOT, env=variables, stdout=2, pass_fds=[lock]).returncode:
            raise RuntimeError("uv failed, as printed above. Check the network and pip's index settings.")
    server = folder / "wheel/pytriton/tritonserver"
    shutil.copytree(server / "backends", folder / "backends")
    stub = shutil.copy(server / f"python_backend_stubs/{minor}/triton_python_backend_stub", folder / "backends/python")
    for program in (Path(stub), server / "bin/tritonserver"):
        program.chmod(0o755)
    (folder / "backends/onnxruntime").mkdir()
    shutil.copy(_BACKEND, folder / "backends/onnxruntime/model.py")
    # Only this one file: the folder around it can hold libraries that would replace the system's.
    (folder / "libpython").mkdir()
    (folder / "libpython" / library.name).symlink_to(library)
