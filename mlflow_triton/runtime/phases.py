"""The lines in the server's log that say how far a load has come. The server writes them, and a client reads them."""

from __future__ import annotations

import re
import sys
from typing import Callable

Report = Callable[[str], None]
"""Takes the phase that starts now, such as "installing 42 packages"."""


def reporter(name: str, release: str) -> Report:
    """Writes the phases of one release of the deployment `name` to the log."""

    def report(phase: str) -> None:
        sys.stderr.write(f"mlflow-triton: loading {name}/{release}: {phase}\n")  # one write: others share the log
        sys.stderr.flush()

    return report


def ignore(phase: str) -> None:
    """The report of a caller that has no use for phases."""


def found_in(log: str, release: str) -> list[str]:
    """The phases that a part of the log has for one release."""
    return re.findall(rf"mlflow-triton: loading [^/\n]+/{re.escape(release)}: (.{{1,100}})\n", log)
