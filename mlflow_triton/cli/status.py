"""`mlflow-triton status`."""

from __future__ import annotations

import re
import sys
import threading
from typing import Any

import click

from ..runtime.redaction import printable, without_middle
from ..runtime.routing import describe
from .base import Command
from .common import cell_text, duration, json_option, print_result, rounded, table, target_option

REGISTRY_TIMEOUT_S = 5.0
MAX_NOTE_CHARS = 300
_HEADER = ["NAME", "STATE", "RELEASE", "MODEL", "FLAVOR", "SERVER", "MEMORY", "REQ/S", "ERRORS", "LATENCY", "NOTE"]
_CAN_MOVE = re.compile(r"models:(//[^/]*)?/[^/]+(@[^/]+|/[^/]*[^/0-9][^/]*)/?")
Json = dict[str, Any]


@click.command(cls=Command)
@click.argument("name", required=False)
@click.option(
    "--check",
    is_flag=True,
    help="Exit with 1 unless every deployment shown is READY, at its release, on every replica.",
)
@target_option
@json_option
def status(name: str | None, check: bool, target: str, as_json: bool) -> None:
    """Show what each replica really serves, with its memory and its traffic."""
    from .. import embedded
    from ..deployments import TritonPlugin
    from ..errors import translated
    from ..lifecycle.replica_view import is_behind
    from ..lifecycle.status import with_usage
    from ..record import check_name
    from ..transports.addresses import LOCAL_TARGET

    with TritonPlugin(target) as client:
        if check and target.rstrip("/") == LOCAL_TARGET and not embedded.running(client.settings.home):
            raise click.ClickException("The embedded server is not running. `mlflow-triton server logs` has its end.")
        deployments = translated(with_usage)(client.target(), name and check_name(name, ours=False))
        if not deployments:
            click.echo(printable(f"There are no deployments in {client.target().repository.location()}."), err=True)
    _add_moved_aliases(deployments)
    print_result(as_json, deployments, table([_HEADER, *(row for each in deployments for row in _rows(each))]))
    down = [each["name"] for each in deployments if each["state"] != "READY" or any(map(is_behind, each["replicas"]))]
    if check and down:
        click.echo(printable(f"Not ready: {', '.join(down)}"), err=True)
        sys.exit(1)


def _add_moved_aliases(deployments: list[Json]) -> None:
    """`moved_to` is the version that an alias or a stage names now, if that is not the live one."""
    from mlflow.exceptions import MlflowException

    from .. import sources
    from ..sources.registry import Registry, is_configured

    registry = Registry(threading.Event(), REGISTRY_TIMEOUT_S)
    problems = []
    for deployment in deployments:
        uri = deployment["mlflow_model_uri"]
        deployment["moved_to"] = None
        if not (_CAN_MOVE.fullmatch(uri) and deployment["resolved_uri"]):
            continue
        if not is_configured():
            problems.append("MLFLOW_TRACKING_URI is not set.")
            continue
        try:
            current = sources.public(registry.ask(lambda: sources.pin(uri)).uri)  # noqa: B023
        except MlflowException as error:
            problems.append(error.message.partition("\n")[0])
            continue
        if current != deployment["resolved_uri"]:
            deployment["moved_to"] = current
    for problem in dict.fromkeys(problems):
        click.echo(printable(f"Could not check whether an alias has moved. {problem}"), err=True)


def _rows(deployment: Json) -> list[list[str | None]]:
    """One for each replica."""
    name = deployment["name"]
    if "replicas" not in deployment:  # its record is damaged
        return [[name, deployment["state"], *[None] * (len(_HEADER) - 3), deployment["reason"]]]
    model = deployment["resolved_uri"] or deployment["mlflow_model_uri"]
    rows = []
    for replica in deployment["replicas"]:
        own = model if replica["release"] in (None, deployment["release"]) else "-"
        served = [name, replica["state"], replica["release"], own, deployment["flavor"], replica["address"]]
        rows.append([*served, *_figures(replica["usage"] or {}), _note(deployment, replica)])
    return rows


def _figures(usage: Json) -> list[str]:
    memory, rate, errors = (usage.get(key) for key in ("memory_bytes", "requests_per_second", "errors"))
    latency = "-"
    if usage.get("p95_seconds"):
        latency = f"p50 {duration(usage['median_seconds'])}, p95 {duration(usage['p95_seconds'])}"
    elif usage.get("mean_seconds"):
        latency = f"mean {duration(usage['mean_seconds'])}"
    return [
        "-" if memory is None else f"{memory / 1e6:,.0f} MB",
        "-" if rate is None else rounded(rate),
        "-" if errors is None else f"{errors:,} of {usage['requests']:,}",
        latency,
    ]


def _sentence(text: str) -> str:
    return f"{without_middle(cell_text(text), MAX_NOTE_CHARS).rstrip('.')}."


def _note(deployment: Json, replica: Json) -> str:
    usage = replica["usage"] or {}
    reason = replica["reason"]
    if not reason and not any(each["reason"] for each in deployment["replicas"]):
        reason = deployment["reason"]
    notes = [_sentence(reason)] if reason else []
    if usage.get("idle"):
        notes.append("Idle: the next request starts its worker.")
    if usage.get("restarts"):
        notes.append(f"Worker restarts: {usage['restarts']:,}.")
    if usage.get("bad_inputs"):
        notes.append(f"Bad inputs: {usage['bad_inputs']:,}.")
    if usage.get("log_dropped"):
        notes.append(f"Dropped from the request log: {usage['log_dropped']:,}.")
    if usage.get("log_problem"):
        notes.append(f"The request log fails: {_sentence(usage['log_problem'])}")
    rollout = deployment.get("rollout")
    if rollout:
        notes.append(f"Rolling out {rollout['resolved_uri']}, at {describe(rollout['stage'])}: see `rollout status`.")
    if deployment["moved_to"] and not (rollout and rollout["resolved_uri"] == deployment["moved_to"]):
        notes.append(f"{deployment['mlflow_model_uri']} has moved on to {deployment['moved_to']}.")
    if deployment["rolled_back_from"]:
        until = "; sync leaves it until its model moves on" if deployment["managed_by"] else ""
        notes.append(f"Rolled back by hand from {deployment['rolled_back_from']}{until}.")
    return " ".join(notes)
