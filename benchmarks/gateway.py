"""The gateway beside `mlflow models serve`, with the same bytes sent to both."""

import contextlib
import functools
from pathlib import Path

import mlflow
from support.gateways import Gateway
from support.servers import Triton

from . import data, load, peers, timing

_WORKERS = (1, 2)


def run(triton: Triton, folder: Path) -> None:
    load.require_wrk()
    model = data.logistic(folder)
    triton.client().create_deployment("logistic", model)
    estimator = mlflow.sklearn.load_model(model)
    with contextlib.ExitStack() as stack:
        gateway = stack.enter_context(Gateway(triton.address, "--model", "logistic"))
        endpoints = {"mlflow-triton gateway": peers.invocations(gateway.port)}
        for workers in _WORKERS:
            endpoints[f"mlflow models serve, {workers} workers"] = stack.enter_context(
                peers.scoring_server(model, workers)
            )
        for rows in (1, 10_000):
            frame = data.floats(rows)
            calls = {name: functools.partial(each.send, each.encode(frame)) for name, each in endpoints.items()}
            timing.check_answers(calls, estimator.predict(frame))
            timing.latency(f"scaler + logistic regression, 30 columns, {rows:,} rows", calls, check=False)
        load.rates("the same, 32 connections of 1 row", endpoints, data.floats(1))
