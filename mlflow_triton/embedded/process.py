"""Starting tritonserver, and stopping it so that nothing is left."""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from .. import cores
from ..runtime import PACKAGE, wire
from . import hidden_flags, install

STOP_TIMEOUT_S = 15
_LOG_WRITER = f"{PACKAGE}.request_log"


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in sockets]


def start(
    repository: str,
    ports: Sequence[int],
    host: str = "127.0.0.1",
    extra: Sequence[str] = (),
    secret_flags: Mapping[str, str] | None = None,
    **popen: Any,
) -> tuple[subprocess.Popen[bytes], str]:
    """Start a server on the HTTP, gRPC and metrics ports. Returns it and the prefix of its shared memory."""
    installation = install.ensure(repository)
    regions = f"mlflow_triton_server_{uuid.uuid4().hex[:12]}_"
    command = [
        str(installation.binary),
        "--id=mlflow-triton",
        f"--model-repository={repository}",
        f"--backend-directory={installation.folder / 'backends'}",
        f"--cache-directory={installation.binary.parents[1] / 'caches'}",
        f"--backend-config=python,shm-region-prefix-name={regions}",
        "--exit-timeout-secs=2",  # idle keep-alive connections use all of it
        "--allow-gpu-metrics=false",
        "--pinned-memory-pool-byte-size=0",
    ]
    for protocol, port in zip(("http", "grpc", "metrics"), ports):
        command += [f"--{protocol}-address={host}", f"--{protocol}-port={port}"]
    if not any(flag.startswith("--model-control-mode") for flag in extra):
        command += ["--model-control-mode=explicit", "--load-model=*"]
    # Its own session marks every process that it starts, whichever of them die first.
    popen.update(env=installation.environment(), stdin=subprocess.DEVNULL, start_new_session=True)
    if secret_flags:
        server = hidden_flags.start([*command, *extra], secret_flags, **popen)
    else:
        server = subprocess.Popen([*command, *extra], **popen)
    cores.release(server.pid)
    return server, regions


def _session(leader: int, regions: str) -> list[psutil.Process]:
    """The living processes of the server's session."""
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    # After a reboot, the number may be someone else's. Triton and its Python processes name the regions.
    return members if any(is_running(process.pid, regions) for process in members) else []


def is_running(pid: int, regions: str) -> bool:
    try:
        return regions in " ".join(psutil.Process(pid).cmdline())
    except psutil.Error:
        return False


def stop(pid: int, regions: str) -> None:
    members = _session(pid, regions)
    if is_running(pid, regions):
        os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while is_running(pid, regions) and time.monotonic() < deadline:
        time.sleep(0.05)
    members += _session(pid, regions)
    writers = [process for process in members if is_running(process.pid, _LOG_WRITER)]
    for process in set(members).difference(writers):
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + wire.FLUSH_S  # a writer ends by itself once its host has gone, after its last file
    for process in members:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline + 5:
                time.sleep(0.01)
            process.kill()
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)
    for region in glob.glob(f"/dev/shm/{regions}*"):
        os.unlink(region)
