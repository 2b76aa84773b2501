"""compile=onnx beside the worker and MLServer."""

from functools import partial
from pathlib import Path

import mlflow
import xgboost
from support.servers import Triton

from . import data, peers, timing


def run(triton: Triton, folder: Path) -> None:
    client, frame = triton.client(), data.floats(2000)
    models = {"logistic": data.logistic(folder), "xgboost": str(folder / "xgboost")}
    trees = xgboost.XGBClassifier(n_estimators=300).fit(frame, data.labels(frame))
    requirements = [f"xgboost-cpu=={xgboost.__version__}"]
    mlflow.xgboost.save_model(trees, models["xgboost"], input_example=frame[:200], pip_requirements=requirements)
    for name, path in models.items():
        client.create_deployment(name, path)
        client.create_deployment(f"{name}_onnx", path, config={"compile": "onnx", "instances": 1})

    def ours(name: str, rows: object) -> object:
        return client.predict(name, rows)["predictions"]

    with peers.mlserver(models, folder) as mlserver:
        for name, count in (("logistic", 1), ("xgboost", 1), ("xgboost", 10_000)):
            rows = data.floats(count)
            calls = {
                "compile=onnx": partial(ours, f"{name}_onnx", rows),
                "worker": partial(ours, name, rows),
                "MLServer": partial(mlserver, name, rows),
            }
            timing.latency(f"{name}, 30 columns, {count:,} rows", calls)
