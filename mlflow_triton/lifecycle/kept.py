"""The kept releases. On S3, a release's weights are kept apart from it, and only while they are not live."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Iterator

from ..errors import NotFound
from ..layouts.weights import weights_at
from ..record import Files, Record, Release
from .target import Target


def outside(weights: list[str], files: Files) -> Files:
    return {path: source for path, source in files.items() if weights_at(path, weights) is None}


def _inside(weights: str, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if weights_at(path, [weights])]


def stamp(target: Target, name: str, release: Release) -> str | None:
    """Of the release's weights, as they are in the model's folder now."""
    if not release.weights:
        return None
    stamps = sorted(each for each in target.repository.stamps(name).items() if weights_at(each[0], release.weights))
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]


def in_place(target: Target, name: str, live: Release | None, release: Release) -> list[str]:
    """Those of its weights that are live already, and that nobody has written to since."""
    shared = [each for each in release.weights if live and each in live.weights]
    return shared if live and shared and live.weights_stamp == stamp(target, name, live) else []


def add(target: Target, name: str, release: Release, files: Files) -> Files:
    """Keep a release that is about to go live. Returns the cheapest sources from which to `put` it."""
    return {**files, **target.repository.archive(name, release.id, outside(release.weights, files))}


def add_candidate(target: Target, record: Record, release: Release, files: Files) -> Files:
    """Its weights replace any of that id, which may have been changed by hand while they were live."""
    for weights in set(release.weights).difference(in_place(target, record.name, record.live, release)):
        target.repository.archive(record.name, weights, {path: files[path] for path in _inside(weights, files)})
    return add(target, record.name, release, files)


def extend(target: Target, name: str, release: Release, files: Files, more: Files) -> None:
    """A folder takes further files, and a tar file must be written anew."""
    add(target, name, release, more if target.repository.shares_disk else {**files, **more})


def retire(target: Target, name: str, leaving: Iterable[str]) -> None:
    """Keep live weights that are about to be replaced."""
    repository = target.repository
    for weights in leaving:
        if not repository.is_archived(name, weights):
            repository.archive_present(name, weights, _inside(weights, repository.files(name)))


@contextlib.contextmanager
def files_of(target: Target, record: Record, release: Release) -> Iterator[Files]:
    repository, name = target.repository, record.name
    with contextlib.ExitStack() as stack:
        files = dict(stack.enter_context(repository.archived(name, release.id)))
        for weights in release.weights:
            if repository.is_archived(name, weights):
                files.update(stack.enter_context(repository.archived(name, weights)))
            elif weights in record.live.weights:
                files.update(stack.enter_context(repository.present(name, _inside(weights, repository.files(name)))))
            else:
                raise NotFound(f"The weights of release {release.id} of {name!r} are gone. Deploy its model again.")
        yield files


def ids(record: Record) -> set[str]:
    """All that the archive may hold while a change is under way."""
    return {each for release in record.kept for each in (release.id, *release.weights)}


def ids_at_rest(record: Record) -> set[str]:
    """A release that was only found in place is archived again by the next change."""
    found = {each.id for each in record.releases if not each.fingerprint}
    candidates = record.running_rollout.candidate.weights if record.running_rollout else []
    return ids(record) - found - set(record.live.weights).difference(candidates)
