"""python -m benchmarks [GROUP ...]"""

import importlib
import logging
import os
import platform
import sys
import tempfile
from pathlib import Path

from support.servers import Triton

GROUPS = ["models", "wire", "growth", "sync", "batch", "compiled"]


def main(groups: list[str]) -> None:
    logging.getLogger("mlflow_triton").setLevel(logging.WARNING)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", flush=True)
    for group in groups:
        with tempfile.TemporaryDirectory() as folder, Triton(Path(folder, "repository")) as triton:
            print(f"\n## {group}", flush=True)
            importlib.import_module(f"benchmarks.{group}").run(triton, Path(folder))


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(GROUPS):
        sys.exit(f"The groups are: {' '.join(GROUPS)}")
    main(sys.argv[1:] or GROUPS)
