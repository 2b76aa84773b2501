"""What Triton's Python backend imports. It is copied to NAME/1/<release>.py, beside its release folder."""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

RELEASE = os.path.abspath(__file__)[: -len(".py")]


def _runtime(module: str = "") -> Any:
    return importlib.import_module(f"mlflow_triton_runtime{module}")


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        sys.dont_write_bytecode = True
        sys.path.insert(0, RELEASE)
        with open(os.path.join(RELEASE, "manifest.json"), encoding="utf-8") as file:
            manifest = json.load(file)
        self.request_name, self.response_name = _runtime().REQUEST, _runtime().RESPONSE
        gpu = args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else None
        try:
            python = _runtime(".environments").python_for(RELEASE, manifest)
            self.worker = _runtime(".supervisor").Worker(python, RELEASE, manifest, gpu)
        except (RuntimeError, OSError) as error:
            raise pb_utils.TritonModelException(str(error)) from None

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
            text = reply["error"].encode(errors="backslashreplace").decode().replace("\0", "\\0")
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(text, code))
        tensors = reply.get("tensors") or {self.response_name: np.array([[reply["encoded"]]], object)}
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in tensors.items()])

    def finalize(self) -> None:
        if hasattr(self, "worker"):
            self.worker.stop(grace_s=1)
