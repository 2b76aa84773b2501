"""The two models that a rollout's router calls. Each is one release, loaded under a name that no deployment can have.

A side's folder is a model that loads at every moment, since one that does not would stop a server from starting. And
the server reports not ready while a new name loads or any name unloads. So a stand-in that is quick at both holds the
name before and after the release.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ..errors import InvalidInput, ModelFailed, NoBackend, NoModelControl, TimedOut, Unavailable
from ..layouts import model_config, rollout
from ..record import CANDIDATE, CONFIG, LIVE, Files, Release, content, deployment_of, shown_name, side_name
from ..repositories.protocol import LockLost
from ..transports.protocol import CONTROL_TIMEOUT_S, ControlTransport
from ..transports.replicas import once_more_if_lost
from . import control, splitting, unloading
from .target import Target

_STAND_IN = "stand-in"


def add(
    target: Target,
    side: str,
    release: Release,
    files: Files,
    timeout_s: float,
    check: Callable[[ControlTransport], None] = lambda replica: None,
) -> None:
    """Write the side and have every replica load it. The caller holds the deployment's lock, and has a journal."""
    repository = target.repository
    stand_in = rollout.stand_in_files(rollout.version_of(files))
    repository.add_side(side, stand_in)
    for replica in target.in_turn():
        config = control.marked(side, _STAND_IN, content(stand_in, CONFIG))
        try:
            control.load(target, replica, config, timeout_s, f"Making a place for {shown_name(side)}")
        except NoBackend:
            splitting.refuse(deployment_of(side), f"Triton at {replica.address} has no Python backend for the router")
    repository.put(side, {path: source for path, source in files.items() if path != CONFIG})
    config = control.marked(side, release.id, content(files, CONFIG))
    for replica in target.in_turn():
        control.load(target, replica, config, timeout_s)
        check(replica)
    del config.parameters[model_config.LOAD]
    repository.put(side, {CONFIG: model_config.dumps(config)})
    # The stand-in's own entry stays, for a server that is starting and has read the config before.
    repository.remove(side, [path for path in stand_in if path.endswith("/model.py") and path not in files])


def served_versions(replica: ControlTransport, model: str) -> list[int]:
    return [int(version) for version in once_more_if_lost(lambda: replica.metadata(model))["versions"]]


def present(target: Target, name: str) -> list[str]:
    """The deployment's sides that have a folder, the candidate first."""
    return [side for side in (side_name(name, CANDIDATE), side_name(name, LIVE)) if target.repository.files(side)]


def remove(target: Target, side: str, timeout_s: float, is_final: bool = False) -> None:
    """With `is_final`, the files go even if a replica cannot be reached."""
    for replica in target.replicas:
        with _where_possible(may_be_down=is_final):
            unload_at_once(target, replica, side, max(timeout_s, CONTROL_TIMEOUT_S))
    target.repository.remove_side(side, {"1/model.py": rollout.STAND_IN})
    for replica in target.replicas:
        with _where_possible(may_be_down=True):
            if control.serves(replica, side) is not None:  # it has restarted since its unload
                unload_at_once(target, replica, side, max(timeout_s, CONTROL_TIMEOUT_S))


@contextlib.contextmanager
def _where_possible(may_be_down: bool) -> Iterator[None]:
    try:
        yield
    except NoModelControl:
        pass  # it polls, and sees the files go
    except (Unavailable, TimedOut) as error:
        if isinstance(error, LockLost) or not may_be_down:
            raise


def unload_at_once(target: Target, replica: ControlTransport, model: str, timeout_s: float) -> None:
    """A model with a hung call would be UNLOADING until that ends. One that is replaced ends in the background."""
    if control.serves(replica, model) is not None and control.takes_loads(replica):
        with contextlib.suppress(InvalidInput, ModelFailed):
            unloading.replace_by_stand_in(target, replica, model, served_versions(replica, model), timeout_s)
    unloading.unload(target, replica, model, timeout_s)
