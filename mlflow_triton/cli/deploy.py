"""`mlflow-triton deploy` and `delete`."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import click

from .base import Command
from .common import dry_run_option, json_option, print_result, target_option

if TYPE_CHECKING:
    from ..settings import Settings


def _pairs(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    config = {}
    for pair in given:
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter("write key=value, such as -C instances=2.")
        if key in config:
            raise click.BadParameter(f"{key!r} is given twice.")
        config[key] = value
    return config


def _list_options(context: click.Context, parameter: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        from .. import options

        click.echo(f"Options (-C key=value):\n{options.describe()}")
        context.exit()


@click.command(cls=Command)
@click.argument("uri", shell_complete=click.Path(file_okay=False).shell_complete)
@click.option("--name", metavar="NAME", help="The deployment. Default: the registered model's or the folder's name.")
@click.option(
    "-f",
    "--flavor",
    metavar="FLAVOR",
    shell_complete=click.Choice(["onnx", "triton", "python_function"]).shell_complete,
    help="onnx, triton or python_function. Default: detected.",
)
@click.option(
    "-C",
    "--config",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_pairs,
    help="An option, such as instances=2, compile=onnx or env=packed. Repeat -C for more. An update keeps the options "
    "that it does not name, and KEY= resets one.",
)
@click.option(
    "--list-options",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_options,
    help="Describe every option that -C takes, and exit.",
)
@target_option
@dry_run_option
@json_option
def deploy(
    uri: str, name: str | None, flavor: str | None, config: dict[str, str], target: str, dry_run: bool, as_json: bool
) -> None:
    """Create a deployment, or update it.

    URI is a model, such as models:/NAME@ALIAS, models:/NAME/3, runs:/ID/model or a folder. If an update fails, the
    old release goes on serving. The output ends with a curl line that calls the model.
    """
    from .. import lifecycle, options
    from ..lifecycle import plans
    from ..session import Session
    from ..settings import set_defaults
    from . import curl

    set_defaults(MLFLOW_HTTP_REQUEST_MAX_RETRIES="3")  # by default, a registry that is down takes 4 minutes
    if dry_run:
        config["dry_run"] = "true"
    options.parse(config, inherited={})  # a misspelt option should not start a server
    name = lifecycle.name_for(uri, name)
    with contextlib.closing(Session(target)) as session:
        if _starts_a_server(target, session.settings):
            _check_model(uri, flavor)
        outcome = lifecycle.deploy(session.target(), name, uri, flavor, config, keep_example=True)
        result = outcome.result()
        if outcome.plan:
            print_result(as_json, result, plans.as_text(outcome.plan))
        else:
            usage = curl.how_to_call(session, name, outcome.example)
            # As bytes, because the request must stay UTF-8 in any locale.
            beside = f", and is rolling out {result['rollout']['candidate']}" if "rollout" in result else ""
            text = f"{name} is at release {result['release']}{beside}. {usage}".encode(errors="surrogateescape")
            print_result(as_json, {**result, "curl": usage.curl}, text)


def _starts_a_server(target: str, settings: Settings) -> bool:
    from .. import embedded
    from ..transports.addresses import parse_target

    return parse_target(target, settings.url) is None and not embedded.running(settings.home)


def _check_model(uri: str, flavor: str | None) -> None:
    """Find the mistakes that need no download, so that they leave no server running."""
    from .. import layouts, sources

    pinned = sources.look_up(uri)
    if sources.stored_locally(pinned):
        with sources.fetch(pinned) as source:
            layouts.choose_flavor(source, flavor)


@click.command(cls=Command)
@click.argument("name")
@target_option
@dry_run_option
@json_option
def delete(name: str, target: str, dry_run: bool, as_json: bool) -> None:
    """Delete a deployment, with its history.

    The model is unloaded, and its files are removed from the server's repository. It does not ask first. A missing
    deployment is no error.
    """
    from .. import lifecycle
    from ..lifecycle import plans
    from ..options import Options
    from ..record import check_name
    from ..session import Session

    check_name(name, ours=False)
    with contextlib.closing(Session(target)) as session:
        opened = session.target()
        if dry_run:
            plan = lifecycle.delete(opened, name, {"dry_run": True})
            assert plan
            print_result(as_json, {"name": name, "changed": False, "plan": plan}, plans.as_text(plan))
            return
        existed = lifecycle.delete_if_present(opened, name, Options())
    text = f"Deleted {name!r}." if existed else f"There is no deployment {name!r}, so nothing was deleted."
    print_result(as_json, {"name": name, "changed": existed}, text)
