"""The model that Triton sees. It hands each request to the supervisor, and turns the reply into Triton's response."""

from __future__ import annotations

import json
import math
import time
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .. import LOAD_MARK, REQUEST, RESPONSE, environments, phases, wire
from .jobs import Job, Reply
from .processes import Launcher, WorkerFailed, read_manifest
from .supervisor import Supervisor

_RELEASE = Path(__file__).parents[3]
PATIENCE_S = 0.1
"""How long we may keep Triton's thread. After that we take its whole queue, to see whose time is up."""
PAUSE_S = 0.001
"""A pause of this length between two batches shows that Triton's queue was empty."""
SLOW_S = 0.005
"""After a batch that took this long, asking Triton about cancelled requests costs little in comparison."""


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        name = args["model_name"]
        config = json.loads(args["model_config"])
        gpu = args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else None
        try:
            manifest = read_manifest(_RELEASE)
            python = environments.python_for(_RELEASE, manifest, phases.reporter(name, _RELEASE.name))
            self._supervisor = Supervisor(Launcher(python, name, _RELEASE, manifest, gpu))
        except WorkerFailed as error:
            raise pb_utils.TritonModelException(_for_triton(str(error))) from None
        except Exception as error:
            traceback.print_exc()  # its cause has an installer's own output
            # The client goes by how the text starts, so it starts with our words.
            message = f"The model did not load. {error} The server's log has the details."
            raise pb_utils.TritonModelException(_for_triton(message)) from None
        if manifest["idle_timeout_s"] and LOAD_MARK not in config.get("parameters", {}):
            self._supervisor.rest()  # a server that starts must not hold all its models at once
        self._patience_s = _patience(config, manifest, self._supervisor.concurrency)
        self._gets_whole_queue = "dynamic_batching" in config and config["max_batch_size"] > 0
        self._entered = self._returned = self._keep_until = 0.0
        self._newest: Job | None = None

    def execute(self, requests: list[Any]) -> list[Any]:
        now = time.monotonic()
        jobs: list[Any] = [_Request(request, now) for request in requests]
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
        return [job.response for job in jobs]

    def finalize(self) -> None:
        if hasattr(self, "_supervisor"):
            self._supervisor.close()


def _patience(config: dict[str, Any], manifest: dict[str, Any], concurrency: int) -> float:
    """The queue must stay Triton's if instances share it, or if the user's own config says how it is ordered."""
    if manifest["max_queue_size"]:
        return 0
    instances = sum(group["count"] * max(len(group.get("gpus", [])), 1) for group in config["instance_group"])
    batching = config.get("dynamic_batching", {})
    has_policy = batching.get("priority_levels") or "default_queue_policy" in batching
    if instances > 1 or has_policy or "sequence_batching" in config:
        return math.inf
    return PATIENCE_S if concurrency == 1 else 0


class _Request(Job):
    response = None
    """What `execute` returns for it, which is None once it is detached."""
    _sender = None

    def __init__(self, request: Any, now: float) -> None:
        timeout_us = request.timeout()
        super().__init__(_message(request), now + timeout_us / 1e6 if timeout_us else math.inf)
        self._request = request

    def deliver(self, reply: Reply | None, is_last: bool) -> None:
        assert reply is not None  # we ask for no stream
        try:
            response = _response(reply)
        except (pb_utils.TritonModelException, MemoryError) as error:
            response = _response({"error": f"The model's result cannot be returned: {error!r}"})
        if self._sender is None:
            self.response = response
            return
        try:
            self._sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except pb_utils.TritonModelException:
            traceback.print_exc()

    def is_cancelled(self) -> bool:
        return self._request.is_cancelled()

    def detach(self) -> bool:
        try:
            self._sender = self._request.get_response_sender()
        except pb_utils.TritonModelException:  # before NVIDIA's container 24.06
            return False
        return True


def _message(request: Any) -> dict[str, Any]:
    tensors = {}
    for tensor in request.inputs():
        name = tensor.name()
        if name == REQUEST:
            cells = tensor.as_numpy().ravel()
            return {"encoded": wire.pack_bytes(cells[0] if len(cells) == 1 else b"")}
        tensors[name] = wire.pack_array(tensor.as_numpy())
    return {"tensors": tensors, "parameters": request.parameters(), "outputs": request.requested_output_names()}


def _response(reply: Reply) -> Any:
    if "tensors" in reply:
        tensors = [pb_utils.Tensor(name, wire.unpack_array(packed)) for name, packed in reply["tensors"].items()]
        return pb_utils.InferenceResponse(tensors)
    if "encoded" in reply:
        cells = np.empty((1, 1), object)
        cells[0, 0] = bytes(reply["encoded"])
        return pb_utils.InferenceResponse([pb_utils.Tensor(RESPONSE, cells)])
    code = getattr(pb_utils.TritonError, reply.get("code", "INTERNAL"))
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(_for_triton(reply["error"]), code))


def _for_triton(text: str) -> str:
    """Triton takes an error as a C string in UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
