"""What metrics and the request log cost the quickest model, beside the same deployment without them."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.dataset
from support.monitoring import metric
from support.servers import Triton, eventually

from . import data, load, timing, v2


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
    # Many rounds, since the differences are as small as the noise.
    load.rates(f"scaler + logistic regression, {load.CONNECTIONS} connections", endpoints, row, rounds=15, seconds=4)
    timing.latency("the same, 1 row", {titles[name]: partial(predict, name) for name in options}, rounds=15)

    timing.wait_until_quiet()
    requests = metric(triton, "requests_total", deployment="logged")
    eventually(lambda: metric(triton, "request_log_written_total", deployment="logged") == requests)
    rows = pyarrow.dataset.dataset(folder / "log").count_rows()
    print(f"  the log has {rows:,} rows of {requests:,.0f} requests", flush=True)
