"""The lines in the server's log that say how far a load has come. The server writes them, and a client reads them."""

from __future__ import annotations

from typing import Callable

from .log_lines import LINE, ReleaseLog

Report = Callable[[str], None]
"""Takes the phase that starts now, such as "installing 42 packages"."""

_START = "INFO loading: "


def reporter(name: str, release: str) -> Report:
    """Writes the phases of one release of the deployment `name` to the log."""
    log = ReleaseLog(name, release)
    return lambda phase: log.write(phase, _START)


def from_worker(phase: str) -> None:
    """The report of a worker, whose output the host copies to the log."""
    print(f"{_START}{phase}", flush=True)


def ignore(phase: str) -> None:
    """The report of a caller that has no use for phases."""


def found_in(log: str, release: str) -> list[str]:
    """The phases that a part of the log has for one release."""
    texts = (line["text"] for line in LINE.finditer(log) if line["release"] == release)
    return [text.removeprefix(_START)[:100] for text in texts if text.startswith(_START)]
