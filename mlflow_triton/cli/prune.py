"""`mlflow-triton prune`."""

from __future__ import annotations

import contextlib
import dataclasses

import click

from .base import Command
from .common import dry_run_option, json_option, print_result, target_option


@click.command(cls=Command)
@dry_run_option
@target_option
@json_option
def prune(dry_run: bool, target: str, as_json: bool) -> None:
    """Free the environments and downloads that no kept release uses.

    Run it where the server runs, with the server's MLFLOW_TRITON_CACHE. The server may be running. What stays is what
    the releases in TRITON_MODEL_REPO and those of the embedded server use, and what any model is loaded from.
    """
    from .. import pruning, settings
    from ..errors import InvalidState
    from ..repositories import open_repository
    from ..transports.addresses import LOCAL_TARGET, parse_target

    own = settings.Settings()
    is_embedded = parse_target(target, own.url) is None
    embedded = own.home / "repository"
    addresses = [*filter(None, [own.model_repo]), *([str(embedded)] if embedded.is_dir() else [])]
    if not (own.model_repo or is_embedded or (addresses and target == "triton" and own.url == "localhost:8000")):
        raise InvalidState(
            "This needs the model repository, to see which releases are kept. Set TRITON_MODEL_REPO to the folder or "
            f"bucket that the server reads, or use the target {LOCAL_TARGET}."
        )
    with contextlib.ExitStack() as stack:
        repositories = [stack.enter_context(contextlib.closing(open_repository(each, own))) for each in addresses]
        pruned = pruning.prune(repositories, dry_run)
    lines = [
        f"In {settings.cache()}, by the releases of {' and '.join(addresses) or 'no repository'}:",
        pruned.describe(dry_run),
    ]
    if pruned.shared_bytes >= 1e6:
        shared = f"{pruned.shared_bytes / 1e6:,.0f} MB"
        lines.append(f"Another {shared} of their files stay in uv's cache. `uv cache clean` frees those.")
    if dry_run:
        lines.append("This was a dry run. Nothing was changed.")
    print_result(as_json, dataclasses.asdict(pruned), "\n".join(lines))
