"""What Triton's Python backend imports. It is copied to NAME/1/<release>.py, beside its release's folder."""

import os
import sys

sys.dont_write_bytecode = True  # new files in the repository make a polling server reload
sys.path.insert(0, os.path.abspath(__file__).removesuffix(".py"))

from mlflow_triton_runtime.host.backend import TritonPythonModel  # noqa: E402, F401
