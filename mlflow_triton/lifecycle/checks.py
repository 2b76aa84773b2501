"""What a loaded release must pass before it is committed, and what users are told about it."""

from __future__ import annotations

import logging
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ..compile import agreement
from ..errors import CannotBatch, InvalidInput, LoadFailed, ModelFailed
from ..files import readers, request_logs
from ..files.chunks import ReadOptions
from ..inference import inputs
from ..inference.predictor import Predictor
from ..inference.spec import ModelSpec, TensorSpec
from ..layouts import model_config
from ..layouts.base import Layout, LayoutRequest, signature
from ..options import Options
from ..record import Release, deployment_of
from ..runtime import CANNOT_BATCH, ROWS_INTERACT, DataError, rows
from ..runtime.errors import fails_example
from ..runtime.redaction import redact
from ..schema import ModelKind, datatype_of
from ..settings import Settings
from ..sources import Source
from ..transports import Server
from . import health
from .stubs import Stubs

log = logging.getLogger(__name__)

REHEARSE_UP_TO_BYTES = 64 << 20
REHEARSE_UP_TO_S = 10


def name_can_load(request: LayoutRequest, layout: Layout) -> None:
    """A space in the name hangs Triton's Python backend, on which the embedded server runs every model."""
    if " " not in request.name:
        return
    if any(path.endswith(".py") for path in layout.files) or request.is_embedded():
        raise InvalidInput(
            f"This server cannot load this model as {request.name!r}, because of the space. Deploy it under a new name."
        )


def log_is_apart(chosen: Options, repository: str) -> None:
    """Triton takes every folder of its repository for a model, and does not start with one that is none."""

    def prefix(place: str) -> str:
        return (place if "://" in place else os.path.realpath(place)).rstrip("/") + "/"

    if chosen.log_requests and prefix(chosen.log_requests).startswith(prefix(repository)):
        raise InvalidInput(f"log_requests must lie outside the model repository, {repository}.")


def described(server: Server, name: str) -> ModelSpec:
    return Predictor(server, name).describe()


def loaded_release(server: Server, name: str, release: Release, layout: Layout) -> ModelSpec:
    """Raise unless the release passes, and return what the server says of it.

    A worker has tried its own example while loading. The layout's example is for the other backends.
    """
    model, replica = Predictor(server, name), server.replicas[0]
    spec = model.describe()
    if (instances := model_config.instances(spec.config)) > 1:  # only the server knows how many GPUs it has
        log.info("%s: instances=%d in all, at %s.", deployment_of(name), instances, replica.address)
    if layout.example is not None:
        batched = spec.model_kind is not ModelKind.TRITON and spec.max_batch_size > 0
        _try_example(model, layout.example, row_by_row=batched and not layout.rows_checked)
    for reference in layout.references:
        _compare(model, reference, spec.max_batch_size)
    if spec.model_kind is ModelKind.PYFUNC and release.options.get("env", "build") not in ("build", "packed"):
        *mismatches, python = model.ask_worker({"mismatches": True})["predictions"]
        if python != f"Python {release.details['python']}":
            mismatches.append(f"it is {python}, not {release.details['python']}")
        if mismatches:
            log.warning("env=%s differs from the model's own: %s.", release.options["env"], "; ".join(mismatches))
    if spec.model_kind is ModelKind.PYFUNC and release.options.get("log_requests"):
        problem = health.check(server.controlled()[0], spec.config, Stubs(replica.address)).report.get("log_problem")
        if problem:
            log.warning(
                "%s: the request log will drop its requests at %s. %s",
                deployment_of(name),
                replica.address,
                redact(problem),
            )
    if layout.may_trace:
        _report_tracing(model, is_agent=bool(spec.traits.get("task")))
    return spec


def _report_tracing(model: Predictor, is_agent: bool) -> None:
    """Most other models make no traces, so for them it is no warning."""
    found = model.ask_worker({"tracing": True})["predictions"]
    if found["to"]:
        experiment = f"the experiment {found['experiment']}" if found["experiment"] else "the default experiment"
        outcome = f"Any traces go to {found['to']}, into {experiment}."
    else:
        outcome = "Tracing is off. To turn it on, name a server with -C env_vars=MLFLOW_TRACKING_URI=http://HOST:PORT."
    is_surprising = found["problem"] or (is_agent and not found["to"])
    text = f"{found['problem'].rstrip('.')}. {outcome}" if found["problem"] else outcome
    log.log(logging.WARNING if is_surprising else logging.INFO, "%s: %s", deployment_of(model.name), text)


def _compare(model: Predictor, reference: agreement.Reference, max_rows: int) -> None:
    """The server has its own runtime and devices, which may compute otherwise than the converter's."""
    count = rows.count(reference.data) or 0
    step = max_rows or count  # one batch at a time, which a short queue still takes
    try:
        answers = [model.predict(rows.cut(reference.data, start, start + step)) for start in range(0, count, step)]
        difference = agreement.difference(np.concatenate([each["predictions"] for each in answers]), reference)
    except (InvalidInput, ModelFailed) as error:
        difference = error.message
    if difference:
        raise LoadFailed(
            f"On the server, the compiled model does not answer as the original does. {difference}\n"
            "Try device=cpu or a larger tolerance. Without compile, it runs in a worker."
        )


def sample(name: str, source: Source, chosen: Options, settings: Settings) -> Any:
    """The rows of the option compile_data, typed by the model's signature."""
    if not (chosen.compile and chosen.compile_data):
        return None
    model = ModelSpec("", {}, {}, model_kind=ModelKind.PYFUNC, signature=signature(source))
    try:
        file = Path(chosen.compile_data)
        if request_logs.is_request_log(chosen.compile_data):
            file = request_logs.extract(chosen.compile_data, name, settings, source.scratch)
        return readers.read_whole(file, ReadOptions(model))[0]
    except (DataError, OSError) as error:
        raise InvalidInput(f"compile_data={chosen.compile_data}: {error}\nAn empty compile_data= resets it.") from error


def is_small(source: Source) -> bool:
    """Whether this machine may evaluate the model's ONNX graph."""
    return sum(path.stat().st_size for path in source.files.values()) <= REHEARSE_UP_TO_BYTES


def rehearse_onnx(source: Source, file: Path, example: Any) -> None:
    """Try the example here if that is cheap, so that a broken model never gets traffic.

    Triton's own model_warmup would be the place, but one that fails crashes Triton 2.51.
    Only onnxruntime's built-in operators run here, and none of them opens a file or a connection.
    """
    if not is_small(source):
        return
    try:
        import onnxruntime

        quiet = onnxruntime.SessionOptions()
        quiet.log_severity_level = 4
        session = onnxruntime.InferenceSession(file, quiet, ["CPUExecutionProvider"])
        specs = {}
        for each in session.get_inputs():
            kind = {"float": "float32", "string": "object"}.get(each.type[7:-1], each.type[7:-1])
            shape = tuple(dim if isinstance(dim, int) else -1 for dim in each.shape)
            specs[each.name] = TensorSpec(each.name, datatype_of(np.dtype(kind)) or "", shape)
        feed = inputs.to_arrays(example, ModelSpec("", specs, {}, signature=signature(source)))
    except Exception:  # the server has the last word
        return
    run = onnxruntime.RunOptions()
    timer = threading.Timer(REHEARSE_UP_TO_S, setattr, (run, "terminate", True))
    timer.start()
    try:
        session.run(None, feed, run)
    except Exception as error:
        if not run.terminate:
            raise LoadFailed(fails_example(error)) from error
    finally:
        timer.cancel()


def _try_example(model: Predictor, example: Any, row_by_row: bool) -> None:
    def answer(data: Any) -> Any:
        result = model.predict(data)
        return result["predictions"] if isinstance(result, dict) else result["outputs"].to_dict()

    try:
        whole = answer(example)
    except (InvalidInput, ModelFailed) as error:
        raise LoadFailed(fails_example(error)) from error
    size = rows.count(example) or 0
    for row in range(min(size, 16) if row_by_row and size > 1 else 0):
        if not rows.agree(rows.cut(whole, row, row + 1), answer(rows.cut(example, row, row + 1))):
            raise CannotBatch(f"{CANNOT_BATCH}: {ROWS_INTERACT}. Set max_batch_size=0.")
