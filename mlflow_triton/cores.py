"""Keeping all threads of this process on one core.

Only one of them runs Python at a time. When they are spread over several cores, each passing of the GIL wakes another
core with cold caches, which more than halves the gateway's rate.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time

MOVE_EVERY_S = 1
_allowed: set[int] = set()


def share_one() -> None:
    """Linux still chooses the core, since one thread stays free and the others follow it."""
    if sys.platform == "linux":
        _allowed.update(os.sched_getaffinity(0))
        threading.Thread(target=_lead, daemon=True).start()


def release(child: int) -> None:
    """Give all the cores back to a process that has just been started."""
    if _allowed:
        _set(child, _allowed)


def _lead() -> None:
    """A thread that wakes is put on an idle core, if there is one."""
    current_core = ctypes.CDLL(None).sched_getcpu
    while True:
        core = {current_core()}
        for thread in set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}:
            _set(thread, core)
        time.sleep(MOVE_EVERY_S)


def _set(thread: int, cores: set[int]) -> None:
    with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
        os.sched_setaffinity(thread, cores)
