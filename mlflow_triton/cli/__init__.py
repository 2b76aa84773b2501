"""The command `mlflow-triton`.

Help and shell completion must not wait for MLflow, pandas, NumPy or pydantic. So the modules that declare commands
import the rest of this package inside their functions.
"""

from .program import main

__all__ = ["main"]
