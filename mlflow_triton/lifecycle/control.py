"""Making the server load, and proving that it did."""

from __future__ import annotations

import copy
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

from ..errors import InvalidInput, LoadFailed, ModelFailed, NoModelControl, NotFound, TimedOut, Unavailable
from ..layouts import model_config
from ..record import CONFIG, shown_name
from ..runtime import routing
from ..runtime.constants import AT_START
from ..transports.protocol import CONTROL_TIMEOUT_S, ControlTransport, Json, probe_control
from ..transports.replicas import is_up, once_more_if_lost
from . import channel, load_errors, load_progress, polling
from .stubs import Stubs
from .target import Target

T = TypeVar("T")

SEEN_WITHIN_S = 2.0


def wait_for(probe: Callable[[], T], timeout_s: float) -> T:
    """Call until the answer is true or the time is up. Returns the last answer."""
    deadline, pause = time.monotonic() + timeout_s, 0.02
    while not (answer := probe()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return answer


def index(replica: ControlTransport) -> list[Json]:
    """Triton fails this call if a file vanishes while it lists the repository, and no transport repeats that."""
    for _ in range(5):
        try:
            return once_more_if_lost(replica.index)
        except (ModelFailed, InvalidInput):
            time.sleep(0.05)
    return replica.index()


def loaded(replica: ControlTransport, timeout_s: float = CONTROL_TIMEOUT_S) -> set[str]:
    """The names that it serves. Unlike the index, the statistics cost it no request to S3."""
    return {each["name"] for each in once_more_if_lost(lambda: replica.statistics(timeout_s))}


def versions(replica: ControlTransport, name: str) -> list[Json]:
    return [entry for entry in index(replica) if entry["name"] == name]


def live_config(replica: ControlTransport, name: str) -> Json:
    try:
        return once_more_if_lost(lambda: replica.config(name))
    except (NotFound, InvalidInput):
        return {}


def takes_loads(replica: ControlTransport) -> bool:
    try:
        once_more_if_lost(lambda: probe_control(replica, CONTROL_TIMEOUT_S))
    except NoModelControl:
        return False
    return True


def check_control(target: Target) -> None:
    """Fail before anything is written unless every replica is up, and takes load calls or polls."""
    replicas = target.replicas
    try:
        others = [replica for replica in replicas if not takes_loads(replica)]
    except Unavailable as error:
        if len(replicas) > 1 and any(map(is_up, replicas)):
            remedy = "Nothing was changed. Only a rollback goes ahead without a replica that the target lists."
            raise type(error)(f"{error.message}\n{remedy}") from error
        raise
    if others:
        polling.confirm(target, others[0])


def marked(name: str, release: str, text: bytes | None, is_start: bool = False) -> model_config.ModelConfig:
    """A release's config with a new mark. Triton can miss changed files, but never a changed config."""
    config = model_config.parse(text or b"", CONFIG)
    config.name = name
    config.ClearField("response_cache")  # see commit.without_response_cache
    mark = f"{AT_START if is_start else ''}{uuid.uuid4().hex}"
    model_config.set_parameters(config, {model_config.RELEASE: release, model_config.LOAD: mark})
    return config


def load(
    target: Target, replica: ControlTransport, config: model_config.ModelConfig, timeout_s: float, what: str = ""
) -> None:
    """Return once the replica serves this very config. `what` is the step as the user is told of it."""
    what = what or f"Loading {shown_name(config.name)}"
    with load_progress.reporting(f"{what} at {replica.address}", target.log_file, config):
        if takes_loads(replica):
            _have_it_loaded(target, replica, config, timeout_s)
        else:
            _have_it_polled(target, replica, config, timeout_s)
    Stubs(replica.address).remove_dead_regions()


def _have_it_loaded(
    target: Target, replica: ControlTransport, config: model_config.ModelConfig, timeout_s: float
) -> None:
    name = config.name
    logged = target.log_file.stat().st_size if target.log_file else 0
    try:
        send_load(target, replica, config, {}, timeout_s + 2)
    except TimedOut as error:
        raise TimedOut(f"{shown_name(name)} did not load in {timeout_s:g} s. Raise the option timeout.") from error
    except (InvalidInput, ModelFailed, NotFound) as error:
        if load_errors.was_not_polled(error.message) and not versions(replica, name):
            raise load_errors.unseen(target, replica) from error
        raise load_errors.failure(target, replica, config, error.message, logged) from error
    if not has_loaded(replica, config):
        raise LoadFailed(f"Triton at {replica.address} accepted the load of {name!r}, but does not serve it.")
    # The server reports not ready until a replaced version number has finished unloading.
    wait_for(lambda: has_no_version_in(replica, name, ("UNLOADING",)), CONTROL_TIMEOUT_S)


def has_loaded(replica: ControlTransport, config: model_config.ModelConfig) -> bool:
    """Whether it serves this very config. A server that polls is never given the mark that tells."""
    mark = config.parameters[model_config.LOAD].string_value
    return model_config.parameter(live_config(replica, config.name), model_config.LOAD) == mark


def send_load(
    target: Target,
    replica: ControlTransport,
    config: model_config.ModelConfig,
    files: dict[str, bytes],
    timeout_s: float,
) -> None:
    with channel.for_control(target, replica) as transport:
        target.repository.check_lock(config.name)
        transport.load(config.name, model_config.to_json(config), files, timeout_s)


def has_no_version_in(replica: ControlTransport, name: str, busy: tuple[str, ...]) -> bool:
    """Readiness is asked first: on S3, the index costs Triton requests for each entry of the repository."""
    return once_more_if_lost(replica.ready) or all(each.get("state") not in busy for each in versions(replica, name))


def serves(replica: ControlTransport, name: str) -> str | None:
    """The live release's id, "" if it bears no mark, or None if the model is not serving."""
    config = live_config(replica, name)
    return (model_config.parameter(config, model_config.RELEASE) or "") if config else None


def _have_it_polled(
    target: Target, replica: ControlTransport, config: model_config.ModelConfig, timeout_s: float
) -> None:
    name, release = config.name, config.parameters[model_config.RELEASE].string_value
    stored = copy.deepcopy(config)
    del stored.parameters[model_config.LOAD]
    if not target.repository.shares_disk:
        time.sleep(1.1)  # on S3, Triton tells times apart by whole seconds
    plan = stored.parameters[routing.PLAN].string_value if routing.PLAN in stored.parameters else None
    before = versions(replica, name)
    if target.repository.read(name, CONFIG) != model_config.dumps(stored):
        target.repository.put(name, {CONFIG: model_config.dumps(stored)})
    if not wait_for(lambda: versions(replica, name), SEEN_WITHIN_S):
        raise load_errors.unseen(target, replica)

    def is_live() -> bool:
        for entry in versions(replica, name):
            if entry not in before and entry.get("reason", "unloaded") != "unloaded" and entry["state"] != "LOADING":
                raise load_errors.failure(target, replica, config, entry["reason"], 0)
        served = live_config(replica, name)
        if model_config.parameter(served, routing.PLAN) != plan:  # a router bears the mark of the live release
            return False
        return bool(served) and model_config.parameter(served, model_config.RELEASE) == release

    if not wait_for(is_live, timeout_s):
        raise TimedOut(
            f"Triton at {replica.address} did not pick up {name!r} in {timeout_s:g} s. Its log says why. If it is "
            "only slow, raise the option timeout."
        )


def failed_versions(replica: ControlTransport, name: str) -> list[int]:
    """Versions whose failure keeps /v2/health/ready at 400, until something loads under their number."""
    return [
        int(entry["version"])
        for entry in ([] if once_more_if_lost(replica.ready) else versions(replica, name))
        if entry.get("state") == "UNAVAILABLE" and entry.get("reason") != "unloaded" and entry.get("version")
    ]


def ensembles_needing(replica: ControlTransport, name: str) -> set[str]:
    loaded = {entry["name"] for entry in index(replica) if entry.get("state") == "READY"} - {name}
    return {
        other
        for other in loaded
        for step in live_config(replica, other).get("ensemble_scheduling", {}).get("step", ())
        if step["model_name"] == name
    }
