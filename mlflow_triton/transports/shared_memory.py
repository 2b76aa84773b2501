"""Large tensors through system shared memory, when the server proves to be on this host.

The proof is that it can open a private file of a random name. Whatever goes wrong, the socket serves.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import glob
import math
import mmap
import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterable

import numpy as np

from ..errors import ConnectionLost, InvalidInput, ModelFailed, NotFound, TimedOut, TritonError, Unavailable
from ..schema import DTYPES
from .protocol import Json, Output, Request, Transport

FOLDER = "/dev/shm"
PREFIX = "mlflow_triton_client_"
FROM_BYTES = 1 << 20
MAX_BYTES = 512 << 20
MAX_REGIONS = 16
RETRY_AFTER_S = 300
_ALIGNMENT = 4096
_NO_ROOM = "shared memory size specified with the request for output '"


class Region:
    def __init__(self, size: int) -> None:
        import fcntl

        self.name, self.size = f"{PREFIX}{secrets.token_hex(12)}", size
        self._file = open(os.open(f"{FOLDER}/{self.name}", os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600), "r+b")  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)  # tells others that its owner lives
            os.posix_fallocate(self._file.fileno(), 0, size)  # else a full /dev/shm is a SIGBUS
            self.bytes = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)
        except OSError:
            self.remove()
            raise

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{FOLDER}/{self.name}")
        self._file.close()

    def abandon(self) -> None:
        """Leave it for the next client to release."""
        import fcntl

        with contextlib.suppress(ValueError):  # it was freed meanwhile
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def slot(self, offset: int, size: int) -> Json:
        return {"shared_memory_region": self.name, "shared_memory_byte_size": size, "shared_memory_offset": offset}


class SharedMemory:
    """The regions that one process has registered with one server."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._output_sizes: dict[str, dict[str, float]] = {}  # by model, for each byte of input
        self._off_until = 0.0
        self._start()

    def _start(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._all: list[Region] = []
        self._idle: list[Region] = []
        release = weakref.finalize(self, _release, self._transport, self._all, self._pid)
        atexit.register(release)  # before the interpreter takes the transport apart

    def infer(self, request: Request) -> dict[str, Output]:
        total = sum(tensor.size for tensor in request.inputs)
        expected = self._output_sizes.get(request.model)
        if total < FROM_BYTES and not (expected and total * sum(expected.values()) >= FROM_BYTES):
            outputs = self._transport.infer(request)
        else:
            outputs = self._try_shared(request, total, expected or {}) or self._transport.infer(request)
        sizes = {
            name: out.array.nbytes for name, out in outputs.items() if out.array is not None and out.datatype != "BYTES"
        }
        if total and (expected or sum(sizes.values()) >= FROM_BYTES):
            self._output_sizes[request.model] = {name: size / total for name, size in sizes.items()}
        return outputs

    def _try_shared(self, request: Request, total: int, expected: dict[str, float]) -> dict[str, Output] | None:
        wanted = request.outputs or {name: {} for name in request.all_outputs}
        rooms = {
            name: _padded(total * expected[name]) for name, extra in wanted.items() if name in expected and not extra
        }
        rooms = {name: size for name, size in rooms.items() if size >= FROM_BYTES}
        region = self._take(sum(_padded(tensor.size) for tensor in request.inputs) + sum(rooms.values()))
        if region is None:
            return None
        sent, offset, slots = [], 0, {}
        for tensor in request.inputs:
            _fill(region.bytes[offset:], tensor.parts)
            sent.append(dataclasses.replace(tensor, region=region.slot(offset, tensor.size)) if tensor.size else tensor)
            offset += _padded(tensor.size)
        for name, size in rooms.items():
            slots[name] = region.slot(offset, size)
            offset += size
        try:
            asked = {**wanted, **slots} if slots else request.outputs
            outputs = self._transport.infer(dataclasses.replace(request, inputs=sent, outputs=asked))
        except (InvalidInput, NotFound, ModelFailed, Unavailable) as error:
            if isinstance(error, ConnectionLost):
                self._retire(region)
                raise
            # Only Triton knows the region's name. It has restarted, or an output has outgrown its room.
            if region.name in error.message or (slots and error.message.startswith(_NO_ROOM)):
                self._retire(region)
                return None
            self._idle.append(region)
            raise
        except BaseException:
            self._retire(region)
            raise
        for name, slot in slots.items():
            output = outputs[name]
            dtype, start = DTYPES[output.datatype], slot["shared_memory_offset"]
            if output.datatype == "BYTES":  # the model has been replaced
                self._idle.append(region)
                return None
            raw = region.bytes[start : start + math.prod(output.shape) * dtype.itemsize]
            output.array = raw.view(dtype).reshape(output.shape).copy()
        self._idle.append(region)
        return outputs

    def _take(self, size: int) -> Region | None:
        if self._pid != os.getpid():
            self._start()
        if size > MAX_BYTES or time.monotonic() < self._off_until:
            return None
        with self._lock:
            fitting = [region for region in self._idle if region.size >= size]
            if fitting:
                best = min(fitting, key=lambda region: region.size)
                self._idle.remove(best)
                return best
            size = min(_padded(size * 1.25), MAX_BYTES)
            while len(self._all) >= MAX_REGIONS or sum(region.size for region in self._all) + size > MAX_BYTES:
                if not self._idle:
                    return None
                self._drop(self._idle.pop(0))
            return self._create(size)

    def _create(self, size: int) -> Region | None:
        region = None
        try:
            _clear_abandoned(self._transport)
            free = os.statvfs(FOLDER)
            if free.f_bavail * free.f_frsize < 4 * size:  # Triton's Python backend needs room there too
                return None
            region = Region(size)
            self._transport.register_region(region.name, size)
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
        _release(self._transport, [region], self._pid)

    def _retire(self, region: Region) -> None:
        """The server may still write to it, so it is never used again, and is freed once the server lets go."""
        arguments = (self._transport, region, self._all, self._lock)
        threading.Thread(target=_free_when_unused, args=arguments, daemon=True).start()


def _padded(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _fill(target: np.ndarray, parts: Iterable[bytes]) -> None:
    for part in parts:
        target[: len(part)] = np.frombuffer(part, np.uint8)
        target = target[len(part) :]


def _unregistered(transport: Transport, name: str) -> bool:
    """Whether the server holds the region no longer. Triton refuses to give up one that a request is using."""
    try:
        transport.unregister_region(name)
    except (ConnectionLost, TimedOut, ModelFailed):
        return False
    except TritonError:
        pass  # it is gone, or will never listen to us
    return True


def _free_when_unused(transport: Transport, region: Region, regions: list[Region], lock: threading.Lock) -> None:
    while not _unregistered(transport, region.name):
        time.sleep(1)
    with lock:
        regions.remove(region)
    region.remove()


def _release(transport: Transport, regions: list[Region], owner: int) -> None:
    for region in list(regions) if owner == os.getpid() else ():
        if _unregistered(transport, region.name):
            region.remove()
        else:
            region.abandon()


def _clear_abandoned(transport: Transport) -> None:
    """Release the regions of killed clients."""
    import fcntl

    for path in glob.glob(f"{FOLDER}/{PREFIX}*"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size:  # an empty one is just being made
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _unregistered(transport, os.path.basename(path)):
                    os.unlink(path)
