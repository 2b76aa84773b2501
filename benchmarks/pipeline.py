"""What serving adds to a pipeline with categories, text and missing values."""

from functools import partial
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from support.servers import Triton

from . import data, timing


def run(triton: Triton, folder: Path) -> None:
    client, model, frame = triton.client(), data.text_pipeline(folder), data.mixed(10_000)
    client.create_deployment("text", model)

    def ours(rows: pd.DataFrame) -> np.ndarray:
        return client.predict("text", rows)["predictions"]

    row = frame[frame["x0"].isna() & frame["plan"].notna()].head(1).reset_index(drop=True)
    estimator = mlflow.sklearn.load_model(model)
    calls = {"the estimator in process": partial(estimator.predict, row), "mlflow-triton": partial(ours, row)}
    local, served = timing.latency("text, category and missing values, 1 row", calls).values()
    print(f"  serving adds {(served - local) * 1e3:.2f} ms", flush=True)

    pyfunc = mlflow.pyfunc.load_model(model)
    calls = {"the pyfunc model in process": partial(pyfunc.predict, frame), "mlflow-triton": partial(ours, frame)}
    timing.latency("the same, 10,000 rows", calls)
