"""`make demo` with empty caches, in a clone of the last commit and in one of the first release."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from support.servers import Triton

from . import timing

FIRST_RELEASE = "a81585e"


def run(triton: Triton, folder: Path) -> None:
    def demo(commit: str) -> None:
        work = Path(tempfile.mkdtemp(dir=folder))
        subprocess.run(["git", "clone", "-q", Path(__file__).parent.parent, work / "clone"], check=True)
        subprocess.run(["git", "-C", work / "clone", "checkout", "-q", commit], check=True)
        caches = ("UV_CACHE_DIR", "PIP_CACHE_DIR", "MLFLOW_TRITON_CACHE", "PYTHONPATH")
        variables = {name: value for name, value in os.environ.items() if name not in caches}
        variables["XDG_CACHE_HOME"] = str(work / "cache")
        subprocess.run(["make", "-C", work / "clone", "demo"], env=variables, check=True, capture_output=True)

    calls = {commit: partial(demo, commit) for commit in ("HEAD", FIRST_RELEASE)}
    timing.latency("make demo, with empty caches", calls, 0, rounds=1, check=False)
