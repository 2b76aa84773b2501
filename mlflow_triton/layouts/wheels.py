"""`env=packed`: the wheels of a model's requirements, for a server with no network.

A model can choose this option itself, so nothing here may run its code or hand it this machine's variables.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import uv
from packaging.markers import Marker
from packaging.requirements import Requirement

from .. import progress
from ..errors import InvalidInput
from ..runtime.environments import interpreters, local_packages
from ..runtime.environments.needs import Needs
from ..runtime.environments.requirement_files import SOURCES, expanded, file_name, parse, without_hashes
from ..runtime.environments.resolution import Resolver
from ..runtime.redaction import redact
from ..sources import Source, walk
from ..transports.protocol import ControlTransport

log = logging.getLogger(__name__)

_GLIBC_MINOR = 35  # NVIDIA's containers and the embedded server have at least glibc 2.35
_TAGS = (*(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)), "manylinux2014", "manylinux2010", "linux")
_OWN_INDEXES = ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_INDEX", "UV_FIND_LINKS")
_FOR_UV = re.compile(
    r"UV_(?!PUBLISH).*|(XDG|SSL|LC)_(?!.*(PASSWORD|TOKEN)).*|.*_PROXY|(DY)?LD_LIBRARY_PATH|NETRC|PATH|HOME|LANG"
    r"|TMPDIR|TE?MP|SYSTEM(ROOT|DRIVE)|USERPROFILE|(LOCAL)?APPDATA",
    re.IGNORECASE,
)


def guess_architecture(server: ControlTransport | None) -> str:
    """Triton does not tell its processor. A server that is given the wrong wheels says so."""
    return architecture_for(server.address.host if server else "localhost", sys.platform, platform.machine())


def architecture_for(host: str, system: str, machine: str) -> str:
    """A container on this machine has its processor. A laptop's says nothing about a server elsewhere."""
    is_like_this_machine = system == "linux" or host in ("localhost", "127.0.0.1", "::1")
    return "aarch64" if is_like_this_machine and machine.lower() in ("aarch64", "arm64") else "x86_64"


def collect(source: Source, needs: Needs, minor: str, architecture: str) -> dict[str, Path]:
    """Resolve for the server's Linux and Python, whatever this machine runs, and download. Returns the wheels."""
    work = Path(tempfile.mkdtemp(dir=source.scratch))
    own_folder = work / "own"  # for the wheels that the model names by path or URL
    own_folder.mkdir()
    folder = work / "wheels"
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:"]
    download += ["--python-version", minor, *(f"--platform={tag}_{architecture}" for tag in _TAGS)]
    target = ["--python", sys.executable, "--python-version", minor, "--only-binary", ":all:"]
    target += ["--python-platform", f"{architecture}-manylinux_2_{_GLIBC_MINOR}"]
    try:
        with progress.step(f"Resolving the model's requirements for Python {minor} on {architecture}"):
            needs = local_packages.relocated(needs, source.path, Path.as_uri)
            needs = _without_locations(needs, _markers(minor, architecture), own_folder, download)
            pins = _resolve(needs, work, target)
        # An index may have another wheel with the name and version of one that the model names.
        own = {parse(wheel.name).name: wheel for wheel in own_folder.iterdir()}
        options = [line for line in needs.options if line.startswith(("--trusted-host", "--no-index"))]
        wanted = work / "wanted.txt"
        wanted.write_text("\n".join([*(line for line in pins if parse(line).name not in own), *options]), "utf-8")
        with progress.step(f"Downloading the wheels of the model's requirements for Python {minor} on {architecture}"):
            interpreters.run_pip([*download, "-d", str(folder), "-r", str(wanted)], "download the wheels")
            interpreters.run_pip([*download, "-d", str(folder / "installer"), "uv"], "download uv")
    except RuntimeError as error:
        raise InvalidInput(f"{error}\nenv=packed needs a wheel for every requirement.") from error
    resolved = {parse(line).name for line in pins}
    return {**walk(folder.resolve()), **{wheel.name: wheel for name, wheel in own.items() if name in resolved}}


def _resolve(needs: Needs, work: Path, target: list[str]) -> list[str]:
    """uv expands ${VARIABLE} in a wheel's dependencies too, and prints the result. So it gets only its own."""
    variables = {name: text for name, text in interpreters.installer_environment().items() if _FOR_UV.fullmatch(name)}
    what = "resolve the model's requirements to wheels"
    resolver = Resolver(
        uv.find_uv_bin(), needs, work, target, what, variables=variables, report=lambda text: log.warning("%s", text)
    )
    return resolver.pins("--emit-index-url", "--emit-find-links").read_text(encoding="utf-8").splitlines()


def _markers(minor: str, architecture: str) -> dict[str, str]:
    linux = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": architecture}
    return {**linux, "python_version": minor, "python_full_version": f"{minor}.0"}


def _without_locations(needs: Needs, markers: dict[str, str], own_folder: Path, download: list[str]) -> Needs:
    """The same needs with no path or URL of a package. The wheels that had one are put into `own_folder`.

    uv follows the URLs in the dependencies of a wheel that it is given by path, but not of one that it finds.
    """

    def by_name(line: str) -> str:
        found = parse(line)
        if "${" in line:
            raise _refusal(line, "reads a variable of this machine")
        if found.location:
            _fetch(line, found.location, own_folder, download)
            line = f"{found.name}{found.extras}=={found.pin}"
        return str(Requirement(without_hashes(line)))

    def for_server(lines: list[str]) -> list[str]:
        kept = []
        for line in lines:
            try:
                marker = parse(line).marker
                if not marker or Marker(marker).evaluate(markers):
                    kept.append(by_name(line))
            except ValueError as error:
                raise _refusal(line, "is not a requirement") from error
        return kept

    options = [_checked_option(line) for line in needs.options if not _is_own_index(line)]
    return dataclasses.replace(
        needs,
        options=[*options, f"--find-links {own_folder.as_uri()}"],
        packages=for_server(needs.packages),
        constraints=for_server(needs.constraints),
        build_dependencies=for_server(needs.build_dependencies),
    )


def _fetch(line: str, location: str, own_folder: Path, download: list[str]) -> None:
    url = urlsplit(location)
    path = url2pathname(url.path) if url.scheme else location
    if not (parse(line).pin and path.endswith(".whl")) or url.scheme not in ("", "file", "http", "https"):
        raise _refusal(line, "is not a wheel, and building it would run its code on this machine")
    if url.scheme in ("http", "https"):
        interpreters.run_pip([*download, "-d", str(own_folder), location], "download a wheel")
    elif os.path.isfile(path):
        shutil.copyfile(path, own_folder / file_name(location))
    else:
        raise _refusal(line, "is not a file")


def _is_own_index(line: str) -> bool:
    """Whether the line uses variables, and with them names an index that this machine is set up for anyway."""
    flag, _, value = line.partition(" ")
    variables = interpreters.installer_environment()
    own = {url.rstrip("/") for name in _OWN_INDEXES for url in variables.get(name, "").split()}
    return flag in SOURCES and "${" in value and expanded(value).rstrip("/") in own


def _checked_option(line: str) -> str:
    flag, _, value = line.partition(" ")
    if "${" in value:
        raise _refusal(line, "reads a variable of this machine. Name that index in PIP_EXTRA_INDEX_URL to allow it")
    if flag == "--no-binary" and value != ":none:":
        raise _refusal(line, "asks for a build from source")
    if flag in SOURCES and os.path.isabs(value):
        return f"{flag} {Path(value).as_uri()}"
    if re.search(r"[\s\\'\"]", value):
        raise _refusal(line, "has a value that an installer would read as several")
    return "" if flag == "--only-binary" else line  # `:none:` would undo ours


def _refusal(line: str, reason: str) -> InvalidInput:
    return InvalidInput(f"env=packed cannot take the model's {redact(line)!r}: it {reason}. Or set env=build.")
