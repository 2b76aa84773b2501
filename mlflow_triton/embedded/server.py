"""The server behind `triton:/local`, and the same server in the foreground."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import json
import logging
import os
import secrets
import signal
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import filelock

from .. import progress
from ..errors import InvalidState, TimedOut, Unavailable
from ..transports.access import KEY_HEADER
from ..transports.http import HttpTransport
from ..transports.protocol import Address
from . import process

log = logging.getLogger(__name__)

START_TIMEOUT_S = 1800  # it loads every model first, and may have to build their environments
MAX_LOG_BYTES = 50 << 20
RESTRICTED = "model-repository,shared-memory,logging,trace"
"""The calls with which another user of this machine could have the server run code, or read or write files."""
_LOOPBACK = ("127.0.0.1", "localhost")


@dataclasses.dataclass(frozen=True)
class State:
    pid: int
    regions: str
    """The prefix of its shared memory. It is on its command line, and so tells it from another process."""
    http_port: int
    grpc_port: int
    metrics_port: int
    started: bool = False
    format_version: int = 1

    @property
    def address(self) -> Address:
        return Address("http", "127.0.0.1", self.http_port)


def repository(home: Path) -> Path:
    folder = home / "repository"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def log_file(home: Path) -> Path:
    return home / "server.log"


def key_file(home: Path) -> Path:
    return home / "server.key"


def _new_key(home: Path) -> str:
    key = secrets.token_hex(24)
    with tempfile.NamedTemporaryFile("w", dir=home, delete=False) as file:  # only its owner can read it
        file.write(key)
    os.replace(file.name, key_file(home))
    return key


def with_key(home: Path, addresses: list[Address]) -> list[Address]:
    """The addresses, with the key and the gRPC port added to any that is our own running server's."""
    state = running(home) if any(each.host in _LOOPBACK for each in addresses) else None
    if state is None:
        return addresses
    try:
        key = key_file(home).read_text()
    except OSError:  # it is someone else's, or an older version of this package started it
        key = None
    grpc = Address("grpc", "127.0.0.1", state.grpc_port, key=key)
    ours = {
        ("http", state.http_port): dataclasses.replace(state.address, key=key, grpc=grpc),
        ("grpc", grpc.port): grpc,
    }
    return [ours.get((each.scheme, each.port), each) if each.host in _LOOPBACK else each for each in addresses]


def _read(home: Path) -> State | None:
    try:
        return State(**json.loads((home / "server.json").read_text()))
    except (OSError, ValueError, TypeError):
        return None


def _write(home: Path, state: State) -> None:
    (home / "server.json.new").write_text(json.dumps(dataclasses.asdict(state)))
    os.replace(home / "server.json.new", home / "server.json")


def running(home: Path) -> State | None:
    state = _read(home)
    return state if state and process.is_running(state.pid, state.regions) else None


def ensure_running(home: Path) -> State:
    state = running(home)
    if state and state.started:
        return state
    repository(home)
    with filelock.FileLock(home / "server.lock"):
        for _ in range(3):  # another program can take a port between our choosing and Triton binding it
            state = running(home) or _start(home)
            if _wait_until_up(state):
                state = dataclasses.replace(state, started=True)
                _write(home, state)
                return state
    tail = log_file(home).read_text(errors="replace")[-3000:]
    raise InvalidState(f"The embedded server did not start. The end of {log_file(home)}:\n{tail}")


def _start(home: Path) -> State:
    last = _read(home)
    if last:
        process.stop(last.pid, last.regions)  # what a killed server left
    if log_file(home).exists() and log_file(home).stat().st_size > MAX_LOG_BYTES:
        os.replace(log_file(home), home / "server.log.1")
    ports = process.free_ports(3)
    with log_file(home).open("ab") as output:
        # One broken model must not keep the others down.
        extra = ["--exit-on-error=false"]
        restriction = f"{RESTRICTED}:{KEY_HEADER}={_new_key(home)}"
        secret = {"--http-restricted-api": restriction, "--grpc-restricted-protocol": restriction}
        server, regions = process.start(
            str(repository(home)), ports, extra=extra, secret_flags=secret, stdout=output, stderr=output, cwd=home
        )
    state = State(server.pid, regions, http_port=ports[0], grpc_port=ports[1], metrics_port=ports[2])
    _write(home, state)
    log.info("Starting the embedded server at %s. `mlflow-triton server stop` stops it.", state.address)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # it is meant to outlive us
        del server
    return state


def _wait_until_up(state: State) -> bool:
    """False if it has exited."""
    transport = HttpTransport(state.address, settings=None)
    deadline = time.monotonic() + START_TIMEOUT_S
    time.sleep(0.05)
    with contextlib.closing(transport), progress.step("Waiting for the embedded server"):
        while process.is_running(state.pid, state.regions):
            with contextlib.suppress(Unavailable):
                transport.ready()
                return True
            if time.monotonic() > deadline:
                raise TimedOut("The embedded server is still loading its models. See `mlflow-triton server logs`.")
            time.sleep(0.05)
    return False


def stop(home: Path) -> bool:
    """Returns whether it was running."""
    state = _read(home)
    if state is None:
        return False
    was_running = process.is_running(state.pid, state.regions)
    process.stop(state.pid, state.regions)  # before the lock, which a slow start would hold
    with filelock.FileLock(home / "server.lock"):
        state = _read(home) or state
        process.stop(state.pid, state.regions)
        (home / "server.json").unlink(missing_ok=True)
        key_file(home).unlink(missing_ok=True)
    return was_running


def run(repository_address: str, port: int, host: str, extra: Sequence[str]) -> int:
    """Serve until interrupted. Returns the exit code."""

    def end_with_us() -> None:
        ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG

    restricted = {flag.partition("=")[0] for flag in extra} >= {"--http-restricted-api", "--grpc-restricted-protocol"}
    if host not in (*_LOOPBACK, "::1") and not restricted:
        log.warning(
            "Whoever can reach %s can load a model, and so run code as you. To prevent that, add "
            "--http-restricted-api=%s:HEADER=KEY and the same for --grpc-restricted-protocol.",
            host,
            RESTRICTED,
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server, regions = process.start(repository_address, range(port, port + 3), host, extra, preexec_fn=end_with_us)
    try:
        return server.wait()
    except KeyboardInterrupt:
        return 0
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        process.stop(server.pid, regions)
