"""Telling the user what a slow step is doing."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from .text import one_line

log = logging.getLogger(__name__)

QUIET_S = 0.5
REDRAW_S = 0.2
REMINDER_S = 15.0
_SPINNER = "|/-\\"
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def step(what: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """Report a step while it runs, such as "Downloading models:/m/1". `detail` says how far it has come.

    A step that ends within half a second is not reported. A terminal gets one line that is redrawn. A log gets a
    line whenever `detail` starts with another word, and a reminder every 15 s.
    """
    if not log.isEnabledFor(logging.INFO):
        yield
        return
    done = threading.Event()
    on_terminal = sys.stderr is not None and sys.stderr.isatty() and not logging.getLogger().handlers
    reporter = threading.Thread(target=_report, args=(what, detail, done, on_terminal), daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _report(what: str, detail: Callable[[], str], done: threading.Event, on_terminal: bool) -> None:
    started = time.monotonic()
    if done.wait(QUIET_S):
        return
    log.info("%s.", what)
    logged_at, logged_phase, turn = started, "", 0
    while not done.wait(REDRAW_S):
        now, text, turn = time.monotonic(), one_line(detail()), turn + 1
        line = f"{text or 'working'} ({now - started:.0f} s)"
        phase = text.partition(" ")[0]
        if on_terminal:
            print(f"{_CLEAR_LINE}  {_SPINNER[turn % 4]} {line[:74]}", end="\r", file=sys.stderr, flush=True)
        elif phase != logged_phase or now - logged_at > REMINDER_S:
            log.info("  %s", line)
            logged_at, logged_phase = now, phase
    if on_terminal:
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
