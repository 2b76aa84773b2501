"""Load from wrk, since a Python caller tops out before a fast server does."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from . import rest, timing

CONNECTIONS = 32
_ROUNDS = 3
_SCRIPT = Path(__file__).with_name("wrk.lua")


def require_wrk() -> None:
    if not shutil.which("wrk"):
        sys.exit("The benchmark needs wrk. Install it with `apt-get install wrk`, or see https://github.com/wg/wrk.")


def measure(endpoint: rest.Endpoint, frame: pd.DataFrame, seconds: int) -> float:
    """Requests a second. wrk sends the same bytes as `endpoint(frame)`, so that call checks their answer."""
    with tempfile.NamedTemporaryFile() as request:
        request.write(endpoint.encode(frame))
        request.flush()
        words = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout", "10s", "-s", _SCRIPT]
        words += [f"http://127.0.0.1:{endpoint.port}", "--", request.name]
        timing.wait_until_quiet()
        output = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    totals = json.loads(output.splitlines()[-1])
    if totals["refused"] or totals["socket_errors"]:
        raise RuntimeError(f"Requests failed under load:\n{output}")
    return totals["rate"]


def rates(work: str, endpoints: dict[str, rest.Endpoint], frame: pd.DataFrame) -> dict[str, float]:
    """Load the contenders in turn, round after round. Returns their median requests a second."""
    results: dict[str, list[float]] = {name: [] for name in endpoints}
    for _ in range(_ROUNDS):
        for name, endpoint in endpoints.items():
            results[name].append(measure(endpoint, frame, seconds=2))
    medians = {name: statistics.median(each) for name, each in results.items()}
    print(work)
    for name, rate in medians.items():
        ratio = next(iter(medians.values())) / rate
        spread = f"{min(results[name]):.0f} to {max(results[name]):.0f}"
        print(f"  {name:<56} median {rate:9.0f} /s  {spread:>16}  {ratio:6.2f}x", flush=True)
    return medians
