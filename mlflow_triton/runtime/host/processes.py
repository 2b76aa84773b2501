"""Starting a process in the model's environment, noticing its exit, and ending it with all its children."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import signal
import socket
import struct
import subprocess
import threading
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Callable

from .. import FORMAT, PACKAGE, secrets, wire
from ..constants import TRACKING_CREDENTIALS, TRACKING_URI
from ..environments import conda
from ..environments.interpreters import child_environment
from ..log_lines import ReleaseLog

# Its own process group lets its children be stopped with it. The first entry of the path is the working folder, which
# the model must not import from by accident.
_START = (
    "import os, sys; os.setpgrp(); sys.path[0] = sys.argv[1] + '/{package}.zip';"
    "from {package}.{part} import main; del sys.path[0]; main.run(*sys.argv[1:])"
)
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # In several versions, the default is to send each trace before the call returns.
    "MLFLOW_ENABLE_ASYNC_TRACE_LOGGING": "true",
    # A worker that is killed loses the traces that it holds. MLflow would hold them for 5 s.
    "MLFLOW_ASYNC_TRACE_LOGGING_MAX_INTERVAL_MILLIS": "500",
    # Its threads then spin for only 2**20 cycles after a call. Triton needs the cores too.
    "OPENBLAS_THREAD_TIMEOUT": "20",
    # glibc then keeps the memory of one large request for the next, instead of faulting each page in again.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}
_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "TF_NUM_INTRAOP_THREADS",
)
LAST_OUTPUT_S = 0.2
_STATE = 0
_RESIDENT_PAGES = 21


class WorkerFailed(RuntimeError):
    """The worker did not load, died or hung. The text starts with our words, never with the model's."""


def read_manifest(release: Path) -> dict[str, Any]:
    manifest = json.loads((release / "manifest.json").read_bytes())
    found = manifest.get("format")
    if found not in range(1, FORMAT + 1):
        raise WorkerFailed(
            f"The release's manifest.json has format {found!r}, and the code beside it reads formats up to {FORMAT}. "
            "Deploy the model again."
        )
    return manifest


class Launcher:
    """Starts the processes of one instance of a release."""

    def __init__(self, python: str, name: str, release: Path, manifest: dict[str, Any], gpu: str | None) -> None:
        self.log = ReleaseLog(name, release.name)
        self.manifest = manifest
        self.has_gpu = gpu is not None
        self.measured: Any = None
        """What the first worker has measured, which spares the later ones that time."""
        self._python = python
        self._name = name
        self._release = release
        self._environment = _environment(python, manifest, gpu)

    def start_worker(self, on_exit: Callable[[], None]) -> Process:
        """Raises OSError. The secrets are read each time, since they may have been rotated."""
        variables = {**self.manifest["env_vars"], **secrets.read(self.manifest["secrets"])}
        process = self._start("worker", on_exit, variables, self._name, json.dumps(self.measured))
        # A worker that freezes in the middle of a message must not hold us up for ever.
        timeout = struct.pack("ll", int(self.manifest["predict_timeout_s"]) + 1, 0)
        process.channel.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
        process.channel.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        return process

    def start_writer(self) -> Process:
        return self._start("request_log", lambda: None, {}, self._name)

    def _start(self, part: str, on_exit: Callable[[], None], variables: dict[str, str], *more: str) -> Process:
        """It gets two descriptors: its channel, and a lifeline on which nothing is sent, and which closes as we die."""
        ours, theirs = socket.socketpair()
        lifeline, their_lifeline = socket.socketpair()
        environment = with_own_variables(self._environment, variables)
        with theirs, their_lifeline:
            descriptors = [theirs.fileno(), their_lifeline.fileno()]
            code = _START.format(package=PACKAGE, part=part)
            popen = subprocess.Popen(
                [self._python, "-u", "-c", code, str(self._release), *map(str, descriptors), *more],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="backslashreplace",
                # Triton's Python would encode them as ASCII.
                env={name: value.encode(errors="surrogateescape") for name, value in environment.items()},
            )
        return Process(popen, ours, lifeline, self.log, on_exit)


class Process:
    """Its channel ends as soon as it exits, even if its children still hold the socket."""

    def __init__(
        self,
        popen: subprocess.Popen[str],
        sock: socket.socket,
        lifeline: socket.socket,
        log: ReleaseLog,
        on_exit: Callable[[], None],
    ) -> None:
        self.channel = wire.Channel(sock)
        self.group = popen.pid
        self._popen = popen
        self._lifeline = lifeline
        self._copier = threading.Thread(target=log.copy_from, args=(popen.stdout,), daemon=True)
        self._copier.start()
        self._watcher = threading.Thread(target=self._watch, args=(on_exit,), daemon=True)
        self._watcher.start()

    def _watch(self, on_exit: Callable[[], None]) -> None:
        self._popen.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.group, signal.SIGKILL)
        self.channel.sock.shutdown(socket.SHUT_RDWR)
        on_exit()

    def resident_bytes(self) -> int:
        return resident_bytes(members_of([self.group]))

    def is_computing(self) -> bool:
        return any(fields[_STATE] == b"R" for fields in _stats(members_of([self.group])))

    def kill(self) -> None:
        """Unlike `stop`, any thread may call it."""
        self._popen.kill()

    def stop(self, grace_s: float = 0) -> str:
        """End it, unless it ends by itself within `grace_s`. Returns how it ended."""
        if grace_s:
            self.channel.sock.shutdown(socket.SHUT_RDWR)
            self._watcher.join(grace_s)
        self.kill()
        self._watcher.join()
        self._copier.join(LAST_OUTPUT_S)  # a process that has left the group can hold the pipe for ever
        self.channel.sock.close()
        self._lifeline.close()
        code = self._popen.returncode
        return str(signal.strsignal(-code)) if code < 0 else f"exit code {code}"


def members_of(groups: Collection[int]) -> Iterator[int]:
    """The processes of these process groups."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if groups else ())):
        with contextlib.suppress(OSError):  # it has just exited
            if os.getpgid(pid) in groups:
                yield pid


def resident_bytes(pids: Iterable[int]) -> int:
    return sum(int(fields[_RESIDENT_PAGES]) for fields in _stats(pids)) * mmap.PAGESIZE


def _stats(pids: Iterable[int]) -> Iterator[list[bytes]]:
    """The fields of /proc/PID/stat that follow the name."""
    for pid in pids:
        with contextlib.suppress(OSError):
            yield Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def with_own_variables(servers: dict[str, str], own: dict[str, str]) -> dict[str, str]:
    """The server's tracking credentials go to no other tracking server, and do not override a deployment's."""
    uris = {each[TRACKING_URI].rstrip("/") for each in (servers, own) if each.get(TRACKING_URI)}
    if len(uris) > 1 or own.keys() & TRACKING_CREDENTIALS:
        servers = {name: value for name, value in servers.items() if name not in TRACKING_CREDENTIALS}
    return {**servers, **own}


def _environment(python: str, manifest: dict[str, Any], gpu: str | None) -> dict[str, str]:
    variables = {**_DEFAULTS, **child_environment()}
    variables["PATH"] = os.pathsep.join([os.path.dirname(python), variables.get("PATH", "")])
    variables = conda.activated(python, variables)
    if manifest["threads"]:
        variables.update(dict.fromkeys(_THREAD_POOLS, str(manifest["threads"])))
    if manifest["inter_op_threads"]:
        variables["TF_NUM_INTEROP_THREADS"] = str(manifest["inter_op_threads"])
    if gpu is not None:
        # Triton counts only the devices that it was allowed to see.
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(gpu)] if visible else gpu
    elif manifest["device"] == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables
