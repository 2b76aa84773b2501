"""What metrics and the request log cost the quickest model, beside the same deployment without them."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.dataset
from support.monitoring import metric
from support.servers import Triton, eventually

from . import data, load, rest, timing, v2

ROUNDS = 45


def run(triton: Triton, folder: Path) -> None:
    load.require_wrk()
    client, model, row = triton.client(), data.logistic(folder), data.floats(1)
    options = {"bare": {"metrics": False}, "metrics": {}, "logged": {"log_requests": folder / "log"}}
    titles = {"bare": "metrics=false", "metrics": "the default, with metrics", "logged": "metrics and log_requests"}
    for name, config in options.items():
        client.create_deployment(name, model, config=config)

    def predict(name: str) -> np.ndarray:
        return client.predict(name, row)["predictions"]

    endpoints = {titles[name]: v2.over_binary(triton.port, name, "mlflow_rows") for name in options}
    timing.check_answers({title: partial(endpoint, row) for title, endpoint in endpoints.items()})
    _compare_rates(endpoints, row)
    timing.latency("the same, 1 row", {titles[name]: partial(predict, name) for name in options}, rounds=15)

    timing.wait_until_quiet()
    requests = metric(triton, "requests_total", deployment="logged")
    eventually(lambda: metric(triton, "request_log_written_total", deployment="logged") == requests)
    rows = pyarrow.dataset.dataset(folder / "log").count_rows()
    print(f"  the log has {rows:,} rows of {requests:,.0f} requests", flush=True)


def _compare_rates(endpoints: dict[str, rest.Endpoint], row: pd.DataFrame) -> None:
    """The differences are smaller than the machine's drift, so each round has its own ratios, and its own order."""
    titles = list(endpoints)
    rates: dict[str, list[float]] = {title: [] for title in titles}
    for number in range(ROUNDS):
        for title in np.roll(titles, number):
            rates[title].append(load.measure(endpoints[title], row, seconds=2))
    print(f"scaler + logistic regression, {load.CONNECTIONS} connections")
    for title in titles:
        low, ratio, high = np.percentile(np.divide(rates[title], rates[titles[0]]), [25, 50, 75])
        spread = f"half of the rounds from {low:.2f} to {high:.2f}"
        print(f"  {title:<56} median {np.median(rates[title]):9.0f} /s  {ratio:.3f} of the first; {spread}", flush=True)
