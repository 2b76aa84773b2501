"""The linear model beside `mlflow models serve`."""

from pathlib import Path

import mlflow
from support.servers import Triton

from . import data, peers, timing


def run(triton: Triton, folder: Path) -> None:
    client, model = triton.client(), data.logistic(folder)
    client.create_deployment("logistic", model)
    estimator = mlflow.sklearn.load_model(model)
    with peers.scoring_server(model) as server:

        def contenders(rows: int) -> timing.Calls:
            frame = data.floats(rows)
            calls = {
                "mlflow-triton": lambda: client.predict("logistic", frame)["predictions"],
                "mlflow models serve": lambda: server(frame),
            }
            timing.check_answers(calls, estimator.predict(frame))
            return calls

        timing.latency("scaler + logistic regression, 30 columns, 1 row", contenders(1), check=False)
        timing.latency("the same, 10,000 rows", contenders(10_000), check=False)
        timing.throughput("the same, 32 Python callers of 1 row", contenders(1), callers=32, seconds=1.5)
