"""`mlflow-triton status`, `history` and `rollback`."""

from __future__ import annotations

from typing import Any

import click

from ..deployments import TritonPlugin
from .common import json_option, print_json, print_table, target_option


@click.command()
@click.argument("name", required=False)
@target_option
@json_option
def status(name: str | None, target: str, as_json: bool) -> None:
    """Show what each replica really serves."""
    client = TritonPlugin(target)
    rows: list[Any] = [client.get_deployment(name)] if name else client.list_deployments()
    if as_json:
        print_json(rows)
        return
    lines = [
        [
            row["name"],
            each["state"],
            each.get("release"),
            row.get("resolved_uri") or row["mlflow_model_uri"],
            row["flavor"],
            each.get("address"),
            _note(row, each),
        ]
        for row in rows
        for each in row.get("replicas") or [row]
    ]
    print_table(["NAME", "STATE", "RELEASE", "MODEL", "FLAVOR", "SERVER", "NOTE"], lines)


def _note(row: Any, replica: Any) -> str:
    held = row.get("rolled_back_from")
    notes = [
        replica["reason"] or (row["reason"] if row["state"] == "READY" else ""),
        held and f"Rolled back by hand from {held}; sync leaves it until its model moves on.",
    ]
    return " ".join(filter(None, notes))


@click.command()
@click.argument("name")
@target_option
@json_option
def history(name: str, target: str, as_json: bool) -> None:
    """List the releases of a deployment that can be rolled back to."""
    rows = TritonPlugin(target).deployment_history(name)
    if as_json:
        print_json(rows)
        return
    lines = [
        [
            row["release"],
            row["live"] and "live",
            row["deployed_at"],
            row["action"],
            row["resolved_uri"] or row["mlflow_model_uri"],
            " ".join(f"{key}={value}" for key, value in row["options"].items()),
        ]
        for row in rows
    ]
    print_table(["RELEASE", "", "SINCE", "BY", "MODEL", "OPTIONS"], lines)


@click.command()
@click.argument("name")
@click.option("--to", metavar="ID", help="A release from `history`. Default: the one that was live before this one.")
@target_option
@json_option
def rollback(name: str, to: str | None, target: str, as_json: bool) -> None:
    """Return to an earlier release. It needs no registry."""
    result = TritonPlugin(target).rollback_deployment(name, to)
    if as_json:
        print_json(result)
    else:
        click.echo(f"{name} is at release {result['release']}")
