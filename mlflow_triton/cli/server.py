"""`mlflow-triton server`."""

from __future__ import annotations

import collections
import sys
import time
from pathlib import Path

import click

from .. import embedded, settings
from ..errors import translated
from ..runtime.redaction import printable
from .common import json_option, print_json


@click.group()
def server() -> None:
    """The embedded Triton server."""


@server.command(context_settings={"ignore_unknown_options": True})
@click.option("--repository", envvar="TRITON_MODEL_REPO", required=True, help="A folder, or s3://...")
@click.option(
    "--port",
    type=click.IntRange(1, 65533),
    default=8000,
    show_default=True,
    help="HTTP; gRPC is +1, metrics +2.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.argument("triton_flags", nargs=-1, type=click.UNPROCESSED)
@translated
def run(repository: str, port: int, host: str, triton_flags: tuple[str, ...]) -> None:
    """Serve a repository in the foreground. Other flags go to tritonserver."""
    if repository.startswith("s3://"):
        from ..repositories.s3 import S3Repository

        S3Repository(repository, settings.Settings()).keep_root()
    else:
        folder = Path(repository).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        repository = str(folder)
    sys.exit(embedded.run(repository, port, host, triton_flags))


@server.command()
@json_option
def status(as_json: bool) -> None:
    """Show the server behind triton:/local."""
    home = settings.home()
    state = embedded.running(home)
    facts: dict[str, object] = {"running": bool(state)}
    if state:
        facts["pid"], facts["url"] = state.pid, str(state.address)
        facts["grpc_url"] = f"grpc://127.0.0.1:{state.grpc_port}"
        facts["metrics_url"] = f"http://127.0.0.1:{state.metrics_port}/metrics"
        facts["key_file"] = str(embedded.key_file(home)) if embedded.key_file(home).exists() else None
    facts["repository"], facts["log"] = str(home / "repository"), str(embedded.log_file(home))
    if as_json:
        print_json(facts)
    else:
        click.echo("running" if facts.pop("running") else "stopped")
        click.echo("\n".join(f"{key}: {value}" for key, value in facts.items()))


@server.command()
@click.option(
    "-n",
    "--lines",
    type=click.IntRange(0),
    default=200,
    show_default=True,
    help="How many of the last lines.",
)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")
def logs(lines: int, follow: bool) -> None:
    """Print the log of the server behind triton:/local, with its models' output."""
    path = embedded.log_file(settings.home())
    if not path.exists():
        raise click.ClickException("There is no log yet: nothing has used the target triton:/local.")
    with path.open(errors="replace") as file:
        click.echo(printable("".join(collections.deque(file, lines))), nl=False)
        while follow:
            click.echo(printable(file.read()), nl=False)
            time.sleep(0.2)


@server.command()
@translated
def stop() -> None:
    """Stop the server behind triton:/local. Its deployments return when it next starts."""
    click.echo("stopped" if embedded.stop(settings.home()) else "not running")
