"""`mlflow-triton transform`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from .base import Command
from .common import json_option, print_result, reading_options, target_option

ENGINES = ("local", "spark", "flink")  # those of the package batch, which is slow to import


def _one_of(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


@click.command(cls=Command)
@click.argument("name")
@click.option("--input", required=True, metavar="SRC", help="A file, a folder or s3://bucket/prefix.")
@click.option("--output", required=True, metavar="DST", help="A folder or s3://bucket/prefix.")
@target_option
@click.option("--split", type=_one_of("line", "recordio", "none"), help="What a record is. Default: by the format.")
@click.option("--strategy", type=_one_of("multi", "single"), help="Many records in a request, or one.")
@click.option("--max-payload-mb", type=float, help="Most of a file in one request. Default: 6.")
@click.option("--content-type", help="The inputs' format, such as text/csv. Default: by the extension.")
@click.option("--accept", help="The outputs' format. Default: the input's.")
@click.option("--assemble-with", type=_one_of("line", "none"), help="What follows each reply in the output.")
@click.option("--concurrency", type=int, help="Requests at once. Default: 3.")
@click.option("--keep", metavar="COL,...", help="Columns to copy to the output, such as ids.")
@click.option(
    "--escape-formulas/--no-escape-formulas",
    default=True,
    help="Whether text in a CSV output that a spreadsheet would run gets a leading '. Default: it does.",
)
@click.option("--on-error", type=_one_of("stop", "skip"), help="skip puts bad records into FILE.rejects.")
@click.option("--engine", type=_one_of(*ENGINES), default="local", help="What spreads the files.")
@reading_options
@json_option
def transform(as_json: bool, **options: Any) -> None:
    """Score a whole data set, from files into files.

    Each file under SRC is scored into DST/<its relative path>.out. A rerun skips finished files.
    """
    from .. import batch

    summary = batch.transform(**options)
    counts = {"rows": summary.rows, "rejected": summary.rejected}
    print_result(as_json, counts | dataclasses.asdict(summary), str(summary))
