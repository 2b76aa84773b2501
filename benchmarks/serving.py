"""One model on our server, on MLServer at its best, and in the FastAPI service."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from support.servers import Triton

from . import load, peers, rest, timing, v2
from .report import Row
from .subjects import VARIANTS, Subject

_OURS = "mlflow-triton"
_FASTAPI = "FastAPI"
_FINALISTS = 2  # how many of MLServer's set-ups go on from the first pass to the rounds


def run(subject: Subject, triton: Triton, folder: Path) -> list[Row]:
    client = triton.client()
    deployments = {}
    for variant in (_OURS, *subject.variants):
        deployments[variant] = f"model{len(deployments)}"
        timing.wait_until_quiet()  # compile=auto times its engines
        client.create_deployment(deployments[variant], subject.uri, config=VARIANTS.get(variant))

    def predict(name: str, frame: pd.DataFrame) -> np.ndarray:
        return client.predict(name, frame)["predictions"]

    callers = {variant: partial(predict, name) for variant, name in deployments.items()}
    endpoints = {
        variant: v2.over_binary(triton.port, name, "text" if subject.text else "mlflow_rows")
        for variant, name in deployments.items()
        if variant != "compile=onnx"  # that deployment has its graph's inputs
    }
    rows = []
    with peers.mlserver(subject, folder) as setups, peers.fastapi(subject) as service:
        for size in subject.frames:
            rows += _latency(subject, size, callers, setups, service)
        rows += _throughput(subject, endpoints, setups, service)
    return rows


def _checked(subject: Subject, callers: peers.Callers, frame: pd.DataFrame) -> timing.Calls:
    calls: timing.Calls = {name: partial(caller, frame) for name, caller in callers.items()}
    timing.check_answers(calls, subject.predict(frame))
    return calls


def _latency(
    subject: Subject, size: str, ours: peers.Callers, setups: peers.Callers, service: rest.Endpoint
) -> list[Row]:
    calls = _checked(subject, {**ours, **setups, _FASTAPI: service}, subject.frames[size])
    finalists = sorted(setups, key=lambda name: timing.glance(calls[name]))[:_FINALISTS]
    contenders = {name: calls[name] for name in (*ours, *finalists, _FASTAPI)}
    medians = timing.latency(f"{subject.title}, {size}", contenders, seconds=0.3, check=False)
    rates = {name: 1 / median for name, median in medians.items()}
    return _rows(subject, size, list(ours), finalists, rates, under_load=False)


def _throughput(
    subject: Subject, ours: dict[str, rest.Endpoint], setups: peers.Callers, service: rest.Endpoint
) -> list[Row]:
    over_rest = {name: each for name, each in setups.items() if isinstance(each, rest.Endpoint)}  # wrk has no gRPC
    endpoints = {**ours, **over_rest, _FASTAPI: service}
    frame = next(iter(subject.frames.values()))
    _checked(subject, endpoints, frame)
    finalists = sorted(over_rest, key=lambda name: -load.measure(over_rest[name], frame, seconds=1))[:_FINALISTS]
    contenders = {name: endpoints[name] for name in (*ours, *finalists, _FASTAPI)}
    size = f"{load.CONNECTIONS} connections"
    rates = load.rates(f"{subject.title}, {size}", contenders, frame)
    return _rows(subject, size, list(ours), finalists, rates, under_load=True)


def _rows(
    subject: Subject, size: str, variants: list[str], finalists: list[str], rates: dict[str, float], under_load: bool
) -> list[Row]:
    best = max(finalists, key=rates.__getitem__)
    return [
        Row(
            model=subject.title,
            size=size,
            option=None if variant == _OURS else variant,
            under_load=under_load,
            ours=rates[variant],
            mlserver=rates[best],
            setup=best,
            fastapi=rates[_FASTAPI],
        )
        for variant in variants
    ]
