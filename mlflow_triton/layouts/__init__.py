"""From an MLflow model to a Triton model folder. flavors.py has the table of flavors."""

from .flavors import FLAVORS, choose_flavor, files_read, flavor_named, lay_out

__all__ = ["FLAVORS", "choose_flavor", "files_read", "flavor_named", "lay_out"]
