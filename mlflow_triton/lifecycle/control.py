"""Making the server load and unload, and proving that it did."""

from __future__ import annotations

import logging
import re
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

from .. import model_config
from ..errors import InvalidInput, InvalidState, LoadFailed, ModelFailed, NoBackend, NoModelControl, NotFound, TimedOut
from ..record import CONFIG
from ..transports.protocol import CONTROL_TIMEOUT_S, Json, Transport
from . import polling
from .target import Target

log = logging.getLogger(__name__)
T = TypeVar("T")

SEEN_WITHIN_S = 2.0
_STAND_IN = b"class TritonPythonModel:\n    def execute(self, requests):\n        return []\n"
_STAND_IN_TENSOR = {"name": "x", "data_type": "TYPE_BOOL", "dims": [1]}


def wait_for(probe: Callable[[], T], timeout_s: float) -> T:
    """Call until the answer is true or the time is up. Returns the last answer."""
    deadline, pause = time.monotonic() + timeout_s, 0.02
    while not (answer := probe()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return answer


def index(replica: Transport) -> list[Json]:
    for _ in range(5):
        try:
            return replica.index()
        except (ModelFailed, InvalidInput):
            time.sleep(0.05)  # a file vanished while Triton listed the repository
    return replica.index()


def versions(replica: Transport, name: str) -> list[Json]:
    return [entry for entry in index(replica) if entry["name"] == name]


def live_config(replica: Transport, name: str) -> Json:
    try:
        return replica.config(name)
    except (NotFound, InvalidInput):
        return {}


def takes_loads(replica: Transport) -> bool:
    try:
        replica.unload(f"mlflow-triton-probe-{uuid.uuid4().hex}", CONTROL_TIMEOUT_S)
    except NoModelControl:
        return False
    return True


def check_control(target: Target) -> None:
    """Fail before anything is written unless every replica is up, and takes load calls or polls."""
    others = [replica for replica in target.server.replicas if not takes_loads(replica)]
    if others:
        polling.confirm(target, others[0])


def marked(name: str, release: str, text: bytes | None) -> model_config.Config:
    """A release's config with a new mark. Triton can miss changed files, but never a changed config."""
    config = model_config.parse(text or b"", CONFIG)
    config.name = name
    model_config.set_parameters(config, {model_config.RELEASE: release, model_config.LOAD: uuid.uuid4().hex})
    return config


def load(target: Target, replica: Transport, config: model_config.Config, timeout_s: float) -> None:
    """Return once the replica serves this very config."""
    name = config.name
    if not takes_loads(replica):
        _have_it_polled(target, replica, config, timeout_s)
        return
    logged = target.log_file.stat().st_size if target.log_file else 0
    try:
        replica.load(name, model_config.to_json(config), {}, timeout_s + 2)
    except TimedOut as error:
        raise TimedOut(f"{name!r} did not load in {timeout_s:g} s. Raise the option timeout.") from error
    except (InvalidInput, ModelFailed, NotFound) as error:
        if "failed to poll" in error.message and not versions(replica, name):
            raise _unseen(target, replica) from error
        raise _load_failure(target, replica, config, error.message, logged) from error
    mark = config.parameters[model_config.LOAD].string_value
    if model_config.parameter(live_config(replica, name), model_config.LOAD) != mark:
        raise LoadFailed(f"Triton at {replica.address} accepted the load of {name!r}, but does not serve it.")
    # The server reports not ready until a replaced version number has finished unloading.
    wait_for(lambda: _is_calm(replica, name, ("UNLOADING",)), CONTROL_TIMEOUT_S)


def _is_calm(replica: Transport, name: str, busy: tuple[str, ...]) -> bool:
    """Readiness is asked first: on S3, the index costs Triton requests for each entry of the repository."""
    return replica.ready() or all(each.get("state") not in busy for each in versions(replica, name))


def serves(replica: Transport, name: str) -> str | None:
    """The live release's id, "" if it bears no mark, or None if the model is not serving."""
    config = live_config(replica, name)
    return (model_config.parameter(config, model_config.RELEASE) or "") if config else None


def _have_it_polled(target: Target, replica: Transport, config: model_config.Config, timeout_s: float) -> None:
    name, release = config.name, config.parameters[model_config.RELEASE].string_value
    stored = model_config.new()
    stored.CopyFrom(config)
    del stored.parameters[model_config.LOAD]
    if not target.repository.shares_disk:
        time.sleep(1.1)  # on S3, Triton tells times apart by whole seconds
    before = versions(replica, name)
    if target.repository.read(name, CONFIG) != model_config.dumps(stored):
        target.repository.put(name, {CONFIG: model_config.dumps(stored)})
    if not wait_for(lambda: versions(replica, name), SEEN_WITHIN_S):
        raise _unseen(target, replica)

    def is_live() -> bool:
        for entry in versions(replica, name):
            if entry not in before and entry.get("reason", "unloaded") != "unloaded" and entry["state"] != "LOADING":
                raise _load_failure(target, replica, config, entry["reason"], 0)
        return serves(replica, name) == release

    if not wait_for(is_live, timeout_s):
        raise TimedOut(
            f"Triton at {replica.address} did not pick up {name!r} in {timeout_s:g} s. Its log says why. If it is "
            "only slow, raise the option timeout."
        )


def _unseen(target: Target, replica: Transport) -> InvalidState:
    return InvalidState(
        f"Triton at {replica.address} does not see the repository {target.repository.location()}. "
        "TRITON_MODEL_REPO must be the folder or bucket behind the server's --model-repository."
    )


def _load_failure(
    target: Target, replica: Transport, config: model_config.Config, reason: str, logged: int
) -> Exception:
    if "unable to find backend library" in reason or "unable to find 'libtriton" in reason:
        return NoBackend(
            f"Triton at {replica.address} has no {model_config.backend(config)!r} backend, which {config.name!r} "
            f"needs. Use a server that has it. Triton said: {reason}"
        )
    if "failed to poll" in reason:  # Triton gives the cause only to its log
        causes = []
        if target.log_file:
            with target.log_file.open("rb") as file:
                file.seek(logged)
                causes = re.findall(
                    rf"Poll failed for model directory '{re.escape(config.name)}': (.*)",
                    file.read().decode(errors="replace"),
                )
        reason += f": {causes[-1]}" if causes else ". Triton refused its config; the server's log says why."
    return LoadFailed(f"Triton at {replica.address} could not load {config.name!r}: {reason}")


def failed_versions(replica: Transport, name: str) -> list[int]:
    """Versions whose failure keeps /v2/health/ready at 400, until something loads under their number."""
    return [
        int(entry["version"])
        for entry in ([] if replica.ready() else versions(replica, name))
        if entry.get("state") == "UNAVAILABLE" and entry.get("reason") != "unloaded" and entry.get("version")
    ]


def unload(replica: Transport, name: str, timeout_s: float) -> None:
    """Return once the model is gone from memory, and the server bears it no grudge."""

    def unloaded() -> None:
        replica.unload(name, timeout_s)
        if not wait_for(lambda: _is_calm(replica, name, ("LOADING", "UNLOADING")), timeout_s):
            raise TimedOut(f"{name!r} is still busy at {replica.address} after {timeout_s:g} s. Try again.")

    unloaded()
    failed = failed_versions(replica, name)
    if failed:
        stand_in = model_config.new(
            name=name,
            backend="python",
            input=[_STAND_IN_TENSOR],
            output=[_STAND_IN_TENSOR],
            version_policy={"all": {}},
        )
        try:
            replica.load(name, model_config.to_json(stand_in), {f"{n}/model.py": _STAND_IN for n in failed}, timeout_s)
        except (InvalidInput, ModelFailed):
            log.warning("%s will report not ready until %r loads, or it restarts.", replica.address, name)
        unloaded()


def ensembles_needing(replica: Transport, name: str) -> set[str]:
    loaded = {entry["name"] for entry in index(replica) if entry.get("state") == "READY"} - {name}
    return {
        other
        for other in loaded
        for step in live_config(replica, other).get("ensemble_scheduling", {}).get("step", ())
        if step["model_name"] == name
    }
