"""The released version. tests/data holds its package, as `git archive a81585e mlflow_triton` gives it."""

import subprocess
import sys
import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).parent.parent / "data/released-a81585e.tar.gz"
_CHECK = "import mlflow_triton, os\nassert mlflow_triton.__file__.startswith(os.getcwd())\n"


class Released:
    def __init__(self, folder):
        self.folder = folder
        with tarfile.open(ARCHIVE) as tar:
            tar.extractall(folder)

    def run(self, program, *arguments, exit_code=0):
        """Run Python code that imports the released package in place of ours. Returns what it printed."""
        words = [sys.executable, "-c", _CHECK + program, *arguments]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == exit_code, done.stderr
        return done.stdout
