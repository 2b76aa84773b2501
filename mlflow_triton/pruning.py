"""Freeing the part of this machine's cache that no kept release uses. Servers may be running meanwhile."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import uv

from . import settings
from .record import Release
from .repositories import Repository, stored
from .runtime.environments import interpreters, store
from .runtime.environments.requirement_files import canonical
from .sources.downloads import IN_USE

log = logging.getLogger(__name__)

UNMARKED_DOWNLOAD_S = 3600
"""conda's folders and those of version 1.0 do not say whether they are in use. They count as such for this long."""
UV_WAIT_S = 5


@dataclasses.dataclass
class Pruned:
    """What was removed, or in a dry run would be."""

    environments: list[str]
    kept_environments: int
    environment_bytes: int
    download_bytes: int
    shared_bytes: int
    """Of the files that stay on the disk, because they also have a link in a cache that is not ours."""

    def describe(self, dry_run: bool) -> str:
        count = len(self.environments)
        return (
            f"{'Would free' if dry_run else 'Freed'} {_size(self.environment_bytes + self.download_bytes)}: "
            f"{_size(self.environment_bytes)} in {count} environment{'' if count == 1 else 's'}, and "
            f"{_size(self.download_bytes)} of downloads. Environments in use: {self.kept_environments}."
        )


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count:,} bytes"


def prune(repositories: Iterable[Repository], dry_run: bool = False) -> Pruned:
    """A record that cannot be read raises, since its releases might use anything."""
    cache = settings.cache()
    releases = [release for each in repositories for record in stored.records(each) for release in record.kept]
    every = [folder for folder in sorted(cache.glob("environments/*")) if folder.is_dir() and not folder.is_symlink()]
    with contextlib.ExitStack() as claims:
        unused = [folder for folder in every if not _is_used(folder, releases) and _claim(folder, claims)]
        staying = [folder for folder in every if folder not in unused]
        sizes = _Sizes()
        environment_bytes = sizes.add(unused)
        for folder in () if dry_run else unused:
            (folder / store.COMPLETE).unlink(missing_ok=True)  # else a kill would leave a half that counts as whole
            shutil.rmtree(folder)
    downloads = [*_abandoned_downloads(cache), *cache.glob("pip-cache/*")]
    download_bytes = sizes.add(downloads)
    for folder in () if dry_run else downloads:
        shutil.rmtree(folder, ignore_errors=True)
    download_bytes += _clean_uv_cache(cache / "uv-cache", staying, sizes, dry_run)
    names = [folder.name for folder in unused]
    return Pruned(names, len(staying), environment_bytes, download_bytes, sizes.shared_bytes(staying))


def _is_used(folder: Path, releases: list[Release]) -> bool:
    identity = store.identity_of(folder)
    if identity or not (folder / store.COMPLETE).exists():
        return identity is not None and any(each.details.get("environment") == identity for each in releases)
    # An earlier version has built it, and its releases do not say which environment is theirs.
    unknown = (each for each in releases if "python" in each.details and "environment" not in each.details)
    built = (each for each in unknown if each.options.get("env", "build") in ("build", "packed"))
    return any(folder.name.startswith(f"py{each.details['python']}-") for each in built)


def _claim(folder: Path, claims: contextlib.ExitStack) -> bool:
    """False if it is being built, or a model is loaded from it. Else neither can start until `claims` closes."""
    import fcntl  # Windows has none, and builds no environment

    files = [Path(f"{folder}.lock"), *folder.glob(store.COMPLETE)]
    with contextlib.ExitStack() as stack:
        try:
            for file in files:
                fcntl.flock(stack.enter_context(file.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        claims.push(stack.pop_all())
    return True


def _abandoned_downloads(cache: Path) -> Iterator[Path]:
    for folder in cache.glob("downloads/*"):
        with contextlib.suppress(filelock.Timeout, OSError):  # it is in use, or has just gone
            if (folder / IN_USE).exists():
                with filelock.FileLock(folder / IN_USE, timeout=0):
                    yield folder
            elif time.time() - max(each.st_mtime for each in (folder.stat(), *_stats(folder))) > UNMARKED_DOWNLOAD_S:
                yield folder


def _clean_uv_cache(cache: Path, environments: list[Path], sizes: _Sizes, dry_run: bool) -> int:
    """uv removes all versions of a package or none. An environment has its own links to the files that it uses."""
    if cache.is_symlink() or os.environ.get("UV_LINK_MODE") == "symlink":
        return 0
    installed = {each.name for folder in environments for each in folder.glob("lib/*/site-packages/*.dist-info")}
    unpacked = {each: canonical(each.name.partition("-")[0]) for each in cache.glob("archive-v*/*/*.dist-info")}
    names = {name for each, name in unpacked.items() if each.name not in installed}
    if not names:
        return 0
    freed = sizes.add(each.parent for each, name in unpacked.items() if name in names)
    freed += sizes.add_last_links(cache.glob("files-v*"))  # newer versions of uv keep one more link to each file
    if not dry_run:
        variables = {**interpreters.child_environment(), "UV_LOCK_TIMEOUT": str(UV_WAIT_S)}
        command = [uv.find_uv_bin(), "cache", "clean", "-q", "--no-config", "--cache-dir", str(cache), "--"]
        try:
            interpreters.run_uv([*command, *sorted(names)], "clean uv's cache", variables=variables)
        except RuntimeError as error:
            log.warning("The downloaded packages stay. A build may be using them. %s", error)
            return 0
    return freed


class _Sizes:
    """A file frees its space only with its last hard link, and uv links each file of an environment to its cache."""

    def __init__(self) -> None:
        self._links_left: dict[tuple[int, int], int] = {}
        self._bytes: dict[tuple[int, int], int] = {}

    def add(self, folders: Iterable[Path]) -> int:
        """The bytes that removing these frees, after those that were added before."""
        freed = 0
        for found in (each for folder in folders for each in _stats(folder)):
            file = (found.st_dev, found.st_ino)
            if file not in self._bytes:
                self._bytes[file] = found.st_size
                self._links_left[file] = found.st_nlink
            self._links_left[file] -= 1
            freed += 0 if self._links_left[file] else found.st_size
        return freed

    def add_last_links(self, folders: Iterable[Path]) -> int:
        """The bytes of the files whose only remaining link is in these folders."""
        inside = {(each.st_dev, each.st_ino) for folder in folders for each in _stats(folder)}
        last = [file for file in inside if self._links_left.get(file) == 1]
        self._links_left.update(dict.fromkeys(last, 0))
        return sum(self._bytes[file] for file in last)

    def shared_bytes(self, staying: list[Path]) -> int:
        left = {file for file, links in self._links_left.items() if links > 0}
        for found in (each for folder in staying if left for each in _stats(folder)):
            left.discard((found.st_dev, found.st_ino))
        return sum(self._bytes[file] for file in left)


def _stats(folder: Path) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                yield os.lstat(os.path.join(parent, name))
