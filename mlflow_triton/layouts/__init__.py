"""From an MLflow model to a Triton model folder: one function for each flavor."""

from __future__ import annotations

import importlib
import logging

from ..errors import InvalidInput
from ..sources import Source
from .base import Job, Layout

log = logging.getLogger(__name__)

PYFUNC = "python_function"
_LAYOUTS = {"triton": "bundle", "onnx": "onnx", PYFUNC: "pyfunc"}  # in order of preference


def choose_flavor(source: Source, requested: str | None) -> str:
    if requested is None:
        requested = next((flavor for flavor in _LAYOUTS if flavor in source.flavors), PYFUNC)
    flavor = PYFUNC if requested == "pyfunc" else requested
    if flavor not in source.flavors or (flavor not in _LAYOUTS and PYFUNC not in source.flavors):
        raise InvalidInput(
            f"The model cannot be deployed as {flavor!r}. It has the flavors {sorted(source.flavors)}, and needs "
            f"one of {list(_LAYOUTS)}."
        )
    return flavor


def lay_out(job: Job, flavor: str) -> Layout:
    module = _LAYOUTS.get(flavor, "pyfunc")
    if module != "pyfunc" and job.options.env != "build":
        log.warning("The option env is ignored: the %s flavor runs no worker.", flavor)
    return importlib.import_module(f".{module}", __name__).lay_out(job)
