"""Whether a deployment's requests can be split between its live release and a candidate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from ..errors import InvalidInput
from ..inference.spec import ModelSpec
from ..runtime import ROWS
from . import interfaces

REMEDY = "To update it at once, reset the option with -C rollout=."
Reader = Callable[[str], bytes | None]
"""Gives a file of a release's folder."""


def refuse(name: str, reason: str) -> NoReturn:
    raise InvalidInput(f"The requests of {name!r} cannot be split for a rollout: {reason}. {REMEDY}")


def check_alone(name: str, model: ModelSpec, which: str) -> None:
    """`which` is "the live release" or "the candidate"."""
    config = model.config
    tensors = [*config.get("input", ()), *config.get("output", ())]
    if model.stateful:
        refuse(name, f"{which} takes sequences, whose state only one release can hold")
    if config.get("model_transaction_policy", {}).get("decoupled"):
        refuse(name, f"{which} is decoupled, and a stream that has begun cannot go to another release")
    if "ensemble_scheduling" in config:
        refuse(name, f"{which} is an ensemble, whose steps can have rollouts of their own")
    if any(each.get("data_type") == "TYPE_BF16" or each.get("is_shape_tensor") for each in tensors):
        refuse(name, f"{which} has a BF16 or shape tensor, which the router cannot read")


def check_versions(name: str, versions: list[Any], which: str) -> None:
    if len(versions) > 1:
        refuse(name, f"{which} serves several of Triton's version numbers")


def check_pair(name: str, live: ModelSpec, candidate: ModelSpec, of_live: Reader, of_candidate: Reader) -> None:
    changes = interfaces.of_both(live, candidate)
    if changes:
        refuse(name, f"the interface has changed ({'; '.join(changes)})")
    if ROWS in live.inputs and ROWS in candidate.inputs and _columns(live) != _columns(candidate):
        refuse(name, f"the interface has changed (the columns of {ROWS} are in another order)")
    if live.recipe and candidate.recipe and _shaping(live) != _shaping(candidate):
        refuse(name, "the interface has changed (the two releases turn a caller's data into other tensors)")
    if _labels(live, of_live) != _labels(candidate, of_candidate):
        refuse(name, "the interface has changed (the class labels of an output are others)")


def _columns(model: ModelSpec) -> list[Any]:
    return [column.get("name") for column in model.signature.get("inputs", ())]


def _shaping(model: ModelSpec) -> Any:
    assert model.recipe
    inputs = [{key: value for key, value in entry.items() if key != "refuses"} for entry in model.recipe["inputs"]]
    return inputs, model.recipe["result"]


def _labels(model: ModelSpec, read: Reader) -> dict[str, list[bytes]]:
    """Triton takes them from the router's config, whichever release has answered."""
    files = {each["name"]: each.get("label_filename") for each in model.config.get("output", ())}
    return {name: (read(file) or b"").splitlines() for name, file in files.items() if file}
