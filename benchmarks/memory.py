"""What one small model costs in memory, awake and after `idle_timeout`."""

import time
from pathlib import Path

import psutil
from support.servers import Triton, eventually

from . import data, timing


def run(triton: Triton, folder: Path) -> None:
    client, frame = triton.client(), data.floats(1)
    server = psutil.Process(triton.process.pid)
    without_model = set(server.children(recursive=True))

    def processes() -> set[psutil.Process]:
        """Triton's Python process for the model, and the worker."""
        return set(server.children(recursive=True)) - without_model

    def report(state: str) -> None:
        timing.wait_until_quiet()
        sizes = [each.memory_full_info().pss / 1e6 for each in sorted(processes(), key=psutil.Process.create_time)]
        print(f"  {state:<20} {sum(sizes):4.0f} MB ({' + '.join(f'{size:.0f}' for size in sizes)})", flush=True)

    client.create_deployment("small", data.logistic(folder), config={"idle_timeout": 5})
    client.predict("small", frame)
    awake = len(processes())
    print("scaler + logistic regression: PSS of Triton's Python process and the worker")
    report("awake")
    eventually(lambda: len(processes()) < awake)
    report("after idle_timeout")
    start = time.perf_counter()
    client.predict("small", frame)
    print(f"  the request that wakes it takes {time.perf_counter() - start:.1f} s", flush=True)
