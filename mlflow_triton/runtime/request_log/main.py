"""The writer's process. It outlives the host for long enough to write what it has."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import signal
import socket
import threading
import time
from pathlib import Path

from .. import wire
from ..errors import headline


def run(release: str, descriptor: str, lifeline: str, name: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a service manager sends them to all of the server's processes
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_after_the_host, args=(int(lifeline),), daemon=True).start()
    channel = wire.Channel(socket.socket(fileno=int(descriptor)))
    _, setup = channel.receive()
    try:
        from .writer import Writer
    except ImportError as error:
        channel.send(wire.STORED, (0, 0, f"{headline(error)}. The model's environment needs pandas and pyarrow."))
        return
    writer = Writer(channel, name, Path(release).name, **setup)
    gc.freeze()
    gc.set_threshold(100_000)  # entries are many small objects without cycles, so collecting finds nothing
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            left_s = writer.due - time.monotonic()
            if left_s <= 0:
                writer.flush()
            elif channel.has_message(None if left_s == math.inf else left_s):
                kind, body = channel.receive()
                if kind == wire.END:
                    break
                writer.add(*body)
    writer.flush()


def _exit_after_the_host(lifeline: int) -> None:
    """A store that hangs must not keep us."""
    os.read(lifeline, 1)
    time.sleep(wire.FLUSH_S)
    os._exit(1)
