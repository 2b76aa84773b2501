"""The order of writes and loads that replaces one release with another, or leaves no trace.

A journal is written first and removed last. Writing the record is the commit. `recover` then makes the
folder and the server match the record, whether the change succeeded, failed, or was killed long ago.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

from mlflow.exceptions import MlflowException

from .. import layouts, progress
from ..errors import NoModelControl, TimedOut, Unavailable
from ..layouts import weights
from ..record import (
    CONFIG,
    JOURNAL,
    RECORD,
    Files,
    Journal,
    Record,
    Release,
    config_bytes,
    config_text,
    content,
    is_router_file,
    release_of,
)
from ..repositories.protocol import Busy, LockLost
from ..transports.protocol import CONTROL_TIMEOUT_S, ControlTransport
from . import control, failures, kept, locking, routers, sides, streamers, unloading
from .digests import files_digest, fingerprint
from .target import Target

log = logging.getLogger(__name__)


@contextlib.contextmanager
def exclusive(target: Target, name: str, wait_s: float) -> Iterator[None]:
    """Hold the name, with anything that an interrupted command left repaired."""
    with locked(target, name, wait_s):
        repair(target, name, wait_s)
        yield


@contextlib.contextmanager
def exclusive_for_abort(target: Target, name: str, wait_s: float) -> Iterator[None]:
    """A replica that went down during a rollout's last step must not keep the others from an abort."""
    with locked(target, name, wait_s):
        try:
            repair(target, name, wait_s)
        except (Unavailable, TimedOut) as error:
            journal = Journal.loads(target.repository.read(name, JOURNAL) or b"{}", JOURNAL)
            if isinstance(error, LockLost) or not journal.is_of_rollout:
                raise
        yield


def repair(target: Target, name: str, wait_s: float) -> None:
    data = target.repository.read(name, JOURNAL)
    if data is None:
        return
    journal = Journal()
    if target.repository.read(name, RECORD) is not None:  # else all of the folder goes, even with a damaged journal
        journal = Journal.loads(data, f"{target.repository.location(name)}/{JOURNAL}")
    log.warning("Repairing %r after an interrupted change.", name)
    recover(target, name, journal, target.replicas, max(wait_s, CONTROL_TIMEOUT_S))


@contextlib.contextmanager
def locked(target: Target, name: str, wait_s: float) -> Iterator[None]:
    try:
        with contextlib.ExitStack() as stack:
            with progress.step(f"Waiting for the lock on {name!r}"):
                stack.enter_context(target.repository.lock(name, wait_s))
            target.skipped.clear()
            yield
    except Busy as error:
        raise Unavailable(f"Another process is changing {name!r}. Try again when it has finished.") from error


def switch(
    target: Target,
    old: Release | None,
    after: Record,
    files: Files,
    check: Callable[[ControlTransport], dict[str, str]],
    timeout_s: float,
    is_promotion: bool = False,
) -> Record:
    """Replace `old` with `after.live`, from `files`, and return the record as written. The caller holds the lock.

    `check` raises if the release is not fit to serve on a replica, and otherwise returns its interface.
    """
    repository, name, release = target.repository, after.name, after.live
    old_config, new_config = repository.read(name, CONFIG), content(files, CONFIG)
    journal = Journal(
        new=release.id,
        new_files=[*files, locking.lock_path(release.id)],
        old=old.id if old else None,
        old_files=list(repository.files(name)),
        old_config=config_text(old_config),
        is_of_rollout=is_promotion,
    )
    asked: list[ControlTransport] = []
    with recovering(target, name, journal, asked, timeout_s):
        repository.put(name, {JOURNAL: journal.dumps()})
        if old and old.action == "found" and old.fingerprint is None:
            old = archive_found(target, name, old, old_config)
            after = after.with_release(old)
        kept.retire(target, name, [each for each in (old.weights if old else []) if each not in release.weights])
        in_place = kept.in_place(target, name, old, release)
        is_new = release.action != "rollback" and not is_promotion
        if is_new:
            files = kept.add(target, name, release, files)
        if not release.generated:
            journal.overwrites = True
            repository.put(name, {JOURNAL: journal.dumps()})
            asked.extend(target.replicas)  # one that restarts from now on loads the new files unasked
            repository.remove(name, _in_the_way(journal.old_files, files))
        absent = kept.outside(in_place, files)
        repository.put(name, {path: source for path, source in absent.items() if path != CONFIG})
        release = release.model_copy(update={"weights_stamp": kept.stamp(target, name, release)})
        if streamers.can_stream(release):
            streamers.ensure(target, name, timeout_s)
        config = control.marked(name, release.id, new_config)

        def load(replica: ControlTransport) -> None:
            if replica not in asked:
                asked.append(replica)
            control.load(target, replica, config, timeout_s)

        for replica in target.in_turn():
            load(replica)
            if is_new:
                release = locking.after_load(target, replica, name, release, files)
            after = after.with_release(release.model_copy(update={"interface": check(replica)}))
        if new_config is None:
            repository.remove(name, [CONFIG])  # a polling server was given one, for the mark
        elif repository.read(name, CONFIG) != new_config:
            repository.put(name, {CONFIG: new_config})
        for replica in target.in_turn():  # one that has started meanwhile has read the old config
            if not control.has_loaded(replica, config) and control.takes_loads(replica):
                load(replica)
        repository.check_lock(name)
        repository.put(name, {RECORD: after.dumps()})
    return after


def _in_the_way(old_files: list[str], files: Files) -> list[str]:
    """An old version folder would go on answering, and old bytecode could hide new code."""
    staying = {*files, *filter(release_of, old_files), *filter(weights.folder_at, old_files)}
    folders = {path.partition("/")[0] for path in staying}
    # The stored config is still a router's during a promotion, and a server hangs at a version folder without its code.
    staying.update(path for path in old_files if is_router_file(path) and path.partition("/")[0] in folders)
    return [path for path in old_files if path not in staying]


@contextlib.contextmanager
def recovering(
    target: Target, name: str, journal: Journal, replicas: list[ControlTransport], timeout_s: float
) -> Iterator[None]:
    """Recover after the block, which writes the journal and then makes its change."""
    failure = None
    try:
        yield
    except BaseException as error:
        failure = error
        if isinstance(error, KeyboardInterrupt):
            log.info("Triton cannot cancel a load, so this waits. Interrupt again to leave it to the next command.")
        raise
    finally:
        try:
            recover(target, name, journal, replicas, timeout_s)
        except KeyboardInterrupt as interrupt:
            raise interrupt from failure  # so that the reason is still shown, and kept in the history
        except Exception as error:
            log.warning("Tidying up %r failed, and the next command on it will do that: %s", name, error)


def archive_found(target: Target, name: str, release: Release, config: bytes | None) -> Release:
    """Keep the files that someone else wrote, so that a rollback can return to them."""
    kept.retire(target, name, release.weights)  # those of the release that was edited
    release = release.model_copy(update={"details": {k: v for k, v in release.details.items() if k != "weights"}})
    with target.repository.present(name) as files:
        target.repository.archive(name, release.id, files)
        digest = files_digest(files)
    sizes = target.repository.files(name)
    return release.model_copy(update={"files_digest": digest, "fingerprint": fingerprint(release.id, sizes, config)})


def recover(target: Target, name: str, journal: Journal, replicas: list[ControlTransport], timeout_s: float) -> None:
    """Finish or undo the journal's change. Safe to repeat. `replicas` may have loaded the new release."""
    repository, record = target.repository, target.record(name)
    repository.check_lock(name)  # else the journal may be that of the lock's next holder
    if record is None:
        _remove(target, name, replicas, timeout_s)
        return
    repository.prune(name, [*kept.ids(record), journal.old or ""])
    if record.live.id == journal.new:
        _finish(target, record, journal)
    elif journal.new:  # else it is a delete that had not begun
        log.info("Undoing the change of %r, which loads release %s again.", name, record.live.id)
        _undo_files(target, record, journal)
        routers.restore_files(target, record, journal)
        _undo_loads(target, record, journal, replicas, timeout_s)
        log.info("%r is still at release %s.", name, record.live.id)
    if journal.is_of_rollout or sides.present(target, name):
        _match_rollout(target, record, journal, timeout_s)
    if not any(map(streamers.can_stream, record.releases)):
        streamers.remove(target, name, timeout_s)
    repository.prune(name, kept.ids_at_rest(record))
    repository.remove(name, [JOURNAL])


def _match_rollout(target: Target, record: Record, journal: Journal, timeout_s: float) -> None:
    routers.restore_files(target, record, journal)
    if record.running_rollout:
        routers.load_missing(target, record.name, record.running_rollout)
    else:
        routers.take_down(target, record, timeout_s)


def delete(target: Target, name: str, timeout_s: float) -> None:
    """Remove the deployment, with whatever an interrupted change has left. The caller holds the lock."""
    was_interrupted = target.repository.read(name, JOURNAL) is not None
    target.repository.begin_delete(name)
    target.repository.check_lock(name)
    _remove(target, name, target.replicas, timeout_s, may_be_reloading=was_interrupted)


def _remove(
    target: Target, name: str, replicas: list[ControlTransport], timeout_s: float, may_be_reloading: bool = False
) -> None:
    repository, polling = target.repository, []
    is_interrupted = False
    side_models = sides.present(target, name)
    try:
        for replica in replicas:
            try:
                if side_models:  # the router may be waiting for a candidate that hangs
                    sides.unload_at_once(target, replica, name, max(timeout_s, CONTROL_TIMEOUT_S))
                else:
                    unloading.unload(target, replica, name, max(timeout_s, CONTROL_TIMEOUT_S), may_be_reloading)
            except NoModelControl:
                polling.append(replica)
            except LockLost:
                raise
            except Unavailable:
                continue  # the files go all the same: half a model would stop it from starting
    except KeyboardInterrupt:
        is_interrupted = True
        log.warning("Until the next command on %r, the server may serve it or report not ready.", name)
        raise
    finally:
        failures.clear(target, name)
        if is_interrupted:  # the journal stays for that command. A model whose load hangs must not stay for a restart
            repository.remove(name, repository.files(name))
        else:
            for side in side_models:
                sides.remove(target, side, timeout_s, is_final=True)
            streamers.remove(target, name, timeout_s)
            repository.destroy(name)
    if not control.wait_for(lambda: all(control.serves(each, name) is None for each in polling), CONTROL_TIMEOUT_S):
        log.warning("The files of %r are gone, but the server has not unloaded it yet.", name)


def _finish(target: Target, record: Record, journal: Journal) -> None:
    repository, keep = target.repository, set(journal.new_files)
    # Requests still running on the previous release may open its files.
    spared = journal.old if repository.shares_disk else None
    stale = [path for path in repository.files(record.name) if path not in keep and (release_of(path) or "") != spared]
    repository.remove(record.name, stale)
    _copy_for_nvidias_scripts(target, record)


def _copy_for_nvidias_scripts(target: Target, record: Record) -> None:
    """They look for an ONNX model at NAME/1/model.onnx. It is a copy, since they may also write to it."""
    inside = f"1/{record.live.id}/"
    is_copied = layouts.flavor_named(record.live.flavor).is_copied_to_version_folder
    if target.repository.shares_disk and is_copied and record.live.generated:
        with target.repository.archived(record.name, record.live.id) as files:
            copies = {f"1/{path[len(inside) :]}": file for path, file in files.items() if path.startswith(inside)}
            target.repository.put(record.name, copies)


def _undo_files(target: Target, record: Record, journal: Journal) -> None:
    repository, name = target.repository, record.name
    config = config_bytes(journal.old_config)
    if config is not None and repository.read(name, CONFIG) != config:
        repository.put(name, {CONFIG: config})
    staying = {path for path in journal.old_files if not (journal.overwrites and "__pycache__" in path)}
    repository.remove(name, set(repository.files(name)) - staying)
    repository.put(name, {path: b"" for path in journal.old_files if path.endswith("/")})
    if journal.overwrites and journal.old:
        replaced = record.live.weights if journal.old == record.live.id else []
        for archive in (journal.old, *(each for each in replaced if repository.is_archived(name, each))):
            with repository.archived(name, archive) as files:
                repository.put(name, {path: source for path, source in files.items() if path != CONFIG})
        _copy_for_nvidias_scripts(target, record)


def _undo_loads(
    target: Target, record: Record, journal: Journal, replicas: list[ControlTransport], timeout_s: float
) -> None:
    """Even after a failed load: Triton keeps the failed config, and would use it for a plain reload."""
    name, text = record.name, target.repository.read(record.name, CONFIG)
    unreachable = None
    for replica in replicas:
        try:
            if control.takes_loads(replica):
                _clear_failed_versions(target, replica, name, text, timeout_s)
                control.load(target, replica, control.marked(name, record.live.id, text), timeout_s)
            elif not control.wait_for(lambda: control.serves(replica, name) != journal.new, timeout_s):  # noqa: B023
                raise TimedOut(f"Triton at {replica.address} still serves the release that was undone.")
        except (Unavailable, TimedOut) as error:
            unreachable = error
        except MlflowException as error:
            log.warning("The previous release of %r did not load again: %s", name, error.message)
    if unreachable:
        raise unreachable  # the journal stays, so that the next command tries again


def _clear_failed_versions(
    target: Target, replica: ControlTransport, name: str, text: bytes | None, timeout_s: float
) -> None:
    """Only a good load under a failed version's number clears it, so lend it the serving version."""
    failed = set(control.failed_versions(replica, name))
    entries = control.versions(replica, name) if failed else []
    serving = [int(each["version"]) for each in entries if each.get("state") == "READY"]
    if not serving:
        return
    repository, prefix = target.repository, f"{max(serving)}/"
    with repository.present(name) as present:
        stored = {int(path.split("/")[0]) for path in present if path.split("/")[0].isdigit()}
        # An older folder can stand for itself: requests go to the highest version.
        older, failed = {version for version in failed & stored if version < max(serving)}, failed - stored
        lent = {
            f"{version}/{path[len(prefix) :]}": source
            for version in failed
            for path, source in present.items()
            if path.startswith(prefix)
        }
        repository.put(name, lent)
    config = control.marked(name, "repair", text)
    config.version_policy.specific.versions[:] = sorted({*serving, *older, *failed})
    try:
        control.load(target, replica, config, timeout_s)
    finally:
        # With the bytecode that Triton has added: a version folder without its model.py hangs a load.
        repository.remove(name, [path for path in repository.files(name) if path.split("/")[0] in map(str, failed)])
