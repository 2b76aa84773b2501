"""What a request to a loaded model would really get. Triton's own state says only that the load once succeeded."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field

from ..errors import (
    ConnectionLost,
    InvalidInput,
    ModelFailed,
    NotFound,
    TimedOut,
    TritonError,
    Unavailable,
    without_traceback,
)
from ..layouts import model_config
from ..runtime import RELEASE, REQUEST, RESPONSE, codec
from ..runtime.constants import DEGRADED, PROBE, READY, UNAVAILABLE
from ..runtime.redaction import printable, redact
from ..schema import ModelKind
from ..transports import tensors
from ..transports.protocol import ControlTransport, Json, Request
from ..transports.replicas import once_more_if_lost
from . import control, usage
from .stubs import Stubs

UNREACHABLE = "UNREACHABLE"
PROBE_TIMEOUT_S = 3.0
WATCH_S = 2.2
"""A dead stub fails one batch a second."""
LONG_PROBE_S = 20.0


@dataclass(frozen=True)
class Health:
    state: str = READY
    reason: str = ""
    report: Json = field(default_factory=dict)
    """All that the release has said of itself, if it can."""
    has_dead_stub: bool = False

    @property
    def needs_reload(self) -> bool:
        return self.state in (UNAVAILABLE, DEGRADED)


def check(replica: ControlTransport, config: Json, stubs: Stubs) -> Health:
    """`config` is that of the loaded model. The model's own code does not run.

    A probe comes last, because Triton never frees a dead stub that a request has reached.
    """
    name, instances = config["name"], model_config.instances(config)
    if dead := stubs.dead(config):
        if dead < instances:
            return _dead(name, f"Triton's Python process has died for {dead} of {instances} instances.", DEGRADED)
        return _dead(name, "Triton's Python process for it has died.")
    with contextlib.suppress(TritonError):  # a server can restrict this call
        if not once_more_if_lost(lambda: replica.model_ready(name, PROBE_TIMEOUT_S)):
            return _dead(name, "Triton has loaded it, but reports that it is not ready.")
    if plan := model_config.plan_of(config):  # callers depend on the live release alone
        behind = control.live_config(replica, plan["live_model"])
        return check(replica, behind, stubs) if behind else Health(UNAVAILABLE, "Its live release is not loaded.")
    return _of_worker(replica, config, stubs) if has_worker(config) else Health()


def has_worker(config: Json) -> bool:
    return model_config.parameter(config, model_config.KIND) == ModelKind.PYFUNC.value


def _dead(name: str, fault: str, state: str = UNAVAILABLE) -> Health:
    remedy = f"Run sync, or load it again with `mlflow deployments update -t TARGET --name {name}`."
    return Health(state, f"{fault} {remedy}", has_dead_stub=True)


def _of_worker(replica: ControlTransport, config: Json, stubs: Stubs) -> Health:
    # In version 1.0, the probe goes to the worker, and waits for its restart.
    is_first_version = all(output["name"] != RELEASE for output in config["output"])
    found = _probe(replica, config, LONG_PROBE_S if is_first_version else PROBE_TIMEOUT_S)
    if found is None and not stubs.are_visible:  # requests also queue up behind a dead stub
        with contextlib.suppress(TritonError):
            found = _watch(replica, config)
    return found or Health(READY, "It is busy: a probe did not get through its queue.")


def _probe(replica: ControlTransport, config: Json, timeout_s: float) -> Health | None:
    """None if it did not get through the queue."""
    name = config["name"]
    request = Request(name, [tensors.from_message(REQUEST, [PROBE])], timeout_s, outputs={RESPONSE: {}})
    failure = ""
    for _ in range(min(model_config.instances(config), 3)):  # any living instance speaks for all
        try:
            reply = once_more_if_lost(lambda: replica.infer(request))[RESPONSE].array
        except ModelFailed as error:
            failure = without_traceback(error.message)
        except InvalidInput:  # the worker of version 1.0 refuses it, which shows that it lives
            return Health()
        except NotFound:
            return Health(UNAVAILABLE, "not loaded")
        except ConnectionLost as error:
            return Health(UNREACHABLE, error.message)
        except (TimedOut, Unavailable):
            return None
        except TritonError as error:
            return Health(READY, f"Triton has loaded it, but its health is not known. {error.message}")
        else:
            assert reply is not None  # it has not gone through shared memory
            report = codec.loads(reply.item())["predictions"]
            reason = printable(redact(without_traceback(report["reason"])))
            if report["dead_instances"]:
                return _dead(name, reason, report["state"])
            return Health(report["state"], reason, report)
    return _dead(name, f"A request fails: {failure}")


def _watch(replica: ControlTransport, config: Json) -> Health | None:
    """Triton's count of failures has none of the model's errors. But it has the requests that left a long queue."""
    name = config["name"]
    before = usage.totals_by_model(replica, PROBE_TIMEOUT_S, name)[name]

    def only_fails() -> bool:
        now = usage.totals_by_model(replica, PROBE_TIMEOUT_S, name)[name]
        return now["success"] == before["success"] and now["fail"] > before["fail"]

    time.sleep(WATCH_S)
    deadline = time.monotonic() + LONG_PROBE_S
    while only_fails():
        if time.monotonic() > deadline:
            return _dead(name, f"For {LONG_PROBE_S:g} s, Triton has failed its requests and answered none.")
        if found := _probe(replica, config, max(deadline - time.monotonic(), PROBE_TIMEOUT_S)):
            return found
        time.sleep(0.1)
    return None
