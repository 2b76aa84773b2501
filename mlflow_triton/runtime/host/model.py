"""What Triton's Python backend imports. It is copied to NAME/1/<release>.py, beside its release folder."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

RELEASE = os.path.abspath(__file__)[: -len(".py")]


def _runtime(module: str = "") -> Any:
    return importlib.import_module(f"mlflow_triton_runtime{module}")


def _printable(text: str) -> str:
    """Triton takes an error as a C string in UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        sys.dont_write_bytecode = True
        sys.path.insert(0, RELEASE)
        supervisor = _runtime(".host.supervisor")
        self.request_name, self.response_name = _runtime().REQUEST, _runtime().RESPONSE
        gpu = args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else None
        try:
            manifest = supervisor.read_manifest(RELEASE)
            python = _runtime(".environments").python_for(RELEASE, manifest)
            self.worker = supervisor.Worker(python, RELEASE, manifest, gpu)
        except supervisor.WorkerFailed as error:
            raise pb_utils.TritonModelException(_printable(str(error))) from None
        except Exception as error:  # the client goes by how the text starts, and an installer's may start anyhow
            raise pb_utils.TritonModelException(_printable(f"The model did not load. {error}")) from None

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._response(reply) for reply in self.worker.answer([self._read(each) for each in requests])]

    def _read(self, request: Any) -> dict[str, Any]:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if self.request_name in tensors:
            cells = tensors[self.request_name].ravel()
            return {"encoded": np.frombuffer(cells[0] if len(cells) == 1 else b"", np.uint8)}
        outputs = list(request.requested_output_names())
        return {"tensors": tensors, "parameters": request.parameters(), "outputs": outputs}

    def _response(self, reply: dict[str, Any]) -> Any:
        if "error" in reply:
            code = pb_utils.TritonError.INVALID_ARG if reply.get("bad_input") else pb_utils.TritonError.INTERNAL
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(_printable(reply["error"]), code))
        tensors = reply.get("tensors") or {self.response_name: np.array([[reply["encoded"]]], object)}
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in tensors.items()])

    def finalize(self) -> None:
        if hasattr(self, "worker"):
            self.worker.stop(grace_s=1)
