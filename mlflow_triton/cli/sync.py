"""`mlflow-triton sync` and `webhook`."""

from __future__ import annotations

import dataclasses
import logging
import os
import signal
import sys
import threading
from pathlib import Path

import click

from .. import sync as syncing
from .common import json_option, print_json


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-t", "--target", help="Overrides the file's target.")
@click.option("--once", is_flag=True, help="Make one pass, and exit with 0 only if everything is in step.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and change nothing.")
@click.option("--listen", metavar="HOST:PORT", help="Receive webhooks, and serve /healthz and /metrics.")
@click.option("--take-over", is_flag=True, help="With --once: take deployments that another file owns.")
@json_option
def sync(
    file: Path, target: str | None, once: bool, dry_run: bool, listen: str | None, take_over: bool, as_json: bool
) -> None:
    """Make the server match a file of deployments, and keep it so."""
    # MLflow would wait minutes for a registry that is down; the next pass is a better retry.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    logging.getLogger("mlflow_triton.lifecycle").setLevel(logging.WARNING)
    if once or dry_run:
        if listen:
            raise click.UsageError("--listen needs a sync that keeps running.")
        logging.getLogger("mlflow_triton.sync.reconcile").setLevel(logging.ERROR)  # the results say it all
        results = syncing.run_once(file, target, dry_run, take_over)
        if as_json:
            print_json([dataclasses.asdict(result) for result in results])
        else:
            click.echo("\n".join([*map(str, results), *["This was a dry run. Nothing was changed."] * dry_run]))
        sys.exit(any(not result.in_step and (once or result.error) for result in results))
    if take_over:  # two files that both kept taking over would replace each other at each pass
        raise click.UsageError("--take-over needs --once.")
    stop = threading.Event()

    def finish(number: int, frame: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt  # a second signal undoes the change in progress
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, finish)
    syncing.run_forever(file, target, listen, stop)


@click.command()
@click.argument("url")
def webhook(url: str) -> None:
    """Register a running sync's URL with the MLflow server, signed with MLFLOW_TRITON_WEBHOOK_SECRET."""
    click.echo(f"Registered the webhook {syncing.register_webhook(url)}")
