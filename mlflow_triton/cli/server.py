"""`mlflow-triton server`."""

from __future__ import annotations

import sys

import click

from .base import Group
from .common import json_option, print_result
from .logs import follow_option, lines_option, print_log


@click.group(cls=Group)
def server() -> None:
    """Run, inspect or stop the embedded Triton server."""


@server.command(context_settings={"ignore_unknown_options": True})
@click.option("--repository", envvar="TRITON_MODEL_REPO", required=True, help="A folder, or s3://...")
@click.option(
    "--port", type=click.IntRange(1, 65533), default=8000, show_default=True, help="HTTP; gRPC is +1, metrics +2."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.argument("triton_flags", nargs=-1, type=click.UNPROCESSED)
def run(repository: str, port: int, host: str, triton_flags: tuple[str, ...]) -> None:
    """Serve a repository in the foreground. Other flags go to tritonserver."""
    from .. import embedded, repositories
    from ..settings import Settings

    sys.exit(embedded.run(repositories.prepare(repository, Settings()), port, host, triton_flags))


@server.command()
@click.option("--repository", envvar="TRITON_MODEL_REPO", required=True, help="A folder, or s3://...")
def prepare(repository: str) -> None:
    """Make an empty repository one that any Triton starts on."""
    from .. import repositories
    from ..settings import Settings

    repositories.prepare(repository, Settings())


@server.command()
@json_option
def status(as_json: bool) -> None:
    """Show the server behind triton:/local."""
    from .. import embedded, settings

    home = settings.home()
    state = embedded.running(home)
    facts: dict[str, object] = {}
    if state:
        key_file = embedded.key_file(home)
        facts = {
            "pid": state.pid,
            "url": str(state.address),
            "grpc_url": f"grpc://127.0.0.1:{state.grpc_port}",
            "metrics_url": f"http://127.0.0.1:{state.metrics_port}/metrics",
            "key_file": str(key_file) if key_file.exists() else None,
        }
    facts["repository"] = str(home / "repository")
    facts["log"] = str(embedded.log_file(home))
    lines = ["running" if state else "stopped", *(f"{key}: {value}" for key, value in facts.items())]
    print_result(as_json, {"running": bool(state), **facts}, "\n".join(lines))


@server.command()
@lines_option
@follow_option
def logs(lines: int, follow: bool) -> None:
    """Print the log of the server behind triton:/local, with its models' output."""
    print_log(lines, follow)


@server.command()
def stop() -> None:
    """Stop the server behind triton:/local. Its deployments return when it next starts."""
    from .. import embedded, settings

    click.echo("stopped" if embedded.stop(settings.home()) else "not running")
