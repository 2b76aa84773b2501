"""An installer's failure in a few lines: what failed, why, and what to do about it."""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Iterator

NO_UV = "Install uv on the server."
NO_PYTHON = "Install it, or set env=<a Python that has the model's requirements>."
BAD_REQUIREMENTS = "Correct the model's requirements or the package index, or set env=<a Python that has them>."
BAD_CONDA = "Correct the model's conda.yaml or conda's channels, or set the server's MLFLOW_TRITON_CONDA to none."
_NO_INDEX = "Check that the package index can be reached, or set env=packed to send the wheels with the model."
IN_THE_LOG = "The server's log has the details."
"""How an error ends if the load has failed before the model's worker was started."""

# What uv and pip put before an error and each of its causes. uv's marks differ between its versions.
_CAUSE = re.compile(r"^ {0,2}(?:error:|ERROR:|cause:|Caused by:|(?:error|critical) +libmamba|×|├─▶|╰─▶) ", re.MULTILINE)
_HINT = re.compile(r"^\s*(?:hint|help): ", re.MULTILINE)


class ToolFailed(RuntimeError):
    """A program that we ran has failed. `what` it was to do continues the words "Could not"."""

    def __init__(self, what: str, output: str) -> None:
        super().__init__(f"Could not {what}:\n{output[-4000:]}")
        self.what = what
        self.output = output


@contextlib.contextmanager
def summarised() -> Iterator[None]:
    """Replace an installer's output with its reason. The output stays in the error's cause."""
    try:
        yield
    except ToolFailed as error:
        raise ToolFailed(error.what, _reason(error.output)) from error


@contextlib.contextmanager
def with_remedy(remedy: str) -> Iterator[None]:
    try:
        yield
    except ToolFailed as error:
        if remedy == BAD_REQUIREMENTS and error.output.startswith(("Failed to fetch", "Request failed")):
            remedy = _NO_INDEX
        raise RuntimeError(f"{error}\n{remedy}") from error


def is_of_server(message: str) -> bool:
    """Whether a load has failed for want of a tool, an index or room, so that another server might succeed."""
    return IN_THE_LOG in message and (BAD_REQUIREMENTS not in message or "(os error " in message)


def _reason(output: str) -> str:
    """The first error and its last cause, on one line. Warnings come before those, and hints after them."""
    before, *causes = _CAUSE.split(output)
    causes = [_HINT.split(cause)[0].strip() for cause in causes or [before]]
    if "[stdout]" in causes[-1] or "[stderr]" in causes[-1]:  # a package's build, whose last line says why it failed
        causes[-1] = causes[-1].splitlines()[-1].strip()
    reason = causes[0] if causes[0].startswith(causes[-1]) else f"{causes[0]}: {causes[-1]}"
    return textwrap.shorten(reason, 500, placeholder=" ...")
