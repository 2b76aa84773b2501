"""Every name, argument, command, flag and variable that the released version offered still exists."""

import ast
import inspect
import json
import pickle
import pkgutil
import re
from pathlib import Path

import click
import pytest
from support.released import Released

import mlflow_triton
from mlflow_triton import cli

TESTS = Path(__file__).parent.parent
PACKAGE = Path(mlflow_triton.__file__).parent
# The released version gave these no underscore, but they were helpers of its own, and its manual did not name them.
INTERNAL = {"options.unknown"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def offered(released):
    return json.loads(released.run((TESTS / "support/released_names.py").read_text()))


def ours(dotted):
    return pkgutil.resolve_name(f"mlflow_triton.{dotted}")


def exists(dotted):
    try:
        ours(dotted)
    except AttributeError:  # a field is an attribute only of the instances
        owner, _, name = dotted.rpartition(".")
        return owner != dotted and name in fields_of(owner)
    return True


def fields_of(dotted):
    try:
        kind = ours(dotted)
    except AttributeError:
        return []
    return [*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "model_fields", ())]


@pytest.fixture(scope="module")
def functions(offered):
    """The name of each, its released arguments, and its parameters now."""
    kept = {name: old for name, old in offered["functions"].items() if name not in INTERNAL}
    return [(name, old, inspect.signature(ours(name)).parameters) for name, old in kept.items()]


def our_command(words):
    """None if there is no such command."""
    command = cli.main
    for word in words.split()[1:]:
        command = command and command.get_command(click.Context(command), word)
    return command


def test_the_listing_reaches_methods_fields_keywords_and_subcommands(offered):
    assert "options.Options.max_batch_size" in offered["names"]
    assert "top_k" in offered["functions"]["deployments.TritonPlugin.predict"]["keywords"]
    assert "--port" in offered["commands"]["mlflow-triton server run"]


def test_each_name_exists(offered):
    assert [name for name in offered["names"] if name not in INTERNAL and not exists(name)] == []


def test_each_class_keeps_its_bases(offered):
    for name, bases in offered["bases"].items():
        assert set(bases) <= {base.__name__ for base in ours(name).__mro__}, name


def test_positional_arguments_keep_their_names_and_places(functions):
    for name, old, parameters in functions:
        positional = [each.name for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        assert positional[: len(old["positional"])] == old["positional"], name


def test_each_keyword_argument_exists(functions):
    for name, old, parameters in functions:
        assert set(old["keywords"]) <= set(parameters), name


def test_no_further_argument_is_required(functions):
    for name, old, parameters in functions:
        named = [each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        assert {each.name for each in named if each.default is each.empty} <= set(old["required"]), name


@pytest.mark.parametrize(("file", "function"), [("batch/spark.py", "predict_udf"), ("batch/flink.py", "predict")])
def test_an_engines_function_keeps_its_arguments(released, file, function):
    """They are read from the source, which cannot be imported without the engine."""

    def arguments_in(package):
        module = ast.parse((package / file).read_text())
        (found,) = (node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == function)
        return [each.arg for each in found.args.args], {each.arg for each in found.args.kwonlyargs}

    old_positional, old_keywords = arguments_in(released.folder / "mlflow_triton")
    positional, keywords = arguments_in(PACKAGE)
    assert positional[: len(old_positional)] == old_positional
    assert old_keywords <= keywords


def test_each_command_exists(offered):
    assert [words for words in offered["commands"] if our_command(words) is None] == []


def test_each_flag_exists(offered):
    for words, flags in offered["commands"].items():
        parameters = our_command(words).params
        assert set(flags) <= {flag for each in parameters for flag in [*each.opts, *each.secondary_opts]}, words


def test_each_variable_is_still_read(released):
    def variables_in(package):
        source = "".join(path.read_text() for path in package.rglob("*.py"))
        return set(re.findall(r'"((?:MLFLOW_)?TRITON_[A-Z_]+)"', source))

    settings = mlflow_triton.Settings
    of_settings = {settings.variable(field) for field in settings.model_fields}
    assert variables_in(released.folder / "mlflow_triton") <= of_settings | variables_in(PACKAGE)


def test_the_flavor_keeps_the_name_that_nvidias_scripts_import():
    import triton_flavor

    assert triton_flavor.log_model is mlflow_triton.flavor.log_model


def test_the_clients_that_it_pickled_open(released):
    program = """
import os, pickle
from mlflow_triton.deployments import TritonPlugin
os.environ.update(TRITON_URL="me:p%40s:s@127.0.0.1:1/v,grpc://[::1]:2", TRITON_MODEL_REPO="/models")
os.environ["MLFLOW_TRITON_HOME"] = "/there"
print(pickle.dumps([TritonPlugin("triton"), TritonPlugin("triton:/local")]).hex())
"""
    remote, local = pickle.loads(bytes.fromhex(released.run(program)))
    assert remote.portable_target() == "triton://http://me:p%40s:s@127.0.0.1:1/v,grpc://[::1]:2"
    assert remote.settings.model_repo == "/models"
    assert local.settings.home == Path("/there")
