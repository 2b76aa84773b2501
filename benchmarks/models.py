"""One MLflow model on each server, from DataFrame in to array out."""

from pathlib import Path

from support.servers import Triton

from . import data, peers, timing


def run(triton: Triton, folder: Path) -> None:
    client, model = triton.client(), data.logistic(folder)
    client.create_deployment("logistic", model)
    frame = data.floats(10_000)
    with peers.mlflow_serve(model) as serve:
        calls = {
            "mlflow-triton": lambda: client.predict("logistic", frame)["predictions"],
            "mlflow models serve": lambda: peers.ask_mlflow(serve, frame),
        }
        timing.latency("scaler + logistic regression, 30 columns, 10,000 rows", calls)
