"""`mlflow-triton logs` and `mlflow-triton server logs`."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import click

from ..runtime.log_lines import LINE
from ..runtime.redaction import printable
from .base import Command

_TRITONS_LINE = r"[IWE]\d{4} [\d:.]+ +\d+ \S+\] "
_POLL_S = 0.2

lines_option = click.option(
    "-n", "--lines", type=click.IntRange(0), default=200, show_default=True, help="How many last lines."
)
follow_option = click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")


@click.command(cls=Command)
@click.argument("name")
@lines_option
@follow_option
@click.option("-t", "--target", default="triton:/local", hidden=True)
def logs(name: str, lines: int, follow: bool, target: str) -> None:
    """Print one deployment's lines from the log of the server behind triton:/local."""
    from .. import settings
    from ..record import RECORD, check_name
    from ..transports.addresses import LOCAL_TARGET

    check_name(name, ours=False)
    if target.rstrip("/") != LOCAL_TARGET:
        raise click.ClickException(
            f"Only the log of {LOCAL_TARGET} can be read from here. Search your server's output for ' {name}/'."
        )
    quoted = re.escape(name)
    by_triton = re.compile(rf"{_TRITONS_LINE}.*('{quoted}'|loading: {quoted}:\d)")

    def is_wanted(line: str) -> bool:
        ours = LINE.match(line)
        return ours["name"] == name if ours else by_triton.match(line) is not None

    is_deployed = (settings.home() / "repository" / name / RECORD).exists()
    if not is_deployed and not follow:
        with _log_file().open("rb") as file:
            if not any(map(is_wanted, _whole_lines(file))):
                raise click.ClickException(
                    f"{LOCAL_TARGET} has no deployment {name!r}, and its log has no line of one."
                )
    print_log(lines, follow, is_wanted)


def print_log(lines: int, follow: bool, is_wanted: Callable[[str], bool] | None = None) -> None:
    path = _log_file()
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):  # the usual end of --follow
        file = stack.enter_context(path.open("rb"))
        click.echo(printable("".join(collections.deque(filter(is_wanted, _whole_lines(file)), lines))), nl=False)
        while follow:
            time.sleep(_POLL_S)
            click.echo(printable("".join(filter(is_wanted, _whole_lines(file)))), nl=False)
            with contextlib.suppress(FileNotFoundError):
                if not os.path.samestat(path.stat(), os.fstat(file.fileno())):  # a server's start has rotated it
                    file = stack.enter_context(path.open("rb"))


def _log_file() -> Path:
    from .. import embedded, settings

    path = embedded.log_file(settings.home())
    if not path.exists():
        raise click.ClickException("There is no log yet: nothing has used the target triton:/local.")
    return path


def _whole_lines(file: BinaryIO) -> Iterator[str]:
    """A line that is still being written is left for the next call."""
    for line in file:
        if not line.endswith(b"\n"):
            file.seek(-len(line), os.SEEK_CUR)
            return
        yield line.decode(errors="replace")
