"""`mlflow-triton history` and `rollback`."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from ..runtime.redaction import without_middle
from .base import Command
from .common import cell_text, json_option, print_result, table, target_option

if TYPE_CHECKING:
    from ..lifecycle.results import Change, FailedAttempt, HistoryEntry

WIDTH = 120
MAX_USER_CHARS = 28
MAX_NOTE_CHARS = 1000


@dataclass(frozen=True)
class _Event:
    """A change or a failed attempt, as `history` shows it."""

    time: str
    action: str
    user: str
    release: str
    model: str
    note: str = ""


@click.command(cls=Command)
@click.argument("name")
@target_option
@json_option
def history(name: str, target: str, as_json: bool) -> None:
    """Show a deployment's changes and failed attempts, newest first.

    Each release that it lists can be rolled back to. --json has the texts that the table cuts short.
    """
    from ..deployments import TritonPlugin

    with TritonPlugin(target) as client:
        entries = client.deployment_history(name)
    print_result(as_json, entries, _history_table(entries))


def _history_table(entries: list[HistoryEntry]) -> str:
    """A table of at most WIDTH columns. A release's options and an attempt's error go below their row."""
    events = [_Event("WHEN (UTC)", "ACTION", "BY", "RELEASE", "MODEL"), *_events(entries)]
    rows = [[event.release, event.time, event.action, without_middle(event.user, MAX_USER_CHARS)] for event in events]
    starts = table(rows).splitlines()
    model_column = max(map(len, starts)) + 2
    lines = []
    for start, event in zip(starts, events):
        lines.append(start.ljust(model_column) + without_middle(cell_text(event.model), max(WIDTH - model_column, 20)))
        note = without_middle(cell_text(event.note), MAX_NOTE_CHARS)
        lines += textwrap.wrap(note, WIDTH, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)


def _events(entries: list[HistoryEntry]) -> list[_Event]:
    # Times are in whole seconds. The sort is stable, so the events of one second stay in this order.
    events: list[_Event] = []
    for entry in entries:
        events += map(_failure, entry["failed_attempts"])
        events.append(_change(entry, entry))
    for entry in entries:
        events += [_change(entry, change) for change in entry["earlier_changes"]]
    return sorted(events, key=lambda event: event.time, reverse=True)


def _change(entry: HistoryEntry, change: Change) -> _Event:
    is_latest = change is entry
    options = " ".join(f"{key}={value}" for key, value in entry["options"].items())
    return _Event(
        time=_time(change["deployed_at"]),
        action=change["action"],
        user=change["deployed_by"] or "",
        release=f"{entry['release']} live" if entry["live"] and is_latest else entry["release"],
        model=entry["resolved_uri"] or entry["mlflow_model_uri"],
        note=options if is_latest else "",
    )


def _failure(attempt: FailedAttempt) -> _Event:
    repeats = f"{attempt['times']} times: " if attempt["times"] > 1 else ""
    return _Event(
        time=_time(attempt["attempted_at"]),
        action=f"{attempt['action']} failed",
        user=attempt["attempted_by"],
        release="-",
        model=attempt["model_uri"],
        note=repeats + attempt["error"],
    )


def _time(iso_8601: str | None) -> str:
    return (iso_8601 or "").replace("T", " ").removesuffix("+00:00")


@click.command(cls=Command)
@click.argument("name")
@click.option(
    "--to",
    metavar="RELEASE",
    help="A release's id from `history`, or its registry version as 3 or models:/NAME/3. Default: the release that "
    "was live before this one.",
)
@target_option
@json_option
def rollback(name: str, to: str | None, target: str, as_json: bool) -> None:
    """Return to an earlier release. It needs no registry.

    During a rollout, this aborts the rollout.
    """
    from ..deployments import TritonPlugin

    with TritonPlugin(target) as client:
        result = client.rollback_deployment(name, to)
    state = "is at" if result["changed"] or to is None else "was already at"
    print_result(as_json, result, f"{name} {state} release {result['release']}")
