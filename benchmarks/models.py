"""One MLflow model on each server, from DataFrame in to array out."""

import itertools
import subprocess
import sys
from pathlib import Path

import mlflow
from support.servers import Triton

from . import data, peers, timing


def run(triton: Triton, folder: Path) -> None:
    client, model = triton.client(), data.logistic(folder)
    client.create_deployment("logistic", model)
    with peers.mlflow_serve(model) as serve, peers.mlserver({"logistic": model}, folder) as mlserver:

        def contenders(rows: int) -> timing.Calls:
            frame = data.floats(rows)
            return {
                "mlflow-triton": lambda: client.predict("logistic", frame)["predictions"],
                "MLServer": lambda: mlserver("logistic", frame),
                "mlflow models serve": lambda: peers.ask_mlflow(serve, frame),
            }

        timing.latency("scaler + logistic regression, 30 columns, 1 row", contenders(1))
        timing.latency("the same, 10,000 rows", contenders(10_000))
        timing.throughput("the same, 32 callers of 1 row", contenders(1), callers=32, seconds=1.5)

    pipeline, frame = data.text_pipeline(folder), data.mixed(10_000)
    client.create_deployment("text", pipeline)
    local = mlflow.pyfunc.load_model(pipeline)
    calls = {
        "in-process": lambda: local.predict(frame),
        "mlflow-triton": lambda: client.predict("text", frame)["predictions"],
    }
    timing.latency("text, category and missing values, 10,000 rows", calls)

    names, load = itertools.count(), f"import mlflow.pyfunc; mlflow.pyfunc.load_model({model!r})"
    calls = {
        "import and load": lambda: subprocess.run([sys.executable, "-c", load], check=True, capture_output=True),
        "mlflow-triton": lambda: client.create_deployment(f"again{next(names)}", model),
    }
    timing.latency("a second deployment with the same requirements", calls, rounds=3, check=False)
