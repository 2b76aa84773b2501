"""What a request to a loaded model would really get. Triton's own state says only that the load once succeeded."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field

from ..errors import ModelFailed, TimedOut, TritonError, Unavailable, without_traceback
from ..layouts import model_config
from ..runtime import REQUEST, RESPONSE, codec
from ..runtime.constants import DEGRADED, PROBE, READY, UNAVAILABLE
from ..runtime.redaction import printable, redact
from ..schema import ModelKind
from ..transports import tensors
from ..transports.protocol import ControlTransport, Json, Request
from ..transports.replicas import once_more_if_lost
from .stubs import Stubs

PROBE_TIMEOUT_S = 3.0
WATCH_S = 2.2
"""A dead stub fails one batch a second."""
_REMEDY = "Deploy the same model again to repair it. Sync does so by itself."


@dataclass(frozen=True)
class Health:
    state: str = READY
    reason: str = ""
    report: Json = field(default_factory=dict)
    """All that the release has said of itself, if it can."""

    @property
    def needs_reload(self) -> bool:
        return self.state in (UNAVAILABLE, DEGRADED)


def check(replica: ControlTransport, config: Json, stubs: Stubs) -> Health:
    """`config` is that of the loaded model. The model's own code does not run."""
    instances = model_config.instances(config)
    if dead := stubs.dead(config):
        if dead < instances:
            return Health(DEGRADED, f"Triton's Python process has died for {dead} of {instances} instances. {_REMEDY}")
        return Health(UNAVAILABLE, f"Triton's Python process for it has died. {_REMEDY}")
    if model_config.parameter(config, model_config.KIND) == ModelKind.PYFUNC.value:
        return _of_worker(replica, config, instances)
    with contextlib.suppress(TritonError):  # a server can restrict this call
        if not once_more_if_lost(lambda: replica.model_ready(config["name"], PROBE_TIMEOUT_S)):
            return Health(UNAVAILABLE, f"Triton has loaded it, but reports that it is not ready. {_REMEDY}")
    return Health()


def _of_worker(replica: ControlTransport, config: Json, instances: int) -> Health:
    failure = ""
    for _ in range(min(instances, 3)):  # any living instance speaks for all
        try:
            report = _probe(replica, config["name"])
        except ModelFailed as error:
            failure = without_traceback(error.message)
        except (TimedOut, Unavailable) as error:
            return _without_an_answer(replica, config, error)
        except TritonError:  # the worker of version 1.0 refuses a probe, which shows that it lives
            break
        else:
            return Health(report["state"], printable(redact(without_traceback(report["reason"]))), report)
    return Health(UNAVAILABLE, f"A request fails: {failure} {_REMEDY}") if failure else Health()


def _probe(replica: ControlTransport, name: str) -> Json:
    request = Request(name, [tensors.from_message(REQUEST, [PROBE])], PROBE_TIMEOUT_S, outputs={RESPONSE: {}})
    reply = once_more_if_lost(lambda: replica.infer(request))[RESPONSE].array
    assert reply is not None  # it has not gone through shared memory
    return codec.loads(reply.item())["predictions"]


def _without_an_answer(replica: ControlTransport, config: Json, error: TimedOut | Unavailable) -> Health:
    """The model may be busy. But requests also queue up behind a dead stub."""
    if isinstance(error, Unavailable):
        return Health(READY, f"It is too busy for a probe. {error.message}")
    if "default_queue_policy" not in config.get("dynamic_batching", {}):  # else a full queue counts as failures too
        with contextlib.suppress(TritonError):
            failures = _failures(replica, config["name"])
            time.sleep(WATCH_S)
            if _failures(replica, config["name"]) > failures:
                return Health(UNAVAILABLE, f"Triton cannot hand its requests to its Python process. {_REMEDY}")
    return Health(READY, f"It is busy: a probe has waited for {PROBE_TIMEOUT_S:g} s behind other requests.")


def _failures(replica: ControlTransport, name: str) -> int:
    """Triton counts none of the errors that the host itself returns."""
    versions = replica.statistics(PROBE_TIMEOUT_S, name)
    return sum(int(each["inference_stats"].get("fail", {}).get("count", 0)) for each in versions)
