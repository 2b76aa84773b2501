"""The other Python processes in which this server runs the same release, and what each reports of itself.

Each keeps its report in a file that it has opened and unlinked, which the others reach through /proc. So a report lasts
exactly as long as its process, and a kill leaves nothing behind.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Report = dict[str, Any]
_FOLDER = "/dev/shm"  # Triton's Python backend cannot run unless it may write there


class Siblings:
    def __init__(self, name: str, release: str) -> None:
        key = hashlib.sha256(f"{os.getppid()}/{name}/{release}".encode()).hexdigest()[:16]
        self._prefix = f"{_FOLDER}/mlflow_triton_{key}_"
        self._entry_file = f"/{release}.py\0".encode()
        descriptor, path = tempfile.mkstemp(prefix=self._prefix)
        os.unlink(path)
        self._descriptor = descriptor
        self._own = f"/proc/{os.getpid()}/fd/{descriptor}"
        self._links: list[str] = []
        self.can_see = True
        """False if /proc does not even show our own report, so that finding no other proves nothing."""

    def publish(self, report: Report) -> None:
        data = json.dumps(report).encode()
        with self._locked(), contextlib.suppress(OSError):  # /dev/shm can be full
            os.ftruncate(self._descriptor, os.pwrite(self._descriptor, data, 0))

    def look(self) -> None:
        """Find the others anew."""
        found: list[str] = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # it has just exited
                if self._entry_file in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found += filter(self._is_report, glob.glob(f"/proc/{pid}/fd/*"))
        self._links = [link for link in found if link != self._own]
        self.can_see = self._own in found

    def reports(self) -> list[Report]:
        """Of those that were last found and have loaded. It waits for one that is in `leaving`."""
        reports = []
        for link in filter(self._is_report, self._links):
            with contextlib.suppress(OSError, ValueError), open(link, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                reports.append(json.load(file))
        return reports

    @contextlib.contextmanager
    def leaving(self) -> Iterator[bool]:
        """Yields whether we are the last. One that starts meanwhile waits in `reports` until the block ends."""
        with self._locked():
            self.look()
            yield self.can_see and not self._links
        os.close(self._descriptor)

    def _is_report(self, link: str) -> bool:
        try:
            return os.readlink(link).startswith(self._prefix)
        except OSError:
            return False

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
