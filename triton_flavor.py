"""The name under which scripts written for NVIDIA's plugin import the `triton` flavor."""

from mlflow_triton.flavor import FLAVOR_NAME, log_model, save_model

__all__ = ["FLAVOR_NAME", "log_model", "save_model"]
