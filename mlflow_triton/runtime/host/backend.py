"""The model that Triton sees. It hands each request to the worker, and turns the reply into Triton's response."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .. import REQUEST, RESPONSE, environments, phases
from . import supervisor

_RELEASE = Path(__file__).parents[3]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        name = args["model_name"]
        gpu = args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else None
        try:
            manifest = supervisor.read_manifest(_RELEASE)
            python = environments.python_for(_RELEASE, manifest, phases.reporter(name, _RELEASE.name))
            self.worker = supervisor.Worker(python, name, _RELEASE, manifest, gpu)
        except supervisor.WorkerFailed as error:
            raise pb_utils.TritonModelException(_for_triton(str(error))) from None
        except Exception as error:
            traceback.print_exc()  # its cause has an installer's own output
            # The client goes by how the text starts, so it starts with our words.
            message = f"The model did not load. {error} The server's log has the details."
            raise pb_utils.TritonModelException(_for_triton(message)) from None

    def execute(self, requests: list[Any]) -> list[Any]:
        replies = self.worker.answer([_message(request) for request in requests])
        return [_response(reply) for reply in replies]

    def finalize(self) -> None:
        if hasattr(self, "worker"):
            self.worker.stop(grace_s=1)


def _message(request: Any) -> dict[str, Any]:
    tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    if REQUEST in tensors:
        cells = tensors[REQUEST].ravel()
        return {"encoded": np.frombuffer(cells[0] if len(cells) == 1 else b"", np.uint8)}
    return {"tensors": tensors, "parameters": request.parameters(), "outputs": list(request.requested_output_names())}


def _response(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        code = pb_utils.TritonError.INVALID_ARG if reply.get("bad_input") else pb_utils.TritonError.INTERNAL
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(_for_triton(reply["error"]), code))
    tensors = reply.get("tensors") or {RESPONSE: np.array([[reply["encoded"]]], object)}
    return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in tensors.items()])


def _for_triton(text: str) -> str:
    """Triton takes an error as a C string in UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
