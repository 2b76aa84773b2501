"""Turning dynamic batching on for an ONNX model, where that changes no answer and no shape."""

from __future__ import annotations

import importlib.util
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

from ..inference import inputs, spec
from ..inference.spec import ModelSpec
from ..layouts import model_config
from ..layouts.base import Layout, LayoutRequest
from ..record import CONFIG, content
from ..runtime import rows
from ..schema import DTYPES
from . import checks, row_trial
from .row_trial import Doubt

ANY_NUMBER_OF_ROWS = 2**31 - 1
"""Triton refuses a request above max_batch_size, and without batching it takes any."""


def apply_default(request: LayoutRequest, layout: Layout) -> None:
    """Decide on batching if neither the user nor the model has, and add a note that tells the decision."""
    if not (layout.onnx_file and layout.generated) or request.options.max_batch_size is not None:
        return
    config = model_config.parse(content(layout.files, CONFIG) or b"", CONFIG)
    model = spec.from_stored_config(request.name, config)
    try:
        _check_tensors(model)
        _check_files(request, layout.onnx_file)
        if request.options.dry_run:
            layout.notes.append(
                "Dynamic batching would be turned on if a trial showed that the rows are independent. "
                "A dry run evaluates no graph, so this plan's config is the one without batching."
            )
            return
        merged_rows = _run_trial(layout.onnx_file, model, _example_rows(layout, model))
    except Doubt as doubt:
        layout.notes.append(f"Dynamic batching is off, because {doubt}.")
        return
    config.max_batch_size = ANY_NUMBER_OF_ROWS
    config.dynamic_batching.preferred_batch_size.append(merged_rows)  # Triton stops merging there
    for entry in (*config.input, *config.output):
        del entry.dims[0]
    layout.files[CONFIG] = model_config.dumps(config)
    layout.rows_checked = True
    layout.notes.append(
        f"Dynamic batching is on, because the rows proved independent. Requests are merged up to {merged_rows:,} rows."
    )


def _check_tensors(model: ModelSpec) -> None:
    if not model.inputs:
        raise Doubt("it has no inputs")
    for tensor in (*model.inputs.values(), *model.outputs.values()):
        if tensor.shape[0] != -1:
            raise Doubt(f"{tensor.name!r} has no free first dimension")
        if len(tensor.shape) == 1:
            raise Doubt(f"it would change the shape of {tensor.name!r} from [rows] to [rows, 1] for Triton's clients")
    for tensor in model.inputs.values():
        if -1 in tensor.shape[1:]:
            raise Doubt(f"a row of {tensor.name!r} can have any size, so merged requests could need any memory")
    if any(entry.get("label_filename") for entry in model.config["output"]):
        raise Doubt("it would change the shape in which Triton's clients get the top classes and their labels")


def _check_files(request: LayoutRequest, file: Path) -> None:
    from ..layouts import onnx_graph, onnx_steps  # their library is slow to import

    if reason := onnx_steps.doubtful_step(onnx_graph.read(file)):
        raise Doubt(reason)
    if not checks.is_small(request.source):
        raise Doubt(f"a model of more than {checks.REHEARSE_UP_TO_BYTES >> 20} MB is not tried on this machine")
    if not importlib.util.find_spec("onnxruntime"):
        raise Doubt("its rows cannot be tried without onnxruntime. Install that where you deploy")


def _example_rows(layout: Layout, model: ModelSpec) -> row_trial.Tensors | None:
    if layout.example is None:
        return None
    try:
        arrays = inputs.to_arrays(inputs.normalise(layout.example), model)
    except Exception as error:  # the server has the last word on the example
        raise Doubt("its input example does not fit its inputs") from error
    if not rows.count(arrays):
        raise Doubt("the inputs of its example have no rows in common")
    return rows.cut(arrays, 0, row_trial.TRIED_ROWS)


def _run_trial(file: Path, model: ModelSpec, example: row_trial.Tensors | None) -> int:
    """The rows that a merged batch may have."""
    from ..layouts import onnx_graph, onnx_steps

    try:
        origins = onnx_steps.origins(onnx_graph.read(file), model.inputs)
        task = row_trial.Task(
            model=onnx_steps.with_outputs(file, origins),
            inputs={name: (DTYPES[each.datatype], each.shape[1:]) for name, each in model.inputs.items()},
            outputs=list(model.outputs),
            origins=origins,
            example=example,
        )
        done = subprocess.run(
            [sys.executable, row_trial.__file__],
            input=pickle.dumps(task),
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # each thread's buffer counts towards its memory
            capture_output=True,
            timeout=checks.REHEARSE_UP_TO_S,
            check=True,
        )
        verdict = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired as error:
        raise Doubt(f"trying its rows took more than {checks.REHEARSE_UP_TO_S} s") from error
    except Exception as error:  # a default must not fail a deployment
        raise Doubt("its rows could not be tried on this machine") from error
    if "doubt" in verdict:
        raise Doubt(verdict["doubt"])
    return verdict["rows"]
