"""A release's lines in the server's log. The server writes them, and a client picks them out."""

from __future__ import annotations

import contextlib
import datetime
import re
import sys
from typing import IO

from . import secrets
from .redaction import printable, redact

MAX_LINE_CHARS = 1 << 20
LINE = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z (?P<name>[^/\n]+)/(?P<release>\S+) (?P<text>.*)")


class ReleaseLog:
    """Starts each line with the time, the deployment and the release."""

    def __init__(self, name: str, release: str) -> None:
        self._source = f"{name}/{release}"

    def info(self, text: str) -> None:
        self.write(text, "INFO ")

    def warning(self, text: str) -> None:
        self.write(text, "WARNING ")

    def error(self, text: str) -> None:
        self.write(text, "ERROR ")

    def write(self, text: str, start: str = "") -> None:
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds").removesuffix("+00:00")
        lines = filter(str.strip, printable(redact(secrets.hidden(text))).split("\n"))
        # One write, since others share the log. A full disk must not fail a request.
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write("".join(f"{now}Z {self._source} {start}{line}\n" for line in lines).encode())
            sys.stderr.buffer.flush()

    def copy_from(self, pipe: IO[str]) -> None:
        """Write all that a process prints into this pipe, until it closes."""
        with pipe:
            while line := pipe.readline(MAX_LINE_CHARS):
                self.write(line)
