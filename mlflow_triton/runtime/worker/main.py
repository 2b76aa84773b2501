"""The process that holds the model: it loads it, says whether that worked, and then answers until the host goes."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.machinery
import signal
import socket
from pathlib import Path
from typing import Any

from .. import phases, wire
from ..errors import why_not_loaded

_PR_SET_PDEATHSIG = 1


def run(release: str, name: str, descriptor: str) -> None:
    with contextlib.suppress(AttributeError):  # only Linux has it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung model would never see the socket close
    _write_no_bytecode_under(release)
    sock = socket.socket(fileno=int(descriptor))
    sock.set_inheritable(False)
    report = phases.reporter(name, Path(release).name)
    report("loading the model")
    try:
        from .handler import Handler  # imported here, so that the host is told of a broken environment

        handler = Handler(Path(release), report)
    except BaseException as error:
        wire.send(sock, {"error": why_not_loaded(error)})
        return
    if handler.cannot_batch:
        wire.send(sock, {"cannot_batch": handler.cannot_batch})
        return
    gc.freeze()  # else each full collection walks every imported module, in the middle of a request
    wire.send(sock, {})
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            wire.send(sock, handler.answer(wire.receive(sock)))


def _write_no_bytecode_under(folder: str) -> None:
    """New files in the repository make a polling server reload, and may belong to another user."""
    loader: Any = importlib.machinery.SourceFileLoader
    write = loader.set_data

    def write_unless_in_folder(self: Any, path: str, data: bytes, **options: Any) -> None:
        if not path.startswith(folder):
            write(self, path, data, **options)

    loader.set_data = write_unless_in_folder
