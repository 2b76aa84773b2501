"""`mlflow-triton rollout`."""

from __future__ import annotations

import logging
import shutil
import sys
import textwrap
import time
from typing import TYPE_CHECKING

import click

from ..runtime.redaction import printable
from .base import Command, Group
from .common import duration, json_option, print_result, table, target_option

if TYPE_CHECKING:
    from ..deployments import TritonPlugin
    from ..rollouts import RolloutStatus

WIDTH = 110
REPEAT_S = 10.0
"""Where the output is no terminal, the figures of one stage are printed at most this often."""


@click.group(cls=Group)
def rollout() -> None:
    """Follow and steer an update that has the option rollout."""


def _client(target: str) -> TritonPlugin:
    from ..deployments import TritonPlugin

    return TritonPlugin(target)


@rollout.command(cls=Command)
@click.argument("name")
@target_option
@json_option
def status(name: str, target: str, as_json: bool) -> None:
    """Show the two releases side by side. This takes no step."""
    with _client(target) as client:
        found = client.rollout_status(name)
    hint = f"\nIt takes its next step by sync, or by `mlflow-triton rollout watch {name}`."
    print_result(as_json, found, _text(found) + (printable(hint) if found["state"] == "running" else ""))


@rollout.command(cls=Command)
@click.argument("name")
@target_option
@json_option
def promote(name: str, target: str, as_json: bool) -> None:
    """Make the candidate live now, and skip the remaining stages. It does so even if the candidate has failed."""
    with _client(target) as client:
        found = client.promote_deployment(name)
    print_result(as_json, found, _text(found))


@rollout.command(cls=Command)
@click.argument("name")
@target_option
@json_option
def abort(name: str, target: str, as_json: bool) -> None:
    """Drop the candidate. The live release stays."""
    from .. import rollouts
    from ..errors import translated
    from ..record import check_name

    with _client(target) as client:
        translated(rollouts.abort)(client.target(), check_name(name, ours=False))
        found = client.advance_rollout(name)  # it reports the verdict
    print_result(as_json, found, _text(found))


@rollout.command(cls=Command)
@click.argument("name")
@click.option(
    "--interval", type=click.FloatRange(0.1, 3600), default=1.0, show_default=True, help="Seconds between steps."
)
@click.option("--timeout", type=click.FloatRange(0), help="Stop watching after this many seconds. Default: never.")
@target_option
@json_option
def watch(name: str, interval: float, timeout: float | None, target: str, as_json: bool) -> None:
    """Take the rollout through its stages, and show the two releases side by side.

    It exits with 0 once the candidate is promoted, and otherwise with 1. It waits for a server that is restarting.
    If you stop it, the rollout stays at its stage. With --json, only the last status is printed.
    """
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    screen = _Screen()
    with _client(target) as client:
        found = client.rollout_status(name)
        if found["state"] == "none":
            raise click.ClickException(_text(found))
        if found["state"] != "running":
            click.echo(printable(f"No rollout of {name} is running. The last ended at {found['ended_at']}."), err=True)
        while (found := _advance(client, found, screen))["state"] == "running" and time.monotonic() < deadline:
            if not as_json:
                screen.show(found)
            time.sleep(interval)
    screen.clear()
    print_result(as_json, found, _text(found))
    if found["state"] == "running":
        click.echo(f"The rollout is still running after --timeout {timeout:g}.", err=True)
    sys.exit(0 if found["state"] == "promoted" else 1)


def _advance(client: TritonPlugin, last: RolloutStatus, screen: _Screen) -> RolloutStatus:
    from ..errors import TimedOut, Unavailable

    try:
        with screen:
            return client.advance_rollout(last["name"])
    except (Unavailable, TimedOut) as error:
        return {**last, "reason": f"Trying again: {error.message}"}


class _Screen(logging.Handler):
    """On a terminal, each status takes the place of the one before, unless a log line has come between."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = 0
        self._shown: tuple[object, ...] = ()
        self._shown_at = 0.0

    def __enter__(self) -> None:
        logging.getLogger("mlflow_triton").addHandler(self)

    def __exit__(self, *exception: object) -> None:
        logging.getLogger("mlflow_triton").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines = 0

    def clear(self) -> None:
        if self._lines:
            click.echo(f"\x1b[{self._lines}F\x1b[J", nl=False)

    def show(self, found: RolloutStatus) -> None:
        text = _text(found)
        is_terminal = sys.stdout.isatty()
        is_new_stage = self._shown[:1] != (found["stage"],)
        is_due = is_terminal or is_new_stage or time.monotonic() > self._shown_at + REPEAT_S
        if is_due and self._shown != (found["stage"], text):
            self.clear()
            click.echo(f"{text}\n")
            width = shutil.get_terminal_size().columns
            self._lines = sum(len(line) // width + 1 for line in f"{text}\n".split("\n")) if is_terminal else 0
            self._shown = (found["stage"], text)
            self._shown_at = time.monotonic()


def _text(found: RolloutStatus) -> str:
    name, state, figures, gates = found["name"], found["state"], found["figures"], found["gates"]
    if state == "none":
        return printable(f"{name} has had no rollout. An update with -C rollout=shadow,10,50 starts one.")
    stages = " > ".join(_stage(each, found) for each in found["stages"])
    slowdown = "" if figures["slowdown"] is None else f" ({figures['slowdown']:,.1f}x)"
    disagreement = "no limit" if gates["max_disagreement"] is None else f"at most {_percent(gates['max_disagreement'])}"
    rows: list[list[str | None]] = [
        ["", "WAS LIVE" if state == "promoted" else "LIVE", "CANDIDATE", "GATE"],
        ["release", found["baseline"], found["candidate"], ""],
        ["model", found["baseline_uri"], found["candidate_uri"], ""],
        [
            "requests",
            f"{figures['live_requests']:,}",
            f"{figures['requests']:,}",
            f"at least {gates['min_requests']:,}",
        ],
        [
            "errors",
            f"{figures['live_errors']:,}",
            f"{figures['errors']:,} ({_percent(figures['error_rate'])})",
            f"at most {_percent(gates['max_error_rate'])}",
        ],
        ["p50", duration(figures["live_median_seconds"]), duration(figures["median_seconds"]), ""],
        [
            "p95",
            duration(figures["live_p95_seconds"]),
            duration(figures["p95_seconds"]) + slowdown,
            f"at most {gates['max_slowdown']:g}x",
        ],
        [
            "rows that differ",
            "",
            f"{figures['rows_differing']:,} of {figures['rows_compared']:,} ({_percent(figures['disagreement'])})",
            disagreement,
        ],
    ]
    notes = [textwrap.fill(note, WIDTH) for note in _notes(found)]
    return printable("\n".join([f"{name}: {state}   {stages}", "", table(rows), "", *notes]))


def _stage(stage: str | int, found: RolloutStatus) -> str:
    text = f"{stage}%" if isinstance(stage, int) else stage
    return f"[{text}]" if stage == found["stage"] else text


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share * 100:.3g}%"


def _notes(found: RolloutStatus) -> list[str]:
    figures = found["figures"]
    left_out = {
        "refused by both releases": figures["refused_by_both"],
        "dropped": figures["dropped"],
        "that the candidate has no tensors for": figures["untranslatable"],
    }
    counts = ", ".join(f"{count:,} {what}" for what, count in left_out.items() if count)
    notes = [found["reason"]]
    if counts:
        notes.append(f"Not counted: {counts}.")
    if figures["last_error"] and "The last error" not in found["reason"]:
        notes.append(f"The last error: {figures['last_error']}")
    if found["run_id"]:
        notes.append(f"The MLflow run {found['run_id']} has the figures and a chart.")
    return notes
