"""Write the parts of the manual that come from declarations and docstrings. `make docs` runs it."""

import ast
import inspect
import re
from pathlib import Path

import click

import mlflow_triton
from mlflow_triton import cli, errors, flavor, sync
from mlflow_triton.batch import FileResult
from mlflow_triton.options import FIELDS, MODEL_MAY_SET
from mlflow_triton.settings import Settings

DOCS = Path(__file__).parent
PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
HEADERS = {"Args": ("Argument", "Meaning"), "Attributes": ("Field", "Meaning"), "Raises": ("Raises", "When")}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in line)} |\n" for line in lines)


def default_of(field):
    if field.default_factory or field.default in (None, {}):
        return ""
    return f"`{str(field.default).lower()}`"


def options():
    rows = [
        [f"`{name}`", default_of(field), field.description, "yes" if name in MODEL_MAY_SET else "no"]
        for name, field in FIELDS.items()
    ]
    return table(["Option", "Default", "Meaning", "A model can set it"], rows)


def variables():
    rows = [
        [f"`{Settings.variable(name)}`", f"`{name}`", default_of(field), field.description]
        for name, field in Settings.model_fields.items()
    ]
    return table(["Variable", "Setting", "Default", "Meaning"], rows)


def commands(command=cli.main, parent=None, name="mlflow-triton"):
    context = click.Context(command, parent, name, terminal_width=110, **command.context_settings)
    text = f"### {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n\n"
    if isinstance(command, click.Group):
        for each in command.list_commands(context):
            text += commands(command.get_command(context, each), context, each)
    return text


def error_classes():
    classes = [each for each in vars(errors).values() if inspect.isclass(each) and issubclass(each, errors.TritonError)]
    rows = [[f"`{each.__name__}`", f"`{each.__base__.__name__}`", f"`{each.code}`", each.__doc__] for each in classes]
    return table(["Class", "Base", "`error_code`", "Meaning"], rows)


def docstring(thing):
    def section(found):
        kind, body = found.groups()
        if kind == "Returns":
            return f"**Returns:** {' '.join(body.split())}\n"
        entries = re.findall(r"^    (\S+): (.*(?:\n        .*)*)", body, re.MULTILINE)
        return table(HEADERS[kind], [[f"`{name}`", " ".join(text.split())] for name, text in entries])

    return SECTION.sub(section, inspect.cleandoc(thing.__doc__)).rstrip()


def signature(name, function):
    """The source's annotations are strings, which `inspect` would print in quotes."""

    class Unquoted(str):
        __repr__ = str.__str__

    def unquoted(annotation):
        return Unquoted(annotation) if isinstance(annotation, str) else annotation

    found = inspect.signature(function)
    parameters = [each.replace(annotation=unquoted(each.annotation)) for each in found.parameters.values()]
    parameters = [each for each in parameters if each.name != "self"]
    returns = "" if inspect.isclass(function) else f" -> {found.return_annotation}"
    one_line = f"{name}{inspect.Signature(parameters)}{returns}"
    if len(one_line) <= 110:
        return one_line
    lines = [str(each) for each in parameters]
    first_keyword = next((place for place, each in enumerate(parameters) if each.kind is each.KEYWORD_ONLY), None)
    if first_keyword is not None:
        lines.insert(first_keyword, "*")
    return "".join([f"{name}(\n", *(f"    {line},\n" for line in lines), f"){returns}"])


def function_entry(name, function):
    return f"### {name}\n\n```text\n{signature(name.rpartition('.')[2], function)}\n```\n\n{docstring(function)}\n\n"


def members(kind):
    """The public methods and properties that the class itself defines and describes."""
    text = ""
    for name, member in vars(kind).items():
        if name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property):
            text += f"### {kind.__name__}.{name}\n\n{docstring(member)}\n\n"
        elif inspect.isfunction(member):
            text += function_entry(f"{kind.__name__}.{name}", member)
    return text


def client():
    return function_entry("TritonPlugin", mlflow_triton.TritonPlugin) + members(mlflow_triton.TritonPlugin)


def declared(module, name):
    """A function with its signature and docstring only, from a module that needs Spark or Flink to be imported."""
    source = (DOCS.parent / "mlflow_triton" / module).read_text(encoding="utf-8")
    (definition,) = (node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    del definition.body[1:]
    namespace = {}
    exec(f"from __future__ import annotations\n{ast.unparse(definition)}", namespace)
    return namespace[name]


def functions():
    return "".join(
        function_entry(name, function)
        for name, function in {
            "transform": mlflow_triton.transform,
            "batch.spark.predict_udf": declared("batch/spark.py", "predict_udf"),
            "batch.flink.predict": declared("batch/flink.py", "predict"),
            "sync.run_once": sync.run_once,
            "sync.run_forever": sync.run_forever,
            "sync.register_webhook": sync.register_webhook,
            "flavor.log_model": flavor.log_model,
            "flavor.save_model": flavor.save_model,
        }.items()
    )


def types():
    described_elsewhere = {"__version__", "TritonPlugin", "Settings", "TritonError", "transform"}
    kinds = {name: getattr(mlflow_triton, name) for name in mlflow_triton.__all__ if name not in described_elsewhere}
    kinds.update({"batch.FileResult": FileResult, "sync.Result": sync.Result})
    return "".join(f"### {name}\n\n{docstring(kind)}\n\n{members(kind)}" for name, kind in kinds.items())


PARTS = {each.__name__: each for each in (options, variables, commands, error_classes, client, functions, types)}


def refreshed(text):
    return PART.sub(lambda found: f"{found[1]}\n{PARTS[found[2]]().rstrip()}\n\n{found[3]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")
