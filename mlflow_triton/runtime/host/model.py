"""What Triton's Python backend imports. It is copied to NAME/1/<release>.py, beside its release's folder."""

import os
import sys

sys.path.insert(0, os.path.join(os.path.abspath(__file__).removesuffix(".py"), "mlflow_triton_runtime.zip"))

from mlflow_triton_runtime.host.backend import TritonPythonModel  # noqa: F401
