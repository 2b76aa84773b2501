"""Choosing a version of each package that a model needs, as of the day on which it was logged."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path

from .interpreters import installer_environment, run_uv
from .needs import MLFLOW, Needs
from .requirement_files import expanded, parse

_PYPI = ("https://pypi.org/simple", "https://pypi.python.org/simple")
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
    """What has failed, if uv fails."""
    extra: Sequence[str] = ()
    """Our own tools, which do not depend on the model's day."""
    keep: tuple[int, ...] = ()
    variables: dict[str, str] = field(default_factory=installer_environment)

    def pins(self, *arguments: str) -> Path:
        """A requirements file with one version of each package."""
        pinned = self.work / "pinned.txt"
        compile_ = ["compile", "--no-header", "--no-annotate", "-o", str(pinned), *arguments]
        # uv prefers the versions in its output file. MLflow also lets a requirement replace a build dependency.
        pinned.write_text("\n".join(filter(_is_pinned, self.needs.build_dependencies)), encoding="utf-8")
        for limits in self._date_limits():
            try:
                self.run(*compile_, *limits)
                return pinned
            except RuntimeError:
                print(f"mlflow-triton: not every package can be as of {self.needs.day}", file=sys.stderr, flush=True)
        self.run(*compile_)
        return pinned

    def run(self, verb: str, *arguments: str) -> str:
        """Run `uv pip compile` or `uv pip install` on the model's requirements."""
        needs = self.needs
        unpinned = [parse(line).name if _is_pinned(line) else line for line in needs.build_dependencies]
        if "--no-index" in needs.options:  # the model brings all that it needs
            unpinned = []
        options = [line for line in needs.options if line.partition(" ")[0] in _PASSED_ON]
        requirements, constraints = self.work / "requirements.txt", self.work / "constraints.txt"
        requirements.write_text(
            "\n".join([*options, *needs.packages, *unpinned, *needs.beside(), *self.extra]), "utf-8"
        )
        constraints.write_text("\n".join(needs.constraints), "utf-8")
        files = ["-c", str(constraints), *(["-r"] if verb == "install" else []), str(requirements)]
        command = [self.uv, "pip", verb, "-q", "--no-sources", *files, *self.target, *arguments]
        return run_uv(command, self.what, self.keep, self._variables())

    def _variables(self) -> dict[str, str]:
        """The model's options that uv would not take from a requirements file as pip does."""
        needs, variables = self.needs, dict(self.variables)
        for url in needs.values("--index-url"):
            if url.rstrip("/") not in _PYPI:  # else a mirror of it still applies
                variables["UV_DEFAULT_INDEX"] = expanded(url)
                variables.pop("UV_INDEX_URL", None)
        if needs.values("--extra-index-url"):
            variables.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        if needs.values("--pre"):
            variables.setdefault("UV_PRERELEASE", "allow")
        if hosts := needs.values("--trusted-host"):
            variables["UV_INSECURE_HOST"] = " ".join([*variables.get("UV_INSECURE_HOST", "").split(), *hosts])
        return variables

    def _date_limits(self) -> Iterator[list[str]]:
        """uv's arguments for leaving out newer versions, the strictest first."""
        needs, day = self.needs, self.needs.day
        if day is None or day >= datetime.now(timezone.utc).date().isoformat() or "UV_EXCLUDE_NEWER" in os.environ:
            return
        end = f"{day}T23:59:59Z"
        named = [parse(line) for line in [*needs.packages, *needs.constraints, *needs.build_dependencies]]
        dated = self._has_upload_times()
        free = {each.name for each in named if each.pin} | {name for name in dated if not dated[name]}
        if self.extra:  # today's tools need today's dependencies
            free |= dated.keys() - replace(self, extra=())._has_upload_times().keys()
        mlflow = needs.mlflow()
        if day >= _FIRST_DAY_OF_A_TESTED_MLFLOW or (mlflow and mlflow.pin):
            yield [f"--exclude-newer={end}", *(f"--exclude-newer-package={name}=false" for name in sorted(free))]
        # A pin that is newer than the day can need other packages that are newer too.
        if limited := {parse(line).name for line in needs.packages} - free - {"", *MLFLOW}:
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
