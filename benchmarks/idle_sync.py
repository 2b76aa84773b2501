"""A pass of sync that finds nothing to do, over many deployments that each follow a registered model of their own."""

from pathlib import Path

from support.models import save_bundle, scale_config, scaler
from support.registry import add_version, mlflow_server
from support.servers import Triton, environment, moto_server
from support.stores import Bucket, Disk

from mlflow_triton import Settings
from mlflow_triton.record import RECORD
from mlflow_triton.sync import file as sync_file
from mlflow_triton.sync import run_once
from mlflow_triton.sync.reconcile import Reconciler

from . import timing

NAMES = [f"copy{number}" for number in range(200)]


def run(triton: Triton, folder: Path) -> None:
    # Ensembles of one step, which load without a process each.
    maps = "input_map { key: 'INPUT0' value: 'INPUT0' } output_map { key: 'OUTPUT0' value: 'OUTPUT0' }"
    steps = f"ensemble_scheduling {{ step {{ model_name: 'step' model_version: -1 {maps} }} }}"
    config = scale_config(backend="ensemble", extra=steps).replace("backend:", "platform:")
    file = folder / "sync.yaml"
    file.write_text("deployments:\n" + "".join(f"  {name}: models:/{name}@champion\n" for name in NAMES))
    with mlflow_server(folder) as server, moto_server() as s3, environment(MLFLOW_TRACKING_URI=server.url):
        add_version(server.client, "original", save_bundle(folder, {"config.pbtxt": config}))
        original = server.client.get_model_version("original", "1")
        for name in NAMES:
            server.client.create_registered_model(name)
            server.client.create_model_version(name, original.source, original.run_id)
            server.client.set_registered_model_alias(name, "champion", "1")
        (folder / "disk").mkdir()
        for where, store in (("a disk", Disk(folder / "disk")), ("S3", Bucket(s3))):
            _fill(store, folder, config)
            with Triton(store.address) as full, environment(**full.env):
                _time(f"an idle pass over {len(NAMES)} deployments, on {where}", file)


def _fill(store: Disk | Bucket, folder: Path, config: str) -> None:
    """As 200 creates would, which take minutes."""
    with Triton(store.address) as server, server.client() as client:
        client.create_deployment("step", scaler(folder, "bundle", 1)[0])
        client.create_deployment("original", "models:/original/1")
        record = client.target().existing("original").dumps().decode()
    archives = [path for path in store.contents() if path.startswith(".mlflow-triton.original.")]
    for name in NAMES:
        files = {RECORD: record.replace("original", name), "config.pbtxt": config, "1/.keep": ""}
        store.write({f"{name}/{path}": text for path, text in files.items()})
        store.write({path.replace("original", name): "" for path in archives})


def _time(work: str, file: Path) -> None:
    assert all(result.in_step for result in run_once(file))  # it writes the tags
    running, read = Reconciler("triton", Settings()), sync_file.read(file)
    assert {result.action for result in running.run(read)} == {"none"}
    calls = {"a sync that is running": lambda: running.run(read), "the first pass of a process": lambda: run_once(file)}
    timing.latency(work, calls, seconds=0, check=False)
    running.close()
