"""The exact packages of an environment. The first replica finds them, and a release keeps them for all others."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import re
from pathlib import Path
from urllib.parse import parse_qs

from .needs import Needs
from .requirement_files import canonical, expanded, parse

FORMAT = 1
FILE = "environment.lock"
"""Its name in a release, and in the environment itself."""
_GIT_URL = re.compile(r"(?P<repository>(?:git\+)?\w+://[^/]*(?P<path>/[^@#]*))(?:@[^#]*)?(?P<fragment>#.*|)")


@dataclasses.dataclass(frozen=True)
class Lock:
    """It names no index and no host, since their addresses can hold secrets."""

    packages: list[str]
    """NAME==VERSION, for each package that comes from an index."""
    commits: dict[str, str]
    """By the path of each Git repository, and the package's folder in it."""
    conda: list[str]
    """NAME=VERSION=BUILD. It is empty unless conda has made the environment."""

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1, sort_keys=True)

    def with_commits(self, needs: Needs) -> Needs:
        """The same needs, in which no branch or tag can move."""

        def fixed(line: str) -> str:
            location = parse(line).location
            url = _GIT_URL.fullmatch(location) if location.startswith("git+") else None
            if url is None:
                return line
            (folder, *_) = parse_qs(url["fragment"][1:]).get("subdirectory", [""])
            commit = self.commits.get(_key(expanded(url["path"]), folder))
            return line.replace(location, f"{url['repository']}@{commit}{url['fragment']}") if commit else line

        return dataclasses.replace(needs, packages=[fixed(line) for line in needs.packages])


def read(folder: Path) -> Lock | None:
    try:
        fields = json.loads((folder / FILE).read_bytes())
        if fields.pop("format") != FORMAT:
            raise ValueError(f"it is not in format {FORMAT}")
        return Lock(**fields)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise RuntimeError(f"The release's {FILE} cannot be read: {error}. Deploy the model again.") from error


def of_environment(folder: Path, site_packages: Path) -> Lock:
    packages, commits = [], {}
    for each in importlib.metadata.distributions(path=[str(site_packages)]):
        origin = json.loads(each.read_text("direct_url.json") or "{}")
        if (each.read_text("INSTALLER") or "").strip() != "uv":
            continue
        if not origin:
            packages.append(f"{canonical(each.metadata['Name'])}=={each.version}")
        elif "vcs_info" in origin and (url := _GIT_URL.fullmatch(origin["url"])):
            commits[_key(url["path"], origin.get("subdirectory", ""))] = origin["vcs_info"]["commit_id"]
    conda = ["=".join(file.stem.rsplit("-", 2)) for file in folder.glob("conda-meta/*.json")]
    return Lock(sorted(packages), commits, sorted(conda))


def _key(path: str, folder: str) -> str:
    return f"{path.strip('/').removesuffix('.git')}#{folder.strip('/')}"
