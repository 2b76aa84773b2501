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

_drawing: list[_Reporter] = []
"""The steps that want the terminal's last line. The newest gets it."""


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
    reporter = _Reporter(what, detail)
    reporter.start()
    try:
        yield
    finally:
        reporter.done.set()
        reporter.join()


class _Reporter(threading.Thread):
    def __init__(self, what: str, detail: Callable[[], str]) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self._what = what
        self._detail = detail
        self._started_at = time.monotonic()

    def run(self) -> None:
        if self.done.wait(ANNOUNCE_AFTER_S):
            return
        log.info("%s.", self._what)
        # A program that has set up logging gets log lines, since its handlers would not erase a drawn line.
        if sys.stderr is not None and sys.stderr.isatty() and not logging.getLogger().handlers:
            self._draw()
        else:
            self._log()

    def _updates(self) -> Iterator[tuple[float, str]]:
        """The seconds so far and the detail, a few times a second until the step ends."""
        while not self.done.wait(REDRAW_EVERY_S):
            yield time.monotonic() - self._started_at, one_line(self._detail())

    def _draw(self) -> None:
        _drawing.append(self)
        try:
            for spinner, (seconds, detail) in zip(itertools.cycle("|/-\\"), self._updates()):
                if self is max(_drawing, key=lambda reporter: reporter._started_at):
                    _replace_last_line(f"  {spinner} {seconds:.0f} s  {detail}")
        finally:
            _drawing.remove(self)
            _replace_last_line("")

    def _log(self) -> None:
        logged_at = 0.0
        logged_word = ""
        for seconds, detail in self._updates():
            word = detail.partition(" ")[0]
            is_news = word != logged_word and seconds >= LOG_DETAIL_AFTER_S
            if is_news or seconds - logged_at >= REMIND_EVERY_S:
                log.info("%s: %s (%.0f s)", self._what, detail or "still working", seconds)
                logged_at = seconds
                logged_word = word


def _replace_last_line(text: str) -> None:
    """A line that wrapped could not be erased, so it is cut to the terminal's width."""
    try:
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except OSError:
        columns = 80
    print(f"{_CLEAR_LINE}{text[: columns - 1]}\r", end="", file=sys.stderr, flush=True)
