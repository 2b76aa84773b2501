"""Dry runs: what a change would do, as data and as text."""

from __future__ import annotations

from typing import Literal

from ..layouts.base import Layout
from ..record import CONFIG, Release, content
from ..repositories.protocol import size_of
from ..runtime.redaction import printable
from .results import Plan
from .target import Target


def make(
    target: Target,
    name: str,
    action: Literal["create", "update", "delete", "none"],
    release: Release | None = None,
    layout: Layout | None = None,
) -> Plan:
    files = layout.files if layout else {}
    config = content(files, CONFIG)
    return Plan(
        action=action,
        name=name,
        location=target.repository.location(name),
        model_uri=release.resolved_uri if release else None,
        flavor=release.flavor if release else None,
        files={path: size_of(path, source) for path, source in sorted(files.items())},
        config=config.decode(errors="replace") if config else None,
        notes=layout.notes if layout else [],
    )


def as_text(plan: Plan) -> str:
    name, location = plan["name"], plan["location"]
    if plan["action"] == "delete":
        return printable(f"Would unload {name!r} and remove {location}. Nothing was changed.")
    if plan["action"] == "none":
        return printable(f"There is nothing to do for {name!r}. This was a dry run. Nothing was changed.")
    lines = [
        f"Would {plan['action']} {name!r} from {plan['model_uri']} as {plan['flavor']}.",
        *plan["notes"],
        f"Files in {location}:",
        *(f"  {path} ({size:,} bytes)" for path, size in plan["files"].items()),
        f"{CONFIG}:",
        plan["config"] or "(none: Triton completes it)",
        "This was a dry run. Nothing was changed.",
    ]
    return printable("\n".join(lines))
