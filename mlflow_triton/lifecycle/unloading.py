"""Making the server unload a model, so that it neither crashes nor stays not ready."""

from __future__ import annotations

import contextlib
import logging
import time

from ..errors import InvalidInput, ModelFailed, TimedOut, TritonError
from ..layouts import model_config
from ..transports.protocol import CONTROL_TIMEOUT_S, ControlTransport, probe_control
from ..transports.replicas import once_more_if_lost
from . import channel, control, health
from .stubs import Stubs
from .target import Target

log = logging.getLogger(__name__)

DEAD_UNLOAD_S = 5.0
AFTER_LOAD_S = 0.25
"""Triton can crash if it unloads an instance before that instance's thread has returned from its warm-up."""
HAND_OVER_S = 3.0
"""Enough for a call to reach Triton, which then goes on without us."""
_STAND_IN = b"class TritonPythonModel:\n    def execute(self, requests):\n        return []\n"
_STAND_IN_TENSOR = {"name": "x", "data_type": "TYPE_BOOL", "dims": [1]}


def unload(
    target: Target, replica: ControlTransport, name: str, timeout_s: float, may_be_reloading: bool = False
) -> None:
    """Return once the model is gone from memory, and no failed version of it keeps the server from being ready.

    `may_be_reloading` says that an interrupted command may have left a load running.
    """
    once_more_if_lost(lambda: probe_control(replica, CONTROL_TIMEOUT_S))  # it may be down, or polling

    def is_gone() -> bool:
        return control.has_no_version_in(replica, name, ("LOADING", "UNLOADING"))

    def wait_until_gone() -> None:
        if not control.wait_for(is_gone, timeout_s):
            raise TimedOut(f"{name!r} is still busy at {replica.address} after {timeout_s:g} s. Try again.")

    stubs = Stubs(replica.address)
    config = control.live_config(replica, name)
    has_dead_stub = bool(config) and health.check(replica, config, stubs).has_dead_stub
    _unload_after_loads(target, replica, name, timeout_s, may_be_reloading and bool(config))
    failed = []
    if has_dead_stub:
        # A dead stub that a request has reached is UNLOADING for ever, unless another model takes its version's place.
        control.wait_for(is_gone, DEAD_UNLOAD_S)
        failed = [int(each["version"]) for each in control.versions(replica, name) if each.get("state") == "UNLOADING"]
        stubs.remove_dead_regions()
    else:
        wait_until_gone()
    failed += control.failed_versions(replica, name)
    if failed:
        try:
            replace_by_stand_in(target, replica, name, failed, timeout_s)
        except (InvalidInput, ModelFailed):
            log.warning("%s will report not ready until %r loads, or it restarts.", replica.address, name)
        _unload_after_loads(target, replica, name, timeout_s, may_be_reloading=False)
        wait_until_gone()


def replace_by_stand_in(
    target: Target, replica: ControlTransport, name: str, versions: list[int], timeout_s: float
) -> None:
    _load_stand_in(target, replica, name, {f"{version}/model.py": _STAND_IN for version in versions}, timeout_s)


def _unload_after_loads(
    target: Target, replica: ControlTransport, name: str, timeout_s: float, may_be_reloading: bool
) -> None:
    """We wait for a load ourselves. Triton would wait too, but then unload at once: see AFTER_LOAD_S."""
    try:
        if may_be_reloading:
            # The index hides a load that replaces a version. This one waits for it, and then finds no version to load.
            with contextlib.suppress(InvalidInput, ModelFailed):
                _load_stand_in(target, replica, name, {"no-version/model.py": _STAND_IN}, timeout_s)
        if not control.wait_for(lambda: not _is_loading(replica, name), timeout_s):
            raise TimedOut(f"{name!r} is still loading at {replica.address} after {timeout_s:g} s.")
    except TimedOut:
        with contextlib.suppress(TritonError):  # its files are about to go, and nobody else would unload it
            _send_unload(target, replica, name, HAND_OVER_S)
        raise
    time.sleep(AFTER_LOAD_S)
    _send_unload(target, replica, name, timeout_s)


def _is_loading(replica: ControlTransport, name: str) -> bool:
    try:
        return any(each.get("state") == "LOADING" for each in control.versions(replica, name))
    except TritonError:  # one dangling link in the repository fails the index, but no unload
        return False


def _send_unload(target: Target, replica: ControlTransport, name: str, timeout_s: float) -> None:
    with channel.for_control(target, replica) as transport:
        target.repository.check_lock(name)
        once_more_if_lost(lambda: transport.unload(name, timeout_s))


def _load_stand_in(
    target: Target, replica: ControlTransport, name: str, files: dict[str, bytes], timeout_s: float
) -> None:
    config = model_config.new(
        name=name, backend="python", input=[_STAND_IN_TENSOR], output=[_STAND_IN_TENSOR], version_policy={"all": {}}
    )
    control.send_load(target, replica, config, files, timeout_s)
