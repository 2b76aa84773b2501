"""Telling the user what a slow step is doing."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from .text import one_line

log = logging.getLogger(__name__)

ANNOUNCE_AFTER_S = 0.5
LOG_DETAIL_AFTER_S = 2.0
REMIND_EVERY_S = 15.0
REDRAW_EVERY_S = 0.2
_CLEAR_LINE = "\r\x1b[K"

_drawing: list[float] = []
"""When each step that wants the terminal's last line started. The newest gets it."""


@contextlib.contextmanager
def step(what: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """Report a step while it runs, such as "Downloading models:/m/1". `detail` says how far it has come.

    A step that ends within half a second is not reported. A longer one is named in one line. Below that, a terminal
    gets a line that is redrawn, and erased at the end. From the third second on, a log gets a line whenever `detail`
    starts with another word, and a reminder every 15 s. Steps may be nested, and may run in several threads.
    """
    if not log.isEnabledFor(logging.INFO):
        yield
        return
    done = threading.Event()
    reporter = threading.Thread(target=_report, args=(what, detail, time.perf_counter(), done), daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _report(what: str, detail: Callable[[], str], started_at: float, done: threading.Event) -> None:
    def updates() -> Iterator[tuple[float, str]]:
        """The seconds so far and the detail, a few times a second until the step ends."""
        while not done.wait(REDRAW_EVERY_S):
            yield time.perf_counter() - started_at, one_line(detail())

    if done.wait(ANNOUNCE_AFTER_S):
        return
    log.info("%s.", what)
    # A program that has set up logging gets log lines, since its handlers would not erase a drawn line.
    if hasattr(sys.stderr, "isatty") and sys.stderr.isatty() and not logging.getLogger().handlers:
        _draw(started_at, updates())
    else:
        _log(what, updates())


def _draw(started_at: float, updates: Iterator[tuple[float, str]]) -> None:
    _drawing.append(started_at)
    try:
        for spinner, (seconds, detail) in zip(itertools.cycle("|/-\\"), updates):
            if started_at == max(_drawing):
                _replace_last_line(f"  {spinner} {seconds:.0f} s  {detail}")
    finally:
        _drawing.remove(started_at)
        _replace_last_line("")


def _log(what: str, updates: Iterator[tuple[float, str]]) -> None:
    logged_at = 0.0
    logged_word = ""
    for seconds, detail in updates:
        word = detail.partition(" ")[0]
        is_news = word != logged_word and seconds >= LOG_DETAIL_AFTER_S
        if is_news or seconds - logged_at >= REMIND_EVERY_S:
            log.info("%s: %s (%.0f s)", what, detail or "still working", seconds)
            logged_at = seconds
            logged_word = word


def _replace_last_line(text: str) -> None:
    """A line that wrapped could not be erased, so it is cut to the terminal's width."""
    try:
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except OSError:
        columns = 80
    print(f"{_CLEAR_LINE}{text[: columns - 1]}\r", end="", file=sys.stderr, flush=True)
