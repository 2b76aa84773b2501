"""Options and output that the commands share."""

from __future__ import annotations

import json
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

import click

from ..runtime import DataError
from ..runtime.redaction import printable

SCALINGS = ("none", "inception", "vgg", "imagenet")  # those of inference/images.py, which is slow to import

target_option = click.option(
    "-t",
    "--target",
    default="triton",
    metavar="TARGET",
    help="triton (the default: the server at TRITON_URL), triton://ADDRESS, or triton:/local for the embedded server.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Print the plan, and change nothing.")


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return dict(json.loads(text)) if text else None
    except (ValueError, TypeError) as error:
        raise click.BadParameter('it must be a JSON object, such as {"threshold": 0.7}') from error


def _encoding(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    if not name:
        return None
    from ..text import check_encoding

    try:
        return check_encoding(name)
    except DataError as error:
        raise click.BadParameter(str(error)) from error


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options of the commands that score files."""
    for option in (
        click.option("--params", callback=_json_object, help="The model's params, as a JSON object."),
        click.option("--header/--no-header", default=None, help="Whether CSV files have one. Default: detected."),
        click.option("--date-format", help="How dates are written, such as %d/%m/%Y."),
        click.option("--encoding", callback=_encoding, help="Of text files, such as windows-1251. Default: detected."),
        click.option("--scaling", type=click.Choice(SCALINGS), default="none", help="How to scale pixels."),
        click.option("--top-k", type=click.IntRange(1), help="Give the best classes, with score, index and label."),
    ):
        command = option(command)
    return command


def print_result(as_json: bool, value: Any, text: str | bytes) -> None:
    """Print the value for a program, or else the text for a person."""
    from ..inference.results import dumps

    click.echo(dumps(value, indent=2) if as_json else text)


def stop_on_signal() -> threading.Event:
    stop = threading.Event()

    def handle(number: int, frame: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt  # a second signal undoes the change in progress
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)
    return stop


def table(rows: Sequence[Sequence[object]]) -> str:
    """One line for each row, with the columns aligned."""
    cells = [[cell_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def cell_text(value: object) -> str:
    return printable(" ".join(str(value or "").split()))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{rounded(seconds)} s" if seconds >= 1 else f"{rounded(seconds * 1e3)} ms"


def rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"
