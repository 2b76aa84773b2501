"""A model repository in an S3 bucket.

Triton downloads a model's whole prefix at each load and takes every folder at the root for a model.
So each kept release is one tar file at the root, beside the locks. Its large files may be objects of their own there.
"""

from __future__ import annotations

import contextlib
import io
import re
import tarfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..errors import Denied, NotFound
from ..record import CONFIG, FAILURES, JOURNAL, OUR_FILES, RECORD, Files, Journal, deployment_of
from ..settings import Settings
from ..sources import scratch_folder
from . import s3_lease
from .protocol import Bookkeeping, LockLost, is_bookkeeping, size_of
from .s3_bucket import Bucket

_DELETES_PER_CALL = 1000
_READS_AT_ONCE = 16
_BOOKKEEPING = "mlflow-"  # how the names of the record and the journal start
_OWN_OBJECT_FROM_BYTES = 8 << 20
"""Each object at the root costs Triton's index a request, so smaller files share the tar file."""
_ARCHIVED = re.compile(r"((?:r[0-9]+|w|f)-\w+)\.(tar|[0-9]+\.bin)")


class S3Repository:
    shares_disk = False

    def __init__(self, address: str, settings: Settings) -> None:
        self._bucket = Bucket(address, settings)
        self._root = self._bucket.root
        self._leases: dict[str, s3_lease.Lease] = {}
        self._records: dict[str, tuple[bytes | None, str]] = {}
        """Those of the last survey, with their ETags."""

    @classmethod
    def prepare(cls, address: str, settings: Settings) -> str:
        with contextlib.closing(cls(address, settings)) as repository:
            if not repository._bucket.holds(repository._root):  # else a server needs no right to write
                repository._keep_root()
        return address

    def close(self) -> None:
        self._bucket.client.close()

    def location(self, name: str = "") -> str:
        return f"{self._bucket.address}/{name}".rstrip("/")

    def _key(self, name: str, path: str = "") -> str:
        return f"{self._root}{name}/{path}"

    def _root_key(self, name: str, suffix: str = "") -> str:
        """The key of one of a model's files that lie outside its folder."""
        return f"{self._root}{OUR_FILES}{name}.{suffix}"

    def _keys(self, prefix: str) -> list[str]:
        return [item["Key"] for item in self._bucket.listing(prefix)]

    def names(self) -> list[str]:
        folders = self._bucket.listing(self._root, "CommonPrefixes", Delimiter="/")
        names = [folder["Prefix"].removeprefix(self._root).removesuffix("/") for folder in folders]
        return sorted(name for name in names if name)

    def survey(self) -> dict[str, Bookkeeping]:
        """One listing shows each journal, and which records have changed."""
        etags = self._top_files()
        known = self._records

        def read(name: str) -> tuple[bytes | None, str]:
            if name in known and known[name][1] == etags[name][RECORD]:
                return known[name]
            return self._bucket.read_with_etag(self._key(name, RECORD))

        recorded = [name for name in etags if RECORD in etags[name]]
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            records = self._records = dict(zip(recorded, pool.map(read, recorded)))
        return {name: Bookkeeping(records.get(name, (None,))[0], JOURNAL in etags[name]) for name in sorted(etags)}

    def _top_files(self) -> dict[str, dict[str, str]]:
        """For each folder, the ETags of its record and its journal. Its other files cost one page at most."""
        found: dict[str, dict[str, str]] = {}
        after, has_more = self._root, True
        while has_more:
            items, has_more = self._bucket.page(after)
            for item in items:
                name, slash, path = item["Key"].removeprefix(self._root).partition("/")
                after = max(item["Key"], self._key(name, _BOOKKEEPING)) if slash else item["Key"]
                if name and slash:
                    found.setdefault(name, {}).update({path: item["ETag"]} if is_bookkeeping(path) else {})
            has_more = has_more and bool(items)
        return found

    def _keep_root(self) -> None:
        """Triton does not start on a prefix that holds nothing."""
        if self._root:
            with self._bucket.errors():
                self._bucket.client.put_object(Bucket=self._bucket.name, Key=self._root, Body=b"")

    @contextlib.contextmanager
    def lock(self, name: str, wait_s: float) -> Iterator[None]:
        key = self._root_key(name, "lock")
        with self._bucket.errors(), s3_lease.hold(self._bucket.client, self._bucket.name, key, wait_s) as lease:
            self._leases[name] = lease
            try:
                yield
            finally:
                del self._leases[name]

    def check_lock(self, name: str) -> None:
        name = deployment_of(name)
        if name in self._leases:
            with self._bucket.errors():
                self._leases[name].confirm()
        self._check_lease(name)

    def _check_lease(self, name: str) -> None:
        """Like `check_lock`, but by the last renewal, so that it costs no request."""
        name = deployment_of(name)
        if name in self._leases and not self._leases[name].held():
            raise LockLost(f"The lock on {name!r} ran out, so this change stops here. Run the command again.")

    def files(self, name: str) -> dict[str, int]:
        return {path: item["Size"] for path, item in self._objects(name).items()}

    def stamps(self, name: str) -> dict[str, str]:
        return {
            path: f"{item['ETag']} {item['LastModified'].timestamp()}" for path, item in self._objects(name).items()
        }

    def _objects(self, name: str) -> dict[str, dict[str, Any]]:
        prefix = self._key(name)
        found = {item["Key"].removeprefix(prefix): item for item in self._bucket.listing(prefix)}
        return {path: item for path, item in found.items() if path and not is_bookkeeping(path)}

    def read(self, name: str, path: str) -> bytes | None:
        return self._bucket.read(self._key(name, path))

    def read_failures(self, name: str) -> bytes | None:
        return self._bucket.read(self._root_key(name, FAILURES))

    def put_failures(self, name: str, content: bytes | None) -> None:
        if content is None:
            self._delete(name, [self._root_key(name, FAILURES)])
        else:
            self._upload(name, {self._root_key(name, FAILURES): content})

    def put(self, name: str, files: Files) -> None:
        self._upload(name, {self._key(name, path): b"" if path.endswith("/") else file for path, file in files.items()})

    def _upload(self, name: str, objects: Files) -> None:
        self._check_lease(name)
        self._bucket.upload(repr(name), objects)

    def _delete(self, name: str, keys: list[str]) -> None:
        for start in range(0, len(keys), _DELETES_PER_CALL):
            self._check_lease(name)
            batch = {"Objects": [{"Key": key} for key in keys[start : start + _DELETES_PER_CALL]], "Quiet": True}
            with self._bucket.errors():
                refused = self._bucket.client.delete_objects(Bucket=self._bucket.name, Delete=batch).get("Errors")
            if refused:
                raise Denied(f"{self.location()} did not delete {refused[0]['Key']}: {refused[0].get('Message')}")

    def remove(self, name: str, paths: Iterable[str]) -> None:
        self._delete(name, [self._key(name, path) for path in paths])

    def begin_delete(self, name: str) -> None:
        self.put(name, {JOURNAL: Journal().dumps()})
        self.remove(name, [RECORD])

    def destroy(self, name: str) -> None:
        self.prune(name, [])
        self._delete(name, [key for key in self._keys(self._key(name)) if key != self._key(name, JOURNAL)])
        self.remove(name, [JOURNAL])
        if not self.names():  # our lock is about to go too
            self._keep_root()

    def add_side(self, side: str, files: Files) -> None:
        for path, source in files.items():
            self.put(side, {path: source})

    def remove_side(self, side: str, last: Files) -> None:
        self.put(side, last)
        self.remove(side, [CONFIG])
        self._bucket.abort_uploads(self._key(side))
        self.remove(side, self.files(side).keys() - last.keys())
        self.remove(side, last)

    def archive(self, name: str, release: str, files: Files) -> Files:
        self._put_tar(name, release, files, [])
        return files

    def archive_present(self, name: str, release: str, paths: Iterable[str]) -> None:
        sizes, wanted = self.files(name), list(paths)
        large = [path for path in wanted if sizes[path] >= _OWN_OBJECT_FROM_BYTES]
        copies = {self._own_object(name, release, number): self._key(name, path) for number, path in enumerate(large)}
        self._check_lease(name)
        self._bucket.copy(f"the live weights of {name!r}", copies, sum(sizes[path] for path in large))
        with self.present(name, set(wanted) - set(large)) as small:
            self._put_tar(name, release, small, large)  # last, since it says that the archive is whole

    def _own_object(self, name: str, release: str, number: int) -> str:
        return self._root_key(name, f"{release}.{number}.bin")

    def _put_tar(self, name: str, release: str, files: Files, large: list[str]) -> None:
        with scratch_folder() as folder:
            _pack(files, large, folder / "release.tar")
            self._upload(name, {self._root_key(name, f"{release}.tar"): folder / "release.tar"})

    def is_archived(self, name: str, release: str) -> bool:
        return self._bucket.holds(self._root_key(name, f"{release}.tar"))

    @contextlib.contextmanager
    def archived(self, name: str, release: str) -> Iterator[Files]:
        if not self.is_archived(name, release):
            raise NotFound(f"The files of release {release} are gone from {self.location()}. Deploy its model again.")
        with scratch_folder() as folder:
            (packed,) = self._bucket.download([self._root_key(name, f"{release}.tar")], folder)
            files, large = _unpack(packed, folder)
            packed.unlink()
            keys = [self._own_object(name, release, number) for number in range(len(large))]
            yield {**files, **dict(zip(large, self._bucket.download(keys, folder)))}

    @contextlib.contextmanager
    def present(self, name: str, paths: Iterable[str] | None = None) -> Iterator[Files]:
        paths = list(self.files(name) if paths is None else paths)
        with scratch_folder() as folder:
            downloaded = self._bucket.download([self._key(name, path) for path in paths], folder)
            yield dict(zip(paths, downloaded))

    def prune(self, name: str, keep: Iterable[str]) -> None:
        prefix = self._root_key(name)
        kept = set(keep)

        def is_stale(key: str) -> bool:  # the prefix alone would also match the name NAME.more
            found = _ARCHIVED.fullmatch(key.removeprefix(prefix))
            return found is not None and found[1] not in kept

        self._delete(name, [key for key in self._keys(prefix) if is_stale(key)])
        self._bucket.abort_uploads(prefix, is_stale)
        self._bucket.abort_uploads(self._key(name))


def _pack(files: Files, large: list[str], packed: Path) -> None:
    """A link stands for each file that is an object of its own, in the order of their numbers."""
    with tarfile.open(packed, "w") as tar:
        for path in large:
            entry = tarfile.TarInfo(path)
            entry.type = tarfile.SYMTYPE
            tar.addfile(entry)
        for path, source in files.items():
            entry = tarfile.TarInfo(path.rstrip("/"))
            if path.endswith("/"):
                entry.type = tarfile.DIRTYPE
                tar.addfile(entry)
                continue
            entry.size = size_of(path, source)
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as reader:
                tar.addfile(entry, reader)


def _unpack(packed: Path, folder: Path) -> tuple[Files, list[str]]:
    """Into numbered files, so that no entry can name a path of ours."""
    files: Files = {}
    large = []
    with tarfile.open(packed, "r:") as tar:
        for number, entry in enumerate(tar):
            if entry.isdir():
                files[f"{entry.name}/"] = b""
            elif entry.issym():
                large.append(entry.name)
            elif entry.isfile():
                target = folder / f"file{number}"
                tar.makefile(entry, str(target))
                files[entry.name] = target
    return files, large
