"""The model that Triton sees. It hands each request to the supervisor, and turns the reply into Triton's response."""

from __future__ import annotations

import json
import math
import os
import random
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from .. import LOAD_MARK, RELEASE, REQUEST, RESPONSE, environments, phases, wire
from ..constants import ASKS_ENVIRONMENT, AT_START, PROBE, SIGNATURE
from ..environments.failures import IN_THE_LOG
from ..log_lines import ReleaseLog
from ..streamer import SOCKET_KEY
from .jobs import CANCELLED, Finished, Job, Reply, outcome_of
from .monitor import Monitor
from .processes import Launcher, WorkerFailed, read_manifest
from .request_log import RequestLog
from .siblings import Siblings
from .streams import StreamSocket
from .supervisor import Supervisor
from .tensors import one_string

_RELEASE = Path(__file__).parents[3]
PATIENCE_S = 0.1
"""How long we may keep Triton's thread. After that we take its whole queue, to see whose time is up."""
PAUSE_S = 0.001
"""A pause of this length between two batches shows that Triton's queue was empty."""
SLOW_S = 0.005
"""After a batch that took this long, asking Triton about cancelled requests costs little in comparison."""
_ID_START = os.urandom(6).hex()


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        name = args["model_name"]
        config = json.loads(args["model_config"])
        gpu = args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else None
        self.log = ReleaseLog(name, _RELEASE.name)
        self.output_count = len(config["output"])
        try:
            manifest = read_manifest(_RELEASE)
            self._start(name, config, manifest, gpu)
        except WorkerFailed as error:
            raise pb_utils.TritonModelException(_for_triton(str(error))) from None
        except Exception as error:
            self.log.error(traceback.format_exc())  # its cause has an installer's own output
            # The client goes by how the text starts, so it starts with our words.
            message = f"The model did not load. {error} {IN_THE_LOG}"
            raise pb_utils.TritonModelException(_for_triton(message)) from None
        self._patience_s = _patience(config, manifest, self._supervisor.concurrency)
        self._gets_whole_queue = "dynamic_batching" in config and config["max_batch_size"] > 0
        self._entered = self._returned = self._keep_until = 0.0
        self._newest: Job | None = None

    def _start(self, name: str, config: dict[str, Any], manifest: dict[str, Any], gpu: str | None) -> None:
        parameters = {key: each["string_value"] for key, each in config["parameters"].items()}
        siblings = Siblings(name, _RELEASE.name)
        python, self._environment_hold = environments.python_for(
            _RELEASE, manifest, phases.reporter(name, _RELEASE.name)
        )
        self.environment = environments.described(python) if self._environment_hold else None
        launcher = Launcher(python, name, _RELEASE, manifest, gpu)
        # A server that starts must not hold all its models at once.
        rests = manifest["idle_timeout_s"] and parameters.get(LOAD_MARK, AT_START).startswith(AT_START)
        request_log = RequestLog(launcher, parameters[SIGNATURE], not rests) if manifest["log_requests"] else None
        try:
            self._supervisor = Supervisor(launcher)
        except WorkerFailed:
            if request_log:
                request_log.close()
            raise
        if rests:
            self._supervisor.rest()
        labels = {"deployment": name, "release": _RELEASE.name, "registry_version": manifest["registry_version"] or ""}
        self.streams = manifest["streams"]
        self.log_share = manifest["log_sample"] if request_log else 0
        self.monitor = Monitor(
            self._supervisor,
            siblings,
            request_log,
            self.log,
            labels if manifest["metrics"] else None,
            parameters.get(LOAD_MARK, ""),
            _instances(config),
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        now = time.monotonic()
        every = [self._job(request, now) for request in requests]
        jobs: list[Any] = [job for job in every if not job.is_over]
        if jobs:
            self._run(jobs, now)
            if answered := [job.is_answered for job in jobs].count(True):
                self.monitor.count_answered(answered, self._returned - now)
        return [job.response for job in every]

    def _job(self, request: Any, now: float) -> _Request | _NoStream:
        parameters = _text(request.parameters, "replace")
        may_stream = SOCKET_KEY in parameters and pb_utils.get_input_tensor_by_name(request, REQUEST) is not None
        if may_stream and (key := json.loads(parameters).get(SOCKET_KEY)):
            return _Stream(request, parameters, now, self, ascii(key).strip("'")) if self.streams else _NoStream()
        return _Request(request, parameters, now, self)

    def _run(self, jobs: list[Any], now: float) -> None:
        is_backlog = now - self._returned < PAUSE_S
        may_have_waited = now - self._returned < self._returned - self._entered
        if may_have_waited and self._returned - self._entered > SLOW_S and not self._gets_whole_queue:
            for job in jobs:
                job.drop_if_unwanted(now)
        has_caught_up = self._returned > self._keep_until and (self._newest is None or self._newest.is_over)
        if self._gets_whole_queue or not is_backlog or has_caught_up or self._patience_s == math.inf:
            self._keep_until = now + self._patience_s
        self._supervisor.run(jobs, self._keep_until)
        self._newest = None if jobs[-1].is_over else jobs[-1]
        self._entered = now
        self._returned = time.monotonic()

    def finalize(self) -> None:
        if hasattr(self, "monitor"):
            self.monitor.close()


def _instances(config: dict[str, Any]) -> int:
    return sum(group["count"] * max(len(group.get("gpus", [])), 1) for group in config["instance_group"])


def _patience(config: dict[str, Any], manifest: dict[str, Any], concurrency: int) -> float:
    """The queue must stay Triton's if instances share it, or if the user's own config says how it is ordered."""
    if manifest["max_queue_size"]:
        return 0
    batching = config.get("dynamic_batching", {})
    has_policy = batching.get("priority_levels") or "default_queue_policy" in batching
    if _instances(config) > 1 or has_policy or "sequence_batching" in config:
        return math.inf
    return PATIENCE_S if concurrency == 1 else 0


class _Request(Job):
    response = None
    """What `execute` returns for it, which is None once it is detached."""
    is_answered = False
    """Whether `execute` returns the model's answer for it, and so counts it."""
    _sender = None

    def __init__(self, request: Any, parameters: str, now: float, model: TritonPythonModel) -> None:
        outputs = request.requested_output_names()
        # Triton names all outputs for a caller that has named none, and that caller does not expect this one.
        self._wants_release = RELEASE in outputs and len(outputs) < model.output_count
        outputs.discard(RELEASE)
        timeout_us = request.timeout()
        message = _message(request, parameters, outputs or {RESPONSE})
        super().__init__(message, now + timeout_us / 1e6 if timeout_us else math.inf)
        self._request = request
        self._arrived = now
        self._model = model
        self._is_for_log = model.log_share > 0 and random.random() < model.log_share
        message["id"] = _text(request.request_id, "backslashreplace") or f"{_ID_START}-{self.id}"
        if message.get("encoded") in (PROBE, ASKS_ENVIRONMENT) and self.response is None:
            found = model.monitor.probe() if message["encoded"] == PROBE else model.environment
            answer = json.dumps({"predictions": found, "release": _RELEASE.name})
            self.finish({"encoded": answer.encode(), "is_question": True})

    def deliver(self, reply: Reply | None, is_last: bool) -> None:
        assert reply is not None  # only a stream ends without one
        try:
            response = _response(reply, self._wants_release)
        except (pb_utils.TritonModelException, MemoryError) as error:
            reply = {"error": f"The model's result cannot be returned: {error!r}"}
            response = _response(reply, False)
        if "is_question" not in reply:
            self._record(reply, is_detached=self._sender is not None)
        if self._sender is None:
            self.response = response
            return
        try:
            self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except pb_utils.TritonModelException:
            self._model.log.error(traceback.format_exc())

    def _record(self, reply: Reply, is_detached: bool) -> None:
        model = self._model
        has_failed = "error" in reply
        if not is_detached:
            self.is_answered = not has_failed
        elif not has_failed:
            model.monitor.count_answered(1, time.monotonic() - self._arrived)
        if has_failed or self._is_for_log:
            seconds = time.monotonic() - self._arrived
            ending = (time.time(), seconds, outcome_of(reply))
            model.monitor.add(Finished(self.request["id"], *ending, self.request, reply, self._is_for_log))

    def is_cancelled(self) -> bool:
        return self._request.is_cancelled()

    def detach(self) -> bool:
        try:
            self._sender = self._request.get_response_sender()
        except pb_utils.TritonModelException:  # before NVIDIA's container 24.06
            return False
        return True


class _Stream(_Request):
    """A request of the streamer's. Triton's response only confirms it, and the replies go by the socket."""

    def __init__(self, request: Any, parameters: str, now: float, model: TritonPythonModel, key: str) -> None:
        self.response = _response({"encoded": key.encode()}, False)
        super().__init__(request, parameters, now, model)
        self._socket = StreamSocket(key, keeps_chunks=self._is_for_log)
        self.request["stream"] = True

    def deliver(self, reply: Reply | None, is_last: bool) -> None:
        if reply and not is_last:
            self._socket.add(reply)
            return
        failure = None if reply == CANCELLED else reply  # to stop reading is an ordinary way to end a stream
        self._socket.end(failure)
        self._record(failure or self._socket.as_one_reply(), is_detached=True)

    def is_cancelled(self) -> bool:
        return self._socket.has_closed()

    def detach(self) -> bool:
        return True


class _NoStream:
    """A request of the streamer's to a release that cannot stream. Any response but its key tells it so."""

    is_over = True

    def __init__(self) -> None:
        self.response = _response({"encoded": b"{}"}, False)


def _text(read: Callable[[], str], errors: str) -> str:
    """Triton passes on a caller's bytes that are not UTF-8."""
    try:
        return read()
    except UnicodeDecodeError as error:
        return error.object.decode(errors=errors)


def _message(request: Any, parameters: str, outputs: set[str]) -> dict[str, Any]:
    tensors = {}
    for tensor in request.inputs():
        name = tensor.name()
        if name == REQUEST:
            cells = tensor.as_numpy().ravel()
            return {"encoded": wire.pack_bytes(cells[0] if len(cells) == 1 else b"")}
        tensors[name] = wire.pack_array(tensor.as_numpy())
    return {"tensors": tensors, "parameters": parameters, "outputs": outputs}


def _response(reply: Reply, with_release: bool) -> Any:
    if "error" in reply:
        code = getattr(pb_utils.TritonError, reply.get("code", "INTERNAL"))
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(_for_triton(reply["error"]), code))
    if "tensors" in reply:
        tensors = [pb_utils.Tensor(name, wire.unpack_array(packed)) for name, packed in reply["tensors"].items()]
    else:
        tensors = [one_string(RESPONSE, bytes(reply["encoded"]))]
    if with_release:
        tensors.append(one_string(RELEASE, _RELEASE.name.encode()))
    return pb_utils.InferenceResponse(tensors)


def _for_triton(text: str) -> str:
    """Triton takes an error as a C string in UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
