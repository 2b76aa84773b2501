"""`mlflow-triton sync` and `webhook`."""

from __future__ import annotations

import dataclasses
import logging
import sys
from pathlib import Path

import click

from .base import Command, abridged
from .common import dry_run_option, json_option, print_result, stop_on_signal


@click.command(cls=Command)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-t", "--target", help="Overrides the file's target.")
@click.option("--once", is_flag=True, help="Make one pass, and exit with 0 only if everything is in step.")
@dry_run_option
@click.option("--listen", metavar="HOST:PORT", help="Receive webhooks, and serve /healthz and /metrics.")
@click.option("--take-over", is_flag=True, help="With --once: take deployments that another file owns.")
@json_option
def sync(
    file: Path, target: str | None, once: bool, dry_run: bool, listen: str | None, take_over: bool, as_json: bool
) -> None:
    """Make the server match a file of deployments, and keep it so."""
    from ..settings import set_defaults
    from ..sync import run_forever, run_once

    keeps_running = not (once or dry_run)
    if listen and not keeps_running:
        raise click.UsageError("--listen needs a sync that keeps running.")
    if take_over and keeps_running:  # two files that both kept taking over would replace each other at each pass
        raise click.UsageError("--take-over needs --once.")
    # MLflow would wait minutes for a registry that is down; the next pass is a better retry.
    set_defaults(MLFLOW_HTTP_REQUEST_MAX_RETRIES="1", MLFLOW_HTTP_REQUEST_TIMEOUT="15")
    logging.getLogger("mlflow_triton.lifecycle").setLevel(logging.WARNING)
    if keeps_running:
        run_forever(file, target, listen, stop_on_signal())
        return
    logging.getLogger("mlflow_triton.sync.reconcile").setLevel(logging.ERROR)  # the results say it all
    results = run_once(file, target, dry_run, take_over)
    lines = [abridged(str(result), "--json") for result in results]
    if dry_run:
        lines.append("This was a dry run. Nothing was changed.")
    try:
        print_result(as_json, [dataclasses.asdict(result) for result in results], "\n".join(lines))
    finally:  # a closed pipe must not hide a failure
        if any(result.error or (once and not result.in_step) for result in results):
            sys.exit(1)


@click.command(cls=Command)
@click.argument("url")
def webhook(url: str) -> None:
    """Have the MLflow server call a running sync.

    URL is where that sync listens. The calls are signed with MLFLOW_TRITON_WEBHOOK_SECRET.
    """
    from ..sync import register_webhook

    click.echo(f"Registered the webhook {register_webhook(url)}")
