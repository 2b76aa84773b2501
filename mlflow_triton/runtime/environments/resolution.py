"""Choosing a version of each package that a model needs, as of the day on which it was logged."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path

from .. import phases
from .interpreters import installer_environment, run_uv
from .needs import MLFLOW, PYPI, Needs
from .requirement_files import expanded, parse

_PASSED_ON = ("--extra-index-url", "--find-links", "--no-index", "--no-binary", "--only-binary")
_FIRST_DAY_OF_A_TESTED_MLFLOW = "2023-12-15"  # 2.9.2


@dataclass(frozen=True)
class Resolver:
    uv: str
    needs: Needs
    """Its paths are absolute, since uv does not run in the model's folder."""
    work: Path
    """An empty folder."""
    target: list[str]
    """uv's arguments that say which Python and platform the packages are for."""
    what: str
    """What could not be done, if uv fails."""
    extra: Sequence[str] = ()
    """Our own tools, which do not depend on the model's day."""
    keep: tuple[int, ...] = ()
    variables: dict[str, str] = field(default_factory=installer_environment)
    report: phases.Report = field(default=phases.ignore)

    def pins(self, *arguments: str) -> Path:
        """A requirements file with one version of each package."""
        # uv prefers the versions in its output file. MLflow also lets a requirement replace a build dependency.
        pinned = self._write("pinned.txt", [line for line in self.needs.build_dependencies if _is_pinned(line)])
        command = ["compile", "--no-header", "--no-annotate", "-o", str(pinned), *arguments]
        attempts = [*self._date_limits(), []]
        for limits in attempts:
            try:
                self.run(*command, *limits)
                break
            except RuntimeError:
                if not limits:
                    raise
        if limits != attempts[0]:
            self.report(f"not every package can be as of {self.needs.day}")
        return pinned

    def install(self, pins: list[str]) -> None:
        self.run("install", "-c", str(self._write("pins.txt", pins)))

    def run(self, verb: str, *arguments: str) -> str:
        """Run `uv pip compile` or `uv pip install` on the model's requirements."""
        needs = self.needs
        unpinned = [parse(line).name if _is_pinned(line) else line for line in needs.build_dependencies]
        if "--no-index" in needs.options:  # the model brings all that it needs
            unpinned = []
        options = [line for line in needs.options if line.partition(" ")[0] in _PASSED_ON]
        wanted = self._write("requirements.txt", [*options, *needs.packages, *unpinned, *needs.implied(), *self.extra])
        files = ["-r", str(wanted)] if verb == "install" else [str(wanted)]
        files += ["-c", str(self._write("constraints.txt", needs.constraints))]
        command = [self.uv, "pip", verb, "-q", "--no-sources", *files, *self.target, *arguments]
        return run_uv(command, self.what, self.keep, self._variables())

    def _write(self, name: str, lines: list[str]) -> Path:
        (self.work / name).write_text("\n".join(lines), encoding="utf-8")
        return self.work / name

    def _variables(self) -> dict[str, str]:
        """The model's options that uv would not take from a requirements file as pip does."""
        variables = dict(self.variables)
        for url in self.needs.option_values("--index-url"):
            if url.rstrip("/") not in PYPI:  # else a mirror of it still applies
                variables["UV_DEFAULT_INDEX"] = expanded(url)
                variables.pop("UV_INDEX_URL", None)
        if self.needs.option_values("--extra-index-url"):
            variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        if self.needs.option_values("--pre"):
            variables.setdefault("UV_PRERELEASE", "allow")
        hosts = self.needs.option_values("--trusted-host")
        if hosts:
            variables["UV_INSECURE_HOST"] = " ".join([*variables.get("UV_INSECURE_HOST", "").split(), *hosts])
        return variables

    def _date_limits(self) -> Iterator[list[str]]:
        """uv's arguments for leaving out newer versions, the strictest first."""
        needs = self.needs
        day = needs.day
        if day is None or day >= datetime.now(timezone.utc).date().isoformat() or "UV_EXCLUDE_NEWER" in os.environ:
            return
        end = f"{day}T23:59:59Z"
        named = [parse(line) for line in [*needs.packages, *needs.constraints, *needs.build_dependencies]]
        has_times = self._has_upload_times()
        exempt = {each.name for each in named if each.pin} | {name for name in has_times if not has_times[name]}
        if self.extra:  # today's tools need today's dependencies
            exempt |= has_times.keys() - replace(self, extra=())._has_upload_times().keys()
        mlflow = needs.mlflow()
        if day >= _FIRST_DAY_OF_A_TESTED_MLFLOW or (mlflow and mlflow.pin):
            yield [f"--exclude-newer={end}", *(f"--exclude-newer-package={name}=false" for name in sorted(exempt))]
        # A pin that is newer than the day can need other packages that are newer too.
        if limited := {parse(line).name for line in needs.packages} - exempt - {"", *MLFLOW}:
            yield [f"--exclude-newer-package={name}={end}" for name in sorted(limited)]

    def _has_upload_times(self) -> dict[str, bool]:
        """For each package, whether its index gives them. Under a date limit, uv passes over one that does not."""
        try:
            lock = self.run("compile", "--format=pylock.toml")
        except RuntimeError:
            return {}  # the last attempt reports why
        packages = re.findall(r'^\[\[packages\]\]\nname = "(.+)"\n((?:.+\n)*)', lock, re.MULTILINE)
        return {name: "upload-time = " in files for name, files in packages}


def _is_pinned(line: str) -> bool:
    requirement = parse(line)
    return bool(requirement.pin and not requirement.location and not requirement.marker)
