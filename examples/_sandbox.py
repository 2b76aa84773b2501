"""A throwaway registry and server for the examples, so that they leave your own alone."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mlflow

from mlflow_triton import cli


def run(*command: str) -> None:
    """Run a command of this environment, as you would in a shell."""
    print("$", *command, flush=True)
    subprocess.run([str(Path(sys.executable).with_name(command[0])), *command[1:]], check=True)


@contextlib.contextmanager
def sandbox() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLFLOW_TRITON_HOME"] = f"{folder}/triton"
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("example", f"{folder}/artifacts"))
        try:
            yield Path(folder)
        finally:
            cli.main(["server", "stop"], standalone_mode=False)  # as in a shell, without importing MLflow again
