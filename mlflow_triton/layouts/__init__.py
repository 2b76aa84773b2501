"""From an MLflow model to a Triton model folder."""

from .flavors import choose_flavor, lay_out

__all__ = ["choose_flavor", "lay_out"]
