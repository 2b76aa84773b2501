"""From an MLflow model to a Triton model folder: one function for each flavor."""

from __future__ import annotations

import importlib
import logging
from typing import Any

from ..errors import InvalidInput
from ..sources import Source
from .base import EMBEDDED, Layout, LayoutRequest

log = logging.getLogger(__name__)

PYFUNC = "python_function"
_LAYOUTS = {"triton": "bundle", "onnx": "onnx", "tensorflow": "pyfunc", PYFUNC: "pyfunc"}  # in order of preference
_NATIVE = {"pytorch": "torchscript", "tensorflow": "saved_model"}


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


def lay_out(job: LayoutRequest, flavor: str) -> Layout:
    module = _LAYOUTS.get(flavor, "pyfunc")
    if module != "pyfunc" and job.options.env != "build":
        log.warning("The option env is ignored: the %s flavor runs no worker.", flavor)
    if job.options.compile and module != "onnx":
        return _module("compiled").lay_out(job)
    backend = flavor if flavor in _NATIVE else None
    if backend is None:
        return _module(module).lay_out(job)
    native = _module("native")
    try:
        layout = getattr(native, _NATIVE[backend])(job)
        if job.not_native:
            raise native.Unfit(job.not_native)
        if job.about_server().get("name") == EMBEDDED:
            raise native.Unfit(f"the server has no {backend} backend")
    except native.Unfit as reason:
        layout = _module("pyfunc").lay_out(job)
        layout.notes.insert(0, f"Runs through pyfunc, because {reason}.")
    return layout


def _module(name: str) -> Any:
    """Each loads on first use, with the libraries that it needs."""
    return importlib.import_module(f".{name}", __package__)
