"""The process that holds the model: it loads it, says whether that worked, and then answers until the host goes."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.machinery
import json
import signal
import socket
from pathlib import Path
from typing import Any

from .. import CANNOT_BATCH, ROWS_INTERACT, phases, wire
from ..errors import why_not_loaded

_PR_SET_PDEATHSIG = 1


def run(release: str, name: str, descriptor: str, measured: str) -> None:
    with contextlib.suppress(AttributeError):  # only Linux has it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung model would never see the socket close
    _write_no_bytecode_under(release)
    sock = socket.socket(fileno=int(descriptor))
    sock.set_inheritable(False)
    channel = wire.Channel(sock)
    report = phases.reporter(name, Path(release).name)
    report("loading the model")
    try:
        # Imported here, so that the host is told of a broken environment.
        from . import loading, serving

        model = loading.load(Path(release), report, json.loads(measured))
    except BaseException as error:
        channel.send(wire.NOT_LOADED, f"The model did not load. {why_not_loaded(error)}")
        return
    if model.cannot_batch:
        channel.send(wire.NOT_LOADED, f"{CANNOT_BATCH}: {ROWS_INTERACT}. {model.cannot_batch}")
        return
    server = serving.Server(channel, model)
    gc.freeze()  # else each full collection walks every imported module, in the middle of a request
    channel.send(wire.LOADED, (model.concurrency, model.timings))
    with contextlib.suppress(EOFError, ConnectionError):
        server.serve()


def _write_no_bytecode_under(folder: str) -> None:
    """New files in the repository make a polling server reload, and may belong to another user."""
    loader: Any = importlib.machinery.SourceFileLoader
    write = loader.set_data

    def write_unless_in_folder(self: Any, path: str, data: bytes, **options: Any) -> None:
        if not path.startswith(folder):
            write(self, path, data, **options)

    loader.set_data = write_unless_in_folder
