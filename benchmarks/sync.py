"""What following the registry costs."""

import itertools
import shutil
from pathlib import Path

from support.forks import cli
from support.models import factor_of, save_bundle, scale_config, scaler
from support.proxy import proxy
from support.registry import SECRET, Sync, add_version, mlflow_server
from support.servers import Triton, environment, eventually, free_port

from mlflow_triton import sync

from . import timing

IDLE = 200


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

        # Ensembles of one step, which load without a process each.
        maps = "input_map { key: 'INPUT0' value: 'INPUT0' } output_map { key: 'OUTPUT0' value: 'OUTPUT0' }"
        steps = f"ensemble_scheduling {{ step {{ model_name: 'direct' model_version: -1 {maps} }} }}"
        config = scale_config(backend="ensemble", extra=steps).replace("backend:", "platform:")
        server.client.set_registered_model_alias(
            "m", "idle", add_version(server.client, "m", save_bundle(folder, {"config.pbtxt": config}))
        )
        client.create_deployment("original", "models:/m@idle")
        names = [f"copy{number}" for number in range(IDLE)]
        for name in names:
            shutil.copytree(triton.repository / "original", triton.repository / name)
        file.write_text("deployments:\n" + "".join(f"  {name}: models:/m@idle\n" for name in names))
        assert all(result.in_step for result in sync.run_once(file))  # loads them
        with (
            proxy(server.url.removeprefix("http://")) as front,
            environment(MLFLOW_TRACKING_URI=f"http://{front.address}"),
        ):
            calls = {"mlflow-triton": lambda: sync.run_once(file, dry_run=True)}
            timing.latency(f"an idle pass over {IDLE} deployments", calls, seconds=0, rounds=1, check=False)
            results = sync.run_once(file)
        downloads = sum("artifact" in path or "download" in path for path, *_ in front.seen)
        print(f"  {sum(each.action == 'none' for each in results)} in step, {downloads} downloads")
