"""Options and output that the commands share."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import click

target_option = click.option(
    "-t", "--target", default="triton", show_default=True, help="triton, triton://ADDRESS or triton:/local."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[" ".join(str(cell or "").split()) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
