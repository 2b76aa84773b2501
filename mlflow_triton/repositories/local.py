"""A model repository on a disk that the server also sees."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from ..errors import InvalidState, NotFound
from ..record import ARCHIVE, FAILURES, JOURNAL, OUR_FILES, RECORD, Files, deployment_of, release_of
from ..settings import Settings
from .protocol import MAX_READ_BYTES, Bookkeeping, Busy, copy_progress, is_bookkeeping

_BLOCK = 4 << 20
_LINK_FROM = 1 << 20


@contextlib.contextmanager
def file_lock(path: Path, wait_s: float, keep: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Hold a lock file, or raise Busy. At the end the file is removed, unless `keep` returns true."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=wait_s)
    except filelock.Timeout as error:
        raise Busy from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if not keep():
                path.unlink()  # a waiter notices, and locks a new file
        lock.release()


class LocalRepository:
    shares_disk = True

    def __init__(self, address: str, settings: Settings) -> None:
        self._root = _root_of(address)
        if not self._root.is_dir():
            raise InvalidState(f"The model repository {self._root} is not a folder. Check TRITON_MODEL_REPO.")

    @classmethod
    def prepare(cls, address: str, settings: Settings) -> str:
        root = _root_of(address)
        root.mkdir(parents=True, exist_ok=True)
        return str(root)

    def close(self) -> None:
        """Nothing is held open."""

    def location(self, name: str = "") -> str:
        return str(self._root / name)

    def names(self) -> list[str]:
        return sorted(entry.name for entry in os.scandir(self._root) if entry.is_dir())

    def survey(self) -> dict[str, Bookkeeping]:
        return {
            name: Bookkeeping(self.read(name, RECORD), self.read(name, JOURNAL) is not None) for name in self.names()
        }

    def _folder(self, name: str) -> Path:
        """The model's folder, for writing."""
        folder = self._root / name
        if folder.is_symlink() or (folder / ARCHIVE).is_symlink() or folder.is_file():
            raise InvalidState(f"{folder} is a link or a file, so it is not ours to change. Move it away.")
        return folder

    def _path(self, name: str, relative: str) -> Path:
        folder = self._folder(name)
        path = folder / relative
        if ".." in path.parts[len(folder.parts) :] or not path.parent.resolve().is_relative_to(folder.resolve()):
            raise InvalidState(f"{path} leads out of the model's folder. Remove that link.")
        return path

    def lock(self, name: str, wait_s: float) -> contextlib.AbstractContextManager[None]:
        # The lock is a file, since Triton takes every folder at the root for a model.
        # It stays as long as the deployment does, since a full disk may take no new file.
        return file_lock(self._root / f"{OUR_FILES}{name}.lock", wait_s, keep=(self._root / name / ARCHIVE).exists)

    def check_lock(self, name: str) -> None:
        """A lock on a file lasts as long as its holder."""

    def files(self, name: str) -> dict[str, int]:
        found = _listing(self._root / name)
        return {path: 0 if path.endswith("/") else file.lstat().st_size for path, file in found.items()}

    def stamps(self, name: str) -> dict[str, str]:
        found = {path: file.lstat() for path, file in _listing(self._root / name).items()}
        return {path: f"{each.st_ino} {each.st_ctime_ns}" for path, each in found.items()}

    def read(self, name: str, path: str) -> bytes | None:
        try:
            with (self._root / name / path).open("rb") as file:
                return file.read(MAX_READ_BYTES)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def put(self, name: str, files: Files) -> None:
        self._write(name, "", files)

    def _write(self, name: str, prefix: str, files: Files) -> None:
        folder = self._folder(name)
        (folder / ARCHIVE).mkdir(parents=True, exist_ok=True)
        touched = {self._root, folder}
        with copy_progress(f"Copying {name!r}", files) as advance:
            for relative, source in files.items():
                path = self._path(name, prefix + relative)
                (path if relative.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
                touched.update(parent for parent in path.parents if parent.is_relative_to(folder))
                own = isinstance(source, Path) and source.is_relative_to(self._root / deployment_of(name))
                # A file that is already in place is left there, so that an undo works on a full disk.
                if relative.endswith("/") or (own and _is_copy(path, source)):
                    continue
                with _replacing(path, partial=folder / ARCHIVE / f".{uuid.uuid4().hex}") as partial:
                    # Only generated files are linked. People edit the others in place, which would change the archive.
                    _copy(source, partial, advance, own, link=own and release_of(relative) is not None)
        for parent in touched:
            _sync(parent)

    def remove(self, name: str, paths: Iterable[str]) -> None:
        folder = self._folder(name)
        for relative in paths:
            path = self._path(name, relative)
            if not relative.endswith("/") and (path.is_symlink() or path.is_file()):
                path.unlink()
            empty = path if relative.endswith("/") else path.parent
            with contextlib.suppress(OSError):  # it ends at the first folder that holds something
                while empty != folder:
                    empty.rmdir()
                    empty = empty.parent
        with contextlib.suppress(OSError):
            (folder / ARCHIVE).rmdir()

    def read_failures(self, name: str) -> bytes | None:
        return self.read("", f"{OUR_FILES}{name}.{FAILURES}")

    def put_failures(self, name: str, content: bytes | None) -> None:
        path = self._root / f"{OUR_FILES}{name}.{FAILURES}"
        partial = path.with_suffix(".new")
        partial.unlink(missing_ok=True)  # a killed writer may have left it
        if content is None:
            path.unlink(missing_ok=True)
        else:
            with _replacing(path, partial):
                _copy(content, partial, advance=lambda size: None)

    def begin_delete(self, name: str) -> None:
        # A rename takes no room, and a record reads as the journal of no change.
        os.replace(self._path(name, RECORD), self._path(name, JOURNAL))
        _sync(self._folder(name))

    def destroy(self, name: str) -> None:
        folder = self._folder(name)
        if folder.exists():
            for child in sorted(folder.iterdir(), key=lambda child: child.name == JOURNAL):
                _delete(child)
            folder.rmdir()
            _sync(self._root)

    def add_side(self, side: str, files: Files) -> None:
        name, staged = deployment_of(side), f".{uuid.uuid4().hex}"  # `prune` removes it after a kill
        self.archive(name, staged, files)
        os.replace(self._path(name, f"{ARCHIVE}/{staged}"), self._folder(side))
        _sync(self._root)

    def remove_side(self, side: str, last: Files) -> None:
        archive = self._folder(deployment_of(side)) / ARCHIVE
        archive.mkdir(parents=True, exist_ok=True)
        staged = archive / f".{uuid.uuid4().hex}"
        os.replace(self._folder(side), staged)
        _sync(self._root)
        _delete(staged)

    def archive(self, name: str, release: str, files: Files) -> Files:
        self._write(name, f"{ARCHIVE}/{release}/", files)
        return {path: self._root / name / ARCHIVE / release / path for path in files}

    @contextlib.contextmanager
    def archived(self, name: str, release: str) -> Iterator[Files]:
        folder = self._path(name, f"{ARCHIVE}/{release}")
        if not folder.is_dir():
            raise NotFound(f"The files of release {release} are gone from {folder}. Deploy its model again.")
        yield dict(_listing(folder))

    def is_archived(self, name: str, release: str) -> bool:
        return self._path(name, f"{ARCHIVE}/{release}").is_dir()

    def archive_present(self, name: str, release: str, paths: Iterable[str]) -> None:
        with self.present(name, paths) as files:
            self.archive(name, release, files)

    def present(self, name: str, paths: Iterable[str] | None = None) -> contextlib.AbstractContextManager[Files]:
        found = _listing(self._folder(name))
        return contextlib.nullcontext({path: found[path] for path in (found if paths is None else paths)})

    def prune(self, name: str, keep: Iterable[str]) -> None:
        archive = self._folder(name) / ARCHIVE
        for entry in set(os.listdir(archive) if archive.is_dir() else ()) - set(keep):
            _delete(archive / entry)


def _root_of(address: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(address.removeprefix("file://"))))


def _listing(folder: Path, prefix: str = "") -> dict[str, Path]:
    """Files and links, which are never followed, and empty folders."""
    found: dict[str, Path] = {}
    for entry in list(os.scandir(folder)) if folder.is_dir() else ():
        path = prefix + entry.name
        if is_bookkeeping(path) or path == ARCHIVE:
            continue
        if entry.is_dir(follow_symlinks=False):
            found.update(_listing(Path(entry.path), f"{path}/") or {f"{path}/": Path(entry.path)})
        else:
            found[path] = Path(entry.path)
    return found


def _is_copy(path: Path, source: Path | bytes) -> bool:
    """Whether the path is another file with the same content and mode."""
    if isinstance(source, bytes) or source.is_symlink() or path.is_symlink() or not path.is_file():
        return False
    filecmp.clear_cache()
    same_mode = path.stat().st_mode == source.stat().st_mode
    return same_mode and not path.samefile(source) and filecmp.cmp(path, source, shallow=False)


@contextlib.contextmanager
def _replacing(path: Path, partial: Path) -> Iterator[Path]:
    """The block writes `partial`, which then takes the place of `path` in one step."""
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _copy(
    source: Path | bytes, target: Path, advance: Callable[[int], None], own: bool = False, link: bool = False
) -> None:
    """`own` says that the source lies in the model's folder, so that a symbolic link is copied as it is."""
    if isinstance(source, Path) and own and source.is_symlink():
        target.symlink_to(os.readlink(source))
        return
    if isinstance(source, Path) and link and source.stat().st_size >= _LINK_FROM:
        with contextlib.suppress(OSError):  # some file systems have no hard links
            os.link(source, target)
            advance(source.stat().st_size)
            return
    with target.open("xb") as writer:  # "x" follows no link
        if isinstance(source, bytes):
            advance(writer.write(source))
        else:
            with source.open("rb") as reader:
                while block := reader.read(_BLOCK):
                    advance(writer.write(block))
            target.chmod(target.stat().st_mode | source.stat().st_mode & 0o111)
        writer.flush()
        os.fsync(writer.fileno())


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
