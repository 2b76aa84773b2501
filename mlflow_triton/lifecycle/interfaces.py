"""What a model takes and gives, and how a change alters that for its callers."""

from __future__ import annotations

import json

from mlflow.exceptions import MlflowException

from ..inference.predictor import Predictor
from ..inference.spec import ModelSpec
from ..record import Release
from ..runtime import RELEASE, REQUEST, RESPONSE, ROWS
from ..transports import Server


def of(spec: ModelSpec) -> dict[str, str]:
    """The type of each input, output and param, as our client's callers see them."""
    if not spec.model_kind.is_pyfunc:
        return _tensors(spec)
    described = {}
    for side, columns in spec.signature.items():
        for position, column in enumerate(columns):
            rest = {key: value for key, value in column.items() if key not in ("name", "type") and value is not True}
            described[f"{side[:-1]} {column.get('name', position)}"] = (
                f"{column['type']}{f' {json.dumps(rest)}' if rest else ''}"
            )
    return described


def _tensors(spec: ModelSpec) -> dict[str, str]:
    return {
        f"{side} {name}": f"{each.datatype} {list(each.shape)}"
        for side, specs in (("input", spec.inputs), ("output", spec.outputs))
        for name, each in specs.items()
        if name not in (REQUEST, RESPONSE, ROWS, RELEASE)  # these only carry what the others describe
    }


def served(server: Server, name: str) -> ModelSpec | None:
    try:
        return Predictor(server, name).describe()
    except MlflowException:
        return None


def changes(old: Release, old_spec: ModelSpec | None, new_spec: ModelSpec) -> list[str]:
    """A sentence for each difference. `old_spec` is None if the old release is not serving."""
    before = old.interface or (of(old_spec) if old_spec else {})
    found = _differences(before, of(new_spec)) if before else []
    if found or old_spec is None:
        return found
    # Compiling or batching keeps a model's signature, and yet changes its tensors.
    in_tensors = _differences(_tensors(old_spec), _tensors(new_spec))
    return [f"for plain Triton clients, {'; '.join(in_tensors)}"] if in_tensors else []


def of_both(live: ModelSpec, candidate: ModelSpec) -> list[str]:
    """What keeps two releases from taking the same requests. Those of different kinds need only the same tensors."""
    are_pyfuncs = live.model_kind.is_pyfunc and candidate.model_kind.is_pyfunc
    found = _differences(of(live), of(candidate)) if are_pyfuncs else []
    return found or _differences(_tensors(live), _tensors(candidate))


def _differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    removed = [f"{key} ({old[key]}) is gone" for key in old if key not in new]
    added = [f"{key} ({new[key]}) is new" for key in new if key not in old]
    changed = [f"{key} was {old[key]}, and is now {new[key]}" for key in new if old.get(key, new[key]) != new[key]]
    return removed + added + changed
