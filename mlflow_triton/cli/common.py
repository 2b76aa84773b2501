"""Options and output that the commands share."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import click

from ..inference.images import SCALINGS
from ..inference.results import dumps
from ..runtime import DataError
from ..text import check_encoding, one_line

target_option = click.option(
    "-t", "--target", default="triton", show_default=True, help="triton, triton://ADDRESS or triton:/local."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return dict(json.loads(text)) if text else None
    except (ValueError, TypeError) as error:
        raise click.BadParameter('it must be a JSON object, such as {"threshold": 0.7}') from error


def _encoding(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        return name and check_encoding(name)
    except DataError as error:
        raise click.BadParameter(str(error)) from error


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options of the commands that score files."""
    for option in (
        click.option("--params", callback=_json_object, help="The model's params, as a JSON object."),
        click.option("--header/--no-header", default=None, help="Whether CSV files have one. Default: detected."),
        click.option("--date-format", help="How dates are written, such as %d/%m/%Y."),
        click.option("--encoding", callback=_encoding, help="Of text files, such as windows-1251. Default: detected."),
        click.option("--scaling", type=click.Choice(list(SCALINGS)), default="none", help="How to scale pixels."),
        click.option("--top-k", type=click.IntRange(1), help="Give the best classes, with score, index and label."),
    ):
        command = option(command)
    return command


def print_json(value: Any) -> None:
    click.echo(dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[one_line(" ".join(str(cell or "").split())) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
