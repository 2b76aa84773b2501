"""What a deployment costs once its environment is built."""

import itertools
import subprocess
import sys
from pathlib import Path

from support.servers import Triton

from . import data, timing


def run(triton: Triton, folder: Path) -> None:
    client, model = triton.client(), data.logistic(folder)
    client.create_deployment("first", model)
    names, load = itertools.count(), f"import mlflow.pyfunc; mlflow.pyfunc.load_model({model!r})"
    calls = {
        "import and load": lambda: subprocess.run([sys.executable, "-c", load], check=True, capture_output=True),
        "mlflow-triton": lambda: client.create_deployment(f"again{next(names)}", model),
    }
    timing.latency("a second deployment with the same requirements", calls, rounds=3, check=False)
