"""The lines of a model's requirements files, as pip reads them.

Installers never see these files. They get a new one, written from the lines that are read here.
"""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

MAX_FILE_BYTES = 4 << 20
MAX_INCLUDE_DEPTH = 16
MAX_LINE_CHARS = 65536

INCLUDES = ("--requirement", "--constraint")
SOURCES = ("--index-url", "--extra-index-url", "--find-links")
SWITCHES = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")
OPTIONS = (*SOURCES, *SWITCHES, "--trusted-host", "--no-binary", "--only-binary", "--use-feature")
CONSTRAINT = "-c"
"""Stands before each requirement that comes from a constraints file."""

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_NAME = r"[A-Za-z0-9][\w.-]*"
_EXTRAS = r"\[[\w\s,.-]*\]"
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True)
class Requirement:
    name: str = ""
    """In its canonical form. A source tree or an archive may have none."""
    pin: str = ""
    """The version, if only one will do."""
    location: str = ""
    """The path or URL, if it does not come from an index."""
    extras: str = ""
    marker: str = ""


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def without_hashes(line: str) -> str:
    return line.partition(" --hash=")[0]


def parse(line: str) -> Requirement:
    text, _, marker = (part.strip() for part in without_hashes(line).partition(";"))
    if named := re.fullmatch(rf"({_NAME})\s*({_EXTRAS})?\s*@\s*(.+)", text):
        name, extras, location = named.groups("")
    elif "/" in text or text.startswith(".") or text.partition("[")[0].endswith(_ARCHIVES):
        location = re.sub(rf"{_EXTRAS}$", "", text)
        name = ""
        extras = text.removeprefix(location)
    elif plain := re.match(rf"({_NAME})\s*({_EXTRAS})?\s*(?:===?\s*([\w.!+-]+)$)?", text):
        name, extras, pin = plain.groups("")
        return Requirement(canonical(name), pin, "", extras, marker)
    else:
        return Requirement()
    wheel = re.fullmatch(r"([\w.]+)-([^-]+)-.+\.whl", file_name(location))
    if wheel:
        return Requirement(canonical(wheel[1]), wheel[2], location, extras, marker)
    return Requirement(canonical(name), "", location, extras, marker)


def file_name(location: str) -> str:
    return os.path.basename(unquote(re.split(r"[?#]", location)[0]))


def expanded(text: str) -> str:
    """With the value of each ${VARIABLE} that is set. pip knows no other form."""
    return re.sub(r"\$\{([A-Z0-9_]+)\}", lambda found: os.environ.get(found[1], found[0]), text)


def inside(model: Path, path: str | Path) -> Path | None:
    """A path that the model names, unless it leads out of the model."""
    found = Path(os.path.realpath(model / path))
    return found if found.is_relative_to(os.path.realpath(model)) else None


def read_text(file: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    if file.stat().st_size > max_bytes:
        raise RuntimeError(f"The model's {file.name} is larger than {max_bytes >> 20} MB.")
    content = file.read_bytes()
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # `pip freeze >` in PowerShell
    return content.decode("utf-16" if utf16 else "utf-8-sig", "replace")


def flatten(model: Path, text: str) -> Iterator[str]:
    """One requirement or one long option in each line, with the included files of the model read in."""
    seen = set()

    def visit(text: str, folder: Path, constraints: bool, depth: int) -> Iterator[str]:
        if depth > MAX_INCLUDE_DEPTH:
            raise RuntimeError(f"The model's requirements include each other over {MAX_INCLUDE_DEPTH} deep.")
        for line in _lines(text):
            flag, _, value = line.partition(" ")
            file = inside(model, folder / value) if flag in INCLUDES else None
            if file is None or not os.path.isfile(file):
                yield f"{CONSTRAINT} {line}" if constraints and not line.startswith("-") else line
            elif (flag, file) not in seen:
                seen.add((flag, file))
                yield from visit(read_text(file), file.parent, flag == "--constraint", depth + 1)

    return visit(text, Path(), False, 0)


def _lines(text: str) -> Iterator[str]:
    uncommented = (re.split(r"(?:^|\s)#", line)[0].strip() for line in text.replace("\0", "").splitlines())
    for line in re.sub(r"\\(\n|$)", " ", "\n".join(uncommented)).splitlines():
        if len(line) > MAX_LINE_CHARS:
            raise RuntimeError(f"A line of the model's requirements is longer than {MAX_LINE_CHARS:,} characters.")
        requirement, *rest = re.split(r"(?:^|\s)(?=-)", line, maxsplit=1)
        hashes = ""
        for flag, value in _options("".join(rest)):
            if flag == "--hash":
                hashes += f" --hash={value}"
            elif flag == "--editable":  # an environment outlives the release that it was built for
                requirement = value
            else:
                yield f"{flag} {value}".strip()
        if requirement.strip():
            yield requirement.strip() + hashes


def _options(text: str) -> Iterator[tuple[str, str]]:
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise RuntimeError(f"An option in the model's requirements cannot be read: {error}.") from None
    for word in words:
        if word[:2] in _SHORT:
            word = _SHORT[word[:2]] + "=" + word[2:].removeprefix("=")
        if not word.startswith("-"):
            raise RuntimeError("An option in the model's requirements has more than one value. Quote its path.")
        flag, _, value = word.partition("=")
        yield flag, "" if flag in SWITCHES else value or next(words, "")
