"""What a loaded release must pass before it is committed, and what users are told about it."""

from __future__ import annotations

import json
import logging
from typing import Any

from mlflow.exceptions import MlflowException

from ..errors import InvalidInput, LoadFailed, ModelFailed
from ..inference.predictor import Predictor
from ..inference.spec import ModelSpec
from ..record import Release
from ..runtime import ROWS_INTERACT, rows
from ..transports import Server
from ..transports.protocol import Transport

log = logging.getLogger(__name__)


def predictor(replica: Transport, name: str) -> Predictor:
    return Predictor(Server([replica.address]), name)


def loaded_release(replica: Transport, name: str, release: Release, example: Any) -> None:
    """A worker has tried its own example while loading; `example` is for the other backends."""
    model = predictor(replica, name)
    spec = model.describe()
    release.interface = interface(spec)
    if example is not None:
        _try_example(model, example, batched=bool(spec.kind and spec.max_batch_size))
    if spec.kind == "pyfunc" and release.options.get("env", "build") not in ("build", "packed"):
        *mismatches, python = model.ask_worker({"mismatches": True})["predictions"]
        if python != f"Python {release.details['python']}":
            mismatches.append(f"it is {python}, not {release.details['python']}")
        if mismatches:
            log.warning("env=%s differs from the model's own: %s.", release.options["env"], "; ".join(mismatches))


def _try_example(model: Predictor, example: Any, batched: bool) -> None:
    def answer(data: Any) -> dict[str, Any]:
        return model.predict(data)["outputs"].to_dict()

    try:
        whole = answer(example)
    except (InvalidInput, ModelFailed) as error:
        raise LoadFailed(
            f"The model fails on its own input example: {error.message}\n"
            "If the example is at fault, set check_example=false."
        ) from error
    size = rows.count(example) or 0
    for row in range(min(size, 16) if batched and size > 1 else 0):
        if not rows.agree(rows.cut(whole, row, row + 1), answer(rows.cut(example, row, row + 1))):
            raise LoadFailed(f"The model cannot be batched: {ROWS_INTERACT}. Set max_batch_size=0.")


def interface(spec: ModelSpec) -> dict[str, str]:
    """The type of each input, output and param, as callers see them."""
    if spec.kind in (None, "onnx"):
        sides = (("input", spec.inputs), ("output", spec.outputs))
        return {
            f"{side} {name}": f"{each.datatype} {list(each.shape)}"
            for side, specs in sides
            for name, each in specs.items()
        }
    described = {}
    for side, columns in spec.signature.items():
        for position, column in enumerate(columns):
            rest = {key: value for key, value in column.items() if key not in ("name", "type") and value is not True}
            described[f"{side[:-1]} {column.get('name', position)}"] = (
                f"{column['type']}{f' {json.dumps(rest)}' if rest else ''}"
            )
    return described


def live_interface(replica: Transport, name: str) -> dict[str, str]:
    try:
        return interface(predictor(replica, name).describe())
    except MlflowException:
        return {}


def changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    removed = [f"{key} ({old[key]}) is gone" for key in old if key not in new]
    added = [f"{key} ({new[key]}) is new" for key in new if key not in old]
    changed = [f"{key} was {old[key]}, and is now {new[key]}" for key in new if old.get(key, new[key]) != new[key]]
    return removed + added + changed if old else []
