"""Prints, as JSON, what the released version offers. It runs on that version's package, not on ours."""

import dataclasses
import importlib
import inspect
import json

import click

from mlflow_triton import cli
from mlflow_triton.batch.job import Job
from mlflow_triton.inference.call import Call

PUBLIC_MODULES = ["batch", "deployments", "embedded", "errors", "flavor", "options", "sync"]
# Users get these from public functions.
RESULT_CLASSES = [
    "batch.job.FileResult",
    "inference.results.Outputs",
    "inference.results.Predictions",
    "inference.sequences.Sequence",
    "inference.spec.ModelSpec",
    "inference.spec.TensorSpec",
]
# What these functions take as **options.
KEYWORDS = {
    "deployments.TritonPlugin.predict": [*(set(Call.__slots__) - {"sequence"}), "model_version", "model_uri"],
    "batch.transform": list(Job.model_fields),
}


def public(names):
    return [name for name in names if not name.startswith("_")]


def defined_things():
    """Each public function and class, by its dotted name."""
    things = {}
    for path in PUBLIC_MODULES:
        module = importlib.import_module(f"mlflow_triton.{path}")
        for name in public(vars(module)):
            thing = getattr(module, name)
            is_defined_here = callable(thing) and getattr(thing, "__module__", None) == module.__name__
            if is_defined_here or name in getattr(module, "__all__", ()):
                things[f"{path}.{name}"] = thing
    for dotted in RESULT_CLASSES:
        path, _, name = dotted.rpartition(".")
        things[dotted] = getattr(importlib.import_module(f"mlflow_triton.{path}"), name)
    return things


def members(kind):
    if dataclasses.is_dataclass(kind):
        return public({*vars(kind), *kind.__dataclass_fields__})
    return public({*vars(kind), *getattr(kind, "model_fields", ())})


def arguments(dotted, function):
    parameters = inspect.signature(function).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    required = [each.name for each in parameters if each.default is each.empty]
    return {"positional": positional, "keywords": keywords + KEYWORDS.get(dotted, []), "required": required}


def commands(command, words):
    found = {words: [flag for each in command.params for flag in flags_of(each)]}
    for name, subcommand in getattr(command, "commands", {}).items():
        found.update(commands(subcommand, f"{words} {name}"))
    return found


def flags_of(parameter):
    return [*parameter.opts, *parameter.secondary_opts] if isinstance(parameter, click.Option) else []


def main():
    things = defined_things()
    classes = {dotted: thing for dotted, thing in things.items() if inspect.isclass(thing)}
    for dotted, kind in classes.items():
        things.update({f"{dotted}.{name}": vars(kind).get(name) for name in members(kind)})
    offered = {
        "names": list(things),
        "functions": {dotted: arguments(dotted, each) for dotted, each in things.items() if inspect.isfunction(each)},
        "bases": {dotted: [base.__name__ for base in kind.__mro__] for dotted, kind in classes.items()},
        "commands": commands(cli.main, "mlflow-triton"),
    }
    print(json.dumps(offered))


main()
