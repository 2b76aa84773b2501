"""Loading the recorded release again, where it is not loaded or has died."""

from __future__ import annotations

import logging
import time

from mlflow.exceptions import MlflowException

from .. import options
from ..errors import InvalidState
from ..layouts import model_config
from ..record import CANDIDATE, CONFIG, LIVE, Record, side_name
from ..transports import Server
from ..transports.protocol import CONTROL_TIMEOUT_S, ControlTransport, Json
from . import control, health, routers, sides, streamers
from .stubs import Stubs
from .target import Target

log = logging.getLogger(__name__)

NOTICED_S = 1.5
"""The time in which the instances beside a dead one see their successors."""


def where_needed(target: Target, record: Record) -> None:
    name = record.name
    if record.running_rollout:
        routers.load_missing(target, name, record.running_rollout)
    for replica in target.in_turn():
        config = control.live_config(replica, name)
        if _is_live(config, record) and not may_be_behind(target.server, replica, config, record):
            found = health.check(replica, config, Stubs(replica.address))
            if not found.needs_reload:
                continue
            if not control.takes_loads(replica):
                raise InvalidState(
                    f"{name!r} is {found.state} at {replica.address}, which polls and so cannot be told to load it "
                    "again. Restart the server, or deploy with another option."
                )
            log.warning("%r is %s at %s, so it is loaded again.", name, found.state, replica.address)
        elif not control.takes_loads(replica):
            raise InvalidState(f"Triton at {replica.address} polls, but has not loaded {name!r}. Its log says why.")
        _load(target, replica, record)
        if model_config.plan_of(config) and not record.running_rollout:  # it has missed the end of a rollout
            for side in {side_name(name, LIVE), side_name(name, CANDIDATE)}.difference(sides.present(target, name)):
                sides.unload_at_once(target, replica, side, CONTROL_TIMEOUT_S)
    if streamers.can_stream(record.live):
        streamers.ensure(target, name, options.parse(None, record.live.options).timeout)


def before_replacing(target: Target, name: str) -> None:
    """Load a dead release once more. Only its own processes can remove its metrics, and end its other instances."""
    for replica in target.replicas:
        try:
            config = control.live_config(replica, name)
            if not (health.has_worker(config) and health.check(replica, config, Stubs(replica.address)).has_dead_stub):
                continue
            record = target.existing(name)
            if _is_live(config, record) and control.takes_loads(replica):
                log.info("%r has died at %s. It is loaded again first, to leave nothing behind.", name, replica.address)
                _load(target, replica, record)
                time.sleep(NOTICED_S)
        except MlflowException as error:
            log.warning("%r may leave its metrics behind at %s: %s", name, replica.address, error.message)


def may_be_behind(server: Server, replica: ControlTransport, config: Json, record: Record) -> bool:
    """Whether its config names no release, and a change may have gone ahead without it."""
    if model_config.parameter(config, model_config.RELEASE) or len(record.releases) < 2 or not server.has_replicas:
        return False
    return (server.is_discovered(replica) or record.live.action == "rollback") and control.takes_loads(replica)


def _is_live(config: Json, record: Record) -> bool:
    """A user's own config carries no mark once the server has read it from the repository."""
    if model_config.plan_of(config) and not record.running_rollout:
        return False
    return bool(config) and model_config.parameter(config, model_config.RELEASE) in (None, record.live.id)


def _load(target: Target, replica: ControlTransport, record: Record) -> None:
    config = control.marked(record.name, record.live.id, target.repository.read(record.name, CONFIG))
    control.load(target, replica, config, options.parse(None, record.live.options).timeout)
