"""Help and shell completion, which must not wait for MLflow."""

import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from mlflow_triton import batch, cli
from mlflow_triton.cli import common, transform
from mlflow_triton.inference import images
from mlflow_triton.options import FIELDS

BIN = Path(sys.executable).parent
SLOW_PACKAGES = {"mlflow", "numpy", "pandas", "pydantic", "pyarrow", "boto3", "grpc", "requests", "yaml"}


def paths(command, words=()):
    yield words
    if isinstance(command, click.Group):
        for name, child in command.commands.items():
            yield from paths(child, (*words, name))


each_command = pytest.mark.parametrize("words", list(paths(cli.main)), ids=" ".join)


def run(*words, **variables):
    """Returns what the installed command prints, and the packages that it imports."""
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1", **variables}
    done = subprocess.run([BIN / "mlflow-triton", *words], env=env, capture_output=True, text=True, check=True)
    modules = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
    assert "click" in modules
    return done.stdout, {module.partition(".")[0] for module in modules}


@each_command
def test_help_imports_nothing_slow(words):
    printed, packages = run(*words, "-h")
    assert printed.startswith(" ".join(["Usage: mlflow-triton", *words]))
    assert packages & SLOW_PACKAGES == set()


@each_command
def test_the_two_flags_give_the_same_help(words):
    short, long = (CliRunner().invoke(cli.main, [*words, flag]).output for flag in ("-h", "--help"))
    assert short == long


def test_completion_imports_nothing_slow():
    printed, packages = run(_MLFLOW_TRITON_COMPLETE="bash_complete", COMP_WORDS="mlflow-triton de", COMP_CWORD="1")
    assert printed.split() == ["plain,delete", "plain,deploy"]
    assert packages & SLOW_PACKAGES == set()


@pytest.mark.parametrize(("words", "offered"), [("deploy ./te", "dir,./te"), ("deploy m -f on", "plain,onnx")])
def test_values_are_completed(words, offered):
    typed = {"COMP_WORDS": f"mlflow-triton {words}", "COMP_CWORD": str(len(words.split()))}
    result = CliRunner().invoke(
        cli.main, prog_name="mlflow-triton", env={"_MLFLOW_TRITON_COMPLETE": "bash_complete", **typed}
    )
    assert result.output.split() == [offered]


def test_the_listed_options_are_all_of_them():
    printed = CliRunner().invoke(cli.main, ["deploy", "--list-options"]).output
    assert [name for name in FIELDS if f"\n  {name} " not in printed] == []


def test_the_help_offers_every_scaling():
    assert set(common.SCALINGS) == set(images.SCALINGS)


def test_the_help_offers_every_engine():
    assert set(transform.ENGINES) == set(batch.ENGINES)
