"""What a rollout's router costs the quickest models, beside the same deployment outside a rollout."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from support.servers import Triton

from mlflow_triton import TritonPlugin

from . import data, load, timing, v2

ROUNDS = 30
TITLES = {
    "plain": "no rollout",
    "promoted": "after a promotion",
    "shadow": "at the shadow stage",
    "canary": "at the 50% stage",
}


def run(triton: Triton, folder: Path) -> None:
    load.require_wrk()
    client, model, row = triton.client(), data.logistic(folder), data.floats(1)
    for kind, options in {"worker": {}, "compiled": {"compile": "onnx"}}.items():
        names = {title: f"{kind}-{key}" for key, title in TITLES.items()}
        for name, stages in zip(names.values(), (None, "shadow", "shadow", "50")):
            client.create_deployment(name, model, config=options)
            if stages:  # another option makes the same model a candidate
                client.update_deployment(name, config={"rollout": stages, "predict_timeout": 100})
        client.promote_deployment(f"{kind}-promoted")

        tensor = "mlflow_rows" if kind == "worker" else next(iter(client.describe(f"{kind}-plain").inputs))
        endpoints = {title: v2.over_binary(triton.port, name, tensor) for title, name in names.items()}
        callers = {
            "a plain client": {title: partial(each, row) for title, each in endpoints.items()},
            "client.predict": {title: partial(_predict, client, name, row) for title, name in names.items()},
        }
        for caller, calls in callers.items():
            first, *others = timing.latency(f"{kind}, 1 row, {caller}", calls, 0.2, ROUNDS).values()
            print(f"  added: {', '.join(f'{(each - first) * 1e3:.2f} ms' for each in others)}", flush=True)
        load.rates(f"{kind}, {load.CONNECTIONS} connections", endpoints, row)
        for name in names.values():
            client.delete_deployment(name)


def _predict(client: TritonPlugin, name: str, row: pd.DataFrame) -> np.ndarray:
    return client.predict(name, row)["predictions"]
