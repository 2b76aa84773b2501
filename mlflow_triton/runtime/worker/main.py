"""The process that holds the model: it loads it, says whether that worked, and then answers until the host goes."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib.machinery
import json
import logging
import os
import signal
import socket
from pathlib import Path
from typing import Any

from .. import CANNOT_BATCH, ROWS_INTERACT, phases, wire
from ..errors import why_not_loaded


def run(release: str, descriptor: str, lifeline: str, name: str, measured: str) -> None:
    _die_with_the_host(int(lifeline))
    _show_logging()
    _write_no_bytecode_under(os.path.dirname(release))
    sock = socket.socket(fileno=int(descriptor))
    sock.set_inheritable(False)
    channel = wire.Channel(sock)
    report = phases.from_worker
    report("loading the model")
    try:
        # Imported here, so that the host is told of a broken environment.
        from . import loading, serving

        model = loading.load(name, Path(release), report, json.loads(measured))
    except BaseException as error:
        channel.send(wire.NOT_LOADED, f"The model did not load. {why_not_loaded(error)}")
        return
    if model.cannot_batch:
        channel.send(wire.NOT_LOADED, f"{CANNOT_BATCH}: {ROWS_INTERACT}. {model.cannot_batch}")
        return
    _show_logging_under_null_handlers()
    model.tracing.start()
    server = serving.Server(channel, model)
    gc.freeze()  # else each full collection walks every imported module, in the middle of a request
    channel.send(wire.LOADED, (model.concurrency, model.timings, model.tracing.is_on))
    with contextlib.suppress(EOFError, ConnectionError):
        server.serve()
    model.tracing.flush()
    signal.alarm(wire.EXIT_GRACE_S)  # the host's own limit allows for the flush


def _die_with_the_host(lifeline: int) -> None:
    """Have Linux kill our whole process group once the lifeline closes. A hung model would never notice by itself."""
    os.set_inheritable(lifeline, False)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _show_logging() -> None:
    """As the handler of last resort, so that a model's own `basicConfig` still works, and no line comes twice."""
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
    logging.getLogger().setLevel(logging.INFO)


def _show_logging_under_null_handlers() -> None:
    """A library's NullHandler keeps the last resort from being used. By now, the model has made its own choices."""
    ours = logging.lastResort
    assert ours is not None

    def has_no_other(record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            if any(each is not ours and type(each) is not logging.NullHandler for each in logger.handlers):
                return False
            logger = logger.parent if logger.propagate else None
        return True

    ours.addFilter(has_no_other)
    logging.getLogger().addHandler(ours)


def _write_no_bytecode_under(folder: str) -> None:
    """New files in the repository make a polling server reload, and may belong to another user."""
    loader: Any = importlib.machinery.SourceFileLoader
    write = loader.set_data

    def write_unless_in_folder(self: Any, path: str, data: bytes, **options: Any) -> None:
        if not path.startswith(folder):
            write(self, path, data, **options)

    loader.set_data = write_unless_in_folder
