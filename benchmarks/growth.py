"""How time and memory grow, and that nothing leaks."""

import glob
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
from support.models import scaler
from support.servers import Triton

from . import data, timing

CALLS = 100_000


def _peak_mb(call: partial) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run(triton: Triton, folder: Path) -> None:
    client = triton.client()
    for columns in (30, 300):
        client.create_deployment(f"wide{columns}", data.logistic(folder, columns))
    sizes = ((10_000, 30), (100_000, 30), (10_000, 300))
    calls = {
        f"{rows:,} x {width}": partial(client.predict, f"wide{width}", data.floats(rows, width))
        for rows, width in sizes
    }
    timing.latency("ten times the rows, and the columns", calls, check=False)
    print("  client's peak allocation, MB:", {name: round(_peak_mb(call), 2) for name, call in calls.items()})
    _leaks(triton, client)
    _listing(triton, client, folder)


def _leaks(triton: Triton, client: object) -> None:
    small, large = data.floats(1), data.floats(10_000)
    family = psutil.Process(triton.process.pid).children(recursive=True)
    worker = next(each for each in family if "-u" in each.cmdline() and "/wide30/" in " ".join(each.cmdline()))

    def call(count: int) -> None:
        for number in range(count):
            client.predict("wide30", small if number % 500 else large)

    def state() -> str:
        processes = {"client": psutil.Process(), "worker": worker}
        held = (
            f"{name} {each.memory_info().rss / 1e6:.0f} MB, {each.num_fds()} descriptors"
            for name, each in processes.items()
        )
        return f"{'; '.join(held)}; {len(glob.glob('/dev/shm/mlflow_triton_client_*'))} regions"

    print(f"{CALLS:,} calls from 20 threads, one in 500 of 10,000 rows")
    with ThreadPoolExecutor(20) as pool:
        for label, count in (("warmed up", 10_000), ("halfway", CALLS // 2), ("at the end", CALLS // 2)):
            list(pool.map(call, [count // 20] * 20))
            print(f"  {label:<12} {state()}", flush=True)


def _listing(triton: Triton, client: object, folder: Path) -> None:
    """The copies are not loaded: 500 Python processes would measure the machine's memory instead."""
    client.create_deployment("copy0", scaler(folder, "bundle", 1)[0])
    for total in (50, 500):
        for number in range(len(client.list_deployments()), total):
            shutil.copytree(triton.repository / "copy0", triton.repository / f"copy{number}")
        timing.latency(
            f"list with {total} deployments", {"mlflow-triton": client.list_deployments}, rounds=2, check=False
        )
