"""What Triton's Python backend imports. It is copied beside a zip file of the runtime, which has the same name."""

import os
import sys

sys.path.insert(0, os.path.abspath(__file__).removesuffix(".py") + ".zip")

from mlflow_triton_runtime.router.backend import TritonPythonModel  # noqa: F401
