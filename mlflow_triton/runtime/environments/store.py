"""The folders of built environments: making each once, finding it again, and holding it against `prune`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from datetime import date
from pathlib import Path
from typing import IO, Any, Callable

from .. import phases
from .caches import cache_folder

SHARED_WITHIN_DAYS = 7
COMPLETE = ".complete"
IDENTITY = ".identity"
"""The same on each server that has the same packages, whatever the folder's name is there."""


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]


def root() -> Path:
    return cache_folder() / "environments"


def folder_for(minor: str, content: Any) -> Path:
    return root() / f"py{minor}-{digest([os.uname().machine, content, IDENTITY])}"


def finished(pattern: str) -> list[Path]:
    """The environments whose names match, the oldest first."""
    found = []
    for marker in root().glob(f"{pattern}/{COMPLETE}"):
        with contextlib.suppress(FileNotFoundError):  # it has just been pruned
            found.append((marker.stat().st_mtime, marker.parent))
    return [folder for _, folder in sorted(found)]


def folder_for_day(stem: Path, day: str) -> Path:
    """The environment of this day, or else the first that was built for a day close to it."""
    own = Path(f"{stem}-{day}")
    if (own / COMPLETE).exists():
        return own
    for folder in finished(f"{stem.name}-*"):
        apart = date.fromisoformat(folder.name.removeprefix(f"{stem.name}-")) - date.fromisoformat(day)
        if abs(apart.days) <= SHARED_WITHIN_DAYS:
            return folder
    return own


def folder_with(minor: str, identity: str) -> Path:
    same = (folder for folder in finished(f"py{minor}-*") if identity_of(folder) == identity)
    return next(same, folder_for(minor, identity))


def identity_of(folder: Path) -> str | None:
    """None for an environment that an earlier version has built."""
    try:
        return (folder / IDENTITY).read_text()
    except FileNotFoundError:
        return None


def once(folder: Path, make: Callable[[Path, int], None], program: str, report: phases.Report = phases.ignore) -> Path:
    """Have `make` fill the folder, unless an earlier call has finished and the file `program` is still in it.

    `make` gets the lock's descriptor: an installer that outlives a killed caller must keep the lock.
    """
    import fcntl  # Windows has none, and its clients import this module

    def is_complete() -> bool:
        return (folder / COMPLETE).exists() and (folder / program).exists()

    if is_complete():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report("waiting for another load to build the same environment")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_complete():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                make(folder, lock.fileno())
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / COMPLETE).touch()
    return folder


def held(build: Callable[[], str]) -> tuple[str, IO[bytes]]:
    """The interpreter that `build` gives, and a file. While that is open, `prune` leaves the environment."""
    import fcntl

    while True:
        python = build()
        marker = Path(python).parents[1] / COMPLETE
        try:
            hold = marker.open("rb")
        except FileNotFoundError:  # it was pruned between the build and now
            continue
        fcntl.flock(hold, fcntl.LOCK_SH)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(hold.fileno()), marker.stat()):
                return python, hold
        hold.close()
