"""`env=packed`: the wheels of a model's requirements, for a server with no network."""

from __future__ import annotations

import logging
import platform
import sys
import tempfile
from pathlib import Path

import uv

from ..errors import InvalidInput
from ..runtime import environments, interpreters
from ..sources import Source, walk

log = logging.getLogger(__name__)
_GLIBC_MINOR = 35  # NVIDIA's containers and the embedded server have at least glibc 2.35


def collect(source: Source, minor: str) -> dict[str, Path]:
    """Resolve for the server's Linux and Python, whatever this machine runs, and download."""
    log.info("Downloading the wheels of the model's requirements for Python %s.", minor)
    machine = "aarch64" if (sys.platform, platform.machine()) == ("linux", "aarch64") else "x86_64"
    work = Path(tempfile.mkdtemp(dir=source.scratch))
    beside, pinned, folder = work / "beside.txt", work / "pinned.txt", work / "wheels"
    beside.write_text("\n".join(environments.needed_beside(list(environments.requirement_lines(str(source.path))))))
    resolve = [uv.find_uv_bin(), "pip", "compile", "-q", "requirements.txt", str(beside), "-o", str(pinned)]
    resolve += [
        "--python",
        sys.executable,
        "--python-version",
        minor,
        "--emit-index-url",
        "--emit-find-links",
    ]
    resolve += ["--python-platform", f"{machine}-manylinux_2_{_GLIBC_MINOR}", "--only-binary", ":all:"]
    tags = [f"manylinux_2_{n}" for n in range(_GLIBC_MINOR, 4, -1)] + [
        "manylinux2014",
        "manylinux2010",
        "linux",
    ]
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:"]
    download += ["--python-version", minor, *(f"--platform={tag}_{machine}" for tag in tags)]
    try:
        interpreters.run(resolve, "resolve the model's requirements to wheels", cwd=source.path)
        interpreters.run([*download, "-d", str(folder), "-r", str(pinned)], "download the wheels", cwd=source.path)
        interpreters.run([*download, "-d", str(folder / "installer"), "uv"], "download uv")
    except RuntimeError as error:
        raise InvalidInput(f"{error}\nenv=packed needs a wheel for every requirement.") from error
    return walk(folder.resolve())
