"""The regions of system shared memory that one process has registered with one server."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import secrets
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np

from ..errors import ConnectionLost, ModelFailed, TimedOut, TritonError, Unavailable
from .protocol import Json, SharedMemoryTransport

if sys.platform == "linux":
    import fcntl

FOLDER = Path("/dev/shm")
PREFIX = "mlflow_triton_client_"
MAX_BYTES = 512 << 20
MAX_REGIONS = 16
RETRY_AFTER_S = 300
_ALIGNMENT = 4096


def padded(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


class Region:
    def __init__(self, size: int) -> None:
        self.name = f"{PREFIX}{secrets.token_hex(12)}"
        self.size = size
        self._file = os.fdopen(os.open(FOLDER / self.name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600), "r+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)  # tells others that its owner lives
            os.posix_fallocate(self._file.fileno(), 0, size)  # else a full /dev/shm is a SIGBUS
            self.bytes = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)
        except OSError:
            self.remove()
            raise

    def remove(self) -> None:
        (FOLDER / self.name).unlink(missing_ok=True)
        self._file.close()

    def abandon(self) -> None:
        """Leave it for the next client to release."""
        with contextlib.suppress(ValueError):  # it was removed meanwhile
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def slot(self, offset: int, size: int) -> Json:
        """The parameters of a tensor that lies here."""
        return {"shared_memory_region": self.name, "shared_memory_byte_size": size, "shared_memory_offset": offset}


class RegionPool:
    """Lends each region to one call at a time."""

    def __init__(self, transport: SharedMemoryTransport) -> None:
        self._transport = transport
        self._lock = threading.Lock()
        self._all: list[Region] = []
        self._idle: list[Region] = []
        self._off_until = 0.0
        self._closed = False

    def take(self, size: int) -> Region | None:
        """None if there is no room, or if the server cannot open our regions."""
        if size > MAX_BYTES or time.monotonic() < self._off_until:
            return None
        with self._lock:
            fitting = [region for region in self._idle if region.size >= size]
            if fitting:
                best = min(fitting, key=lambda region: region.size)
                self._idle.remove(best)
                return best
            size = min(padded(size * 1.25), MAX_BYTES)
            while len(self._all) >= MAX_REGIONS or sum(region.size for region in self._all) + size > MAX_BYTES:
                if not self._idle:
                    return None
                self._drop(self._idle.pop(0))
            return self._create(size)

    def give_back(self, region: Region) -> None:
        self._idle.append(region)
        self._finish_closing()

    def retire(self, region: Region) -> None:
        """The server may still write to it, so it is never used again, and is removed once the server lets go."""

        def remove_when_unused() -> None:
            while not self._unregister(region.name):
                time.sleep(1)
            with self._lock:
                self._all.remove(region)
            region.remove()
            self._finish_closing()

        threading.Thread(target=remove_when_unused, daemon=True).start()

    def close(self) -> None:
        """Release the idle regions now, and each of the others when its call ends."""
        self._closed = True
        with self._lock:
            while self._idle:
                self._drop(self._idle.pop())

    def _finish_closing(self) -> None:
        if self._closed:
            self.close()
            self._transport.close()  # unregistering has opened a connection again

    def release_all(self) -> None:
        """It takes no lock, since the garbage collector may call it at any moment."""
        for region in list(self._all):
            self._release(region)

    def _create(self, size: int) -> Region | None:
        region = None
        try:
            self._clear_abandoned()
            if shutil.disk_usage(FOLDER).free < 4 * size:  # Triton's Python backend needs room there too
                return None
            region = Region(size)
            self._transport.register_region(region.name, size, timeout_s=5)
        except (TritonError, OSError) as error:
            if region:
                region.remove()
            if not isinstance(error, Unavailable):
                self._off_until = time.monotonic() + RETRY_AFTER_S
            return None
        self._all.append(region)
        return region

    def _drop(self, region: Region) -> None:
        self._all.remove(region)
        self._release(region)

    def _release(self, region: Region) -> None:
        if self._unregister(region.name):
            region.remove()
        else:
            region.abandon()

    def _unregister(self, name: str) -> bool:
        """Whether the server holds the region no longer. Triton refuses to give up one that a request is using."""
        try:
            self._transport.unregister_region(name, timeout_s=2)
        except (ConnectionLost, TimedOut, ModelFailed):
            return False
        except TritonError:
            pass  # it is gone, or will never listen to us
        return True

    def _clear_abandoned(self) -> None:
        """Release the regions of killed clients."""
        for path in FOLDER.glob(f"{PREFIX}*"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                if os.fstat(file.fileno()).st_size:  # an empty one is just being made
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if self._unregister(path.name):
                        path.unlink()
