"""What following the registry costs."""

import itertools
from pathlib import Path

from support.forks import cli
from support.models import factor_of, scaler
from support.registry import SECRET, Sync, add_version, mlflow_server
from support.servers import Triton, environment, eventually, free_port

from . import timing


def run(triton: Triton, folder: Path) -> None:
    client, port, file = triton.client(), free_port(), folder / "sync.yaml"
    with mlflow_server(folder) as server, environment(MLFLOW_TRACKING_URI=server.url, **triton.env):
        cli("mlflow-triton", "webhook", f"http://127.0.0.1:{port}/", env={"MLFLOW_TRITON_WEBHOOK_SECRET": SECRET})
        for factor in (1, 2):
            add_version(server.client, "m", scaler(folder, "bundle", factor)[0])
        server.client.set_registered_model_alias("m", "champion", "1")
        client.create_deployment("direct", "models:/m/1")
        file.write_text("interval_s: 3600\ndeployments: {followed: 'models:/m@champion'}")
        direct, followed = itertools.cycle("21"), itertools.cycle("21")

        def move() -> None:
            version = next(followed)
            server.client.set_registered_model_alias("m", "champion", version)
            eventually(lambda: factor_of(client, "followed") == int(version))

        with Sync(file, triton, server.url, port) as running:
            eventually(lambda: running.metric("passes_total"))
            calls = {
                "update_deployment": lambda: client.update_deployment("direct", f"models:/m/{next(direct)}"),
                "alias and webhook": move,
            }
            timing.latency("until the new version answers", calls, seconds=0, rounds=7, check=False)
