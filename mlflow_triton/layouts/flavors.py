"""The table of flavors, and the choice among them.

To add a flavor, write a module with a `lay_out` function, add a row to FLAVORS, and add a sample model to
tests/contracts/test_flavor_contract.py.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .. import sources
from ..errors import InvalidInput
from ..options import Options
from ..sources import Source
from . import bundle, pyfunc, pytorch, tensorflow
from .base import Layout, LayoutRequest, NeedsWorker

log = logging.getLogger(__name__)

PYFUNC = "python_function"


@dataclass(frozen=True)
class Flavor:
    """How models of one MLflow flavor are deployed."""

    lay_out: Callable[[LayoutRequest], Layout]
    """Makes the model folder. If it raises NeedsWorker, the model is deployed through pyfunc instead."""
    is_detected: bool = True
    """Whether it is chosen without being asked for."""
    optional_backend: str | None = None
    """The backend that it runs on, if the embedded server lacks that one."""
    may_use_worker: bool = True
    """If not, the option env has no effect."""
    ignores_compile: bool = False
    """Whether the model is ONNX already."""
    reads_run_artifacts: bool = False
    """Whether a config and label files that were logged to the model's run belong to the model."""
    is_copied_to_version_folder: bool = False
    """Whether the live release's files are also put into NAME/1/, where scripts for NVIDIA's plugin look."""


def _lay_out_onnx(request: LayoutRequest) -> Layout:
    from . import onnx  # its library is slow to import

    return onnx.lay_out(request)


def _lay_out_worker(request: LayoutRequest) -> Layout:
    if request.options.compile != "auto":
        return pyfunc.lay_out(request)
    from . import auto  # it imports onnx

    return auto.lay_out(request)


FLAVORS = {  # in order of preference
    "triton": Flavor(bundle.lay_out, may_use_worker=False),
    "onnx": Flavor(
        _lay_out_onnx,
        may_use_worker=False,
        ignores_compile=True,
        reads_run_artifacts=True,
        is_copied_to_version_folder=True,
    ),
    "tensorflow": Flavor(tensorflow.lay_out, optional_backend="tensorflow"),
    "pytorch": Flavor(pytorch.lay_out, optional_backend="pytorch", is_detected=False),
    PYFUNC: Flavor(_lay_out_worker),
}


def flavor_named(name: str) -> Flavor:
    """The row of a flavor. One that has no row, such as sklearn, is deployed through pyfunc."""
    return FLAVORS.get(name, FLAVORS[PYFUNC])


def choose_flavor(source: Source, requested: str | None) -> str:
    """The requested flavor if the model can be deployed as that, or without a request the preferred one."""
    detected = [name for name, flavor in FLAVORS.items() if flavor.is_detected]
    if requested is None:
        requested = next((name for name in detected if name in source.flavors), PYFUNC)
    name = PYFUNC if requested == "pyfunc" else requested
    if name not in source.flavors or (name not in detected and PYFUNC not in source.flavors):
        usable = any(each in source.flavors for each in detected)
        remedy = "Leave the flavor out, to have it detected" if usable else f"It needs one of {detected}"
        raise InvalidInput(
            f"The model cannot be deployed as {name!r}. It has the flavors {sorted(source.flavors)}. {remedy}."
        )
    return name


def files_read(source: Source) -> dict[str, Path]:
    """Every file that a layout of this model may read, by name."""
    if any(flavor_named(name).reads_run_artifacts for name in source.flavors):
        return {**sources.logged_beside(source), **source.files}
    return dict(source.files)


def lay_out(request: LayoutRequest, flavor_name: str) -> Layout:
    """The model folder for a flavor that `choose_flavor` gave."""
    flavor = flavor_named(flavor_name)
    if not flavor.may_use_worker and request.options.env != "build":
        log.warning("The option env is ignored: the %s flavor runs no worker.", flavor_name)
    if request.options.compile == "onnx" and not flavor.ignores_compile:
        from . import compiled  # it imports onnx

        _warn_of_worker_options(request.options)
        return compiled.lay_out(request)
    try:
        layout = flavor.lay_out(request)  # first, since a reason in the model itself is the more useful one
        if flavor.optional_backend and request.not_native:
            raise NeedsWorker(request.not_native)
        if flavor.optional_backend and request.options.log_requests:
            raise NeedsWorker("only a worker has a request log")
        if flavor.optional_backend and request.is_embedded():
            raise NeedsWorker(f"the server has no {flavor.optional_backend} backend")
    except NeedsWorker as reason:
        layout = _lay_out_worker(request)
        layout.notes.insert(0, f"Runs through pyfunc, because {reason}.")
    if "python" not in layout.details:
        _warn_of_worker_options(request.options)
    return layout


def _warn_of_worker_options(options: Options) -> None:
    names = {"concurrency", "idle_timeout", "log_requests", "env_vars", "secrets", "config_overrides"}
    chosen = options.model_dump(include=names, by_alias=True)
    for name, value in {**chosen, "compile=auto": options.compile == "auto"}.items():
        if value:
            log.warning("The option %s is ignored: this model runs on a backend of Triton's, with no worker.", name)
