"""python -m benchmarks [GROUP ...]"""

import contextlib
import importlib
import logging
import os
import platform
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from support.servers import Triton

from . import chart, load, report, serving, subjects

MODELS = list(subjects.BUILDERS)
OTHERS = [
    "pipeline",
    "scoring_server",
    "gateway",
    "streaming",
    "waiting",
    "monitoring",
    "routing",
    "rollouts",
    "memory",
    "deploy",
    "wire",
    "growth",
    "sync",
    "idle_sync",
    "fleet",
    "batch",
    "demo",
]
CHART = Path(__file__).parent.parent / "docs/speed.svg"


@contextlib.contextmanager
def _fresh_server(group: str) -> Iterator[tuple[Triton, Path]]:
    print(f"\n## {group}", flush=True)
    with tempfile.TemporaryDirectory() as folder, Triton(Path(folder, "repository")) as triton:
        yield triton, Path(folder)


def main(groups: list[str]) -> None:
    if unknown := set(groups) - {"serving", *MODELS, *OTHERS}:
        sys.exit(
            f"There is no group {min(unknown)}. The groups are: {' '.join(MODELS + OTHERS)}. "
            f"`serving` stands for the first {len(MODELS)}."
        )
    models = [name for name in MODELS if name in groups or "serving" in groups]
    if models:
        load.require_wrk()
    logging.getLogger("mlflow_triton").setLevel(logging.WARNING)
    logging.getLogger("mlflow").setLevel(logging.ERROR)  # its advice on saving models would bury the figures
    warnings.filterwarnings("ignore", module=r"mlflow\.")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", flush=True)

    rows: list[report.Row] = []
    for name in models:
        with _fresh_server(name) as (triton, folder):
            rows += serving.run(subjects.BUILDERS[name](folder), triton, folder)
    if rows:
        print(f"\n{report.table(rows)}", flush=True)
    if models == MODELS:  # a run of one model must not replace the whole chart
        chart.draw(rows, CHART)
        print(f"\nWrote {CHART}", flush=True)

    for group in OTHERS:
        if group in groups:
            with _fresh_server(group) as (triton, folder):
                importlib.import_module(f"benchmarks.{group}").run(triton, folder)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS + OTHERS)
