"""Servers that poll their repository, and take no load calls."""

from __future__ import annotations

import ctypes
import logging
import os
import select
import sys

from ..errors import NoModelControl
from ..transports.protocol import ControlTransport
from .target import Target

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 15  # Triton's default
_IN_OPEN = 0x20


def confirm(target: Target, replica: ControlTransport) -> None:
    """Raise unless the server polls. Its interface answers just the same when it loads nothing at all."""
    mode = target.settings.control_mode
    if mode == "poll" or (not mode and target.repository.shares_disk and _is_scanned(target.repository.location())):
        return
    raise NoModelControl(
        f"Triton at {replica.address} takes no load calls, and is not known to poll its repository. Start it with "
        "--model-control-mode=explicit --load-model='*'. If it is in poll mode, set TRITON_CONTROL_MODE=poll."
    )


def _is_scanned(folder: str) -> bool:
    """Whether a process on this host opens the folder within one poll interval."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    watch = libc.inotify_init1(os.O_CLOEXEC)
    if watch < 0:
        return False
    with open(watch, "rb", buffering=0) as events:
        if libc.inotify_add_watch(watch, os.fsencode(folder), _IN_OPEN) < 0:
            return False
        log.info("The server takes no load calls. Watching for up to %d s whether it polls.", POLL_INTERVAL_S)
        return bool(select.select([events], [], [], POLL_INTERVAL_S + 1)[0])
