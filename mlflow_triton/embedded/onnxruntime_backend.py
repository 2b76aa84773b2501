"""The embedded server's `onnxruntime` backend. It runs inside Triton, on NumPy and onnxruntime alone.

It refuses what NVIDIA's native backend refuses, so that a config that loads here also loads there.
"""

from __future__ import annotations

import itertools
import json
import os
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

TYPES = {
    "tensor(bool)": "TYPE_BOOL",
    "tensor(float16)": "TYPE_FP16",
    "tensor(float)": "TYPE_FP32",
    "tensor(double)": "TYPE_FP64",
    "tensor(string)": "TYPE_STRING",
    **{f"tensor({sign}int{bits})": f"TYPE_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
DEFAULT_MAX_BATCH_SIZE = 4
Json = dict[str, Any]


def _refuse(reason: str) -> Exception:
    return pb_utils.TritonModelException(reason)


def _open(config: Json) -> Any:
    # get_model_dir() already ends with the folder part of the file name.
    filename = os.path.basename(config.get("default_model_filename") or "model.onnx")
    path = os.path.join(pb_utils.get_model_dir(), filename)
    if os.path.isdir(path):
        path = os.path.join(path, "model.onnx")
    if not os.path.isfile(path):
        raise _refuse(f"unable to find '{path}'")
    parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(parameters.get("intra_op_thread_count", 0))
    # Spinning threads would take the cores from Triton, which is another process here.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if parameters.get("execution_mode") == "1":
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
        options.inter_op_num_threads = int(parameters.get("inter_op_thread_count", 0))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    for tensor in (*session.get_inputs(), *session.get_outputs()):
        if tensor.type not in TYPES:
            raise _refuse(f"unsupported ONNX type {tensor.type} of '{tensor.name}': only tensors can be served")
    return session


def _shape(tensor: Any) -> list[int]:
    return [dim if isinstance(dim, int) and dim >= 0 else -1 for dim in tensor.shape]


def _dims(entry: Json) -> list[int]:
    return [int(dim) for dim in (entry["reshape"].get("shape", []) if "reshape" in entry else entry["dims"])]


def _entry_for(tensor: Any, batched: bool) -> Json:
    dims = _shape(tensor)[1:] if batched else _shape(tensor)
    entry = {"name": tensor.name, "data_type": TYPES[tensor.type], "dims": dims or [1]}
    if batched and not dims:
        entry["reshape"] = {"shape": []}
    return entry


def _check(entry: Json, known: dict[str, Any], batched: bool, side: str) -> None:
    name = entry["name"]
    is_input = side == "input"
    if name not in known:
        raise _refuse(f"unexpected inference {side} '{name}', allowed are: {', '.join(known)}")
    if entry["data_type"] != TYPES[known[name].type]:
        raise _refuse(
            f"{side} '{name}' is {TYPES[known[name].type]} in the model, but {entry['data_type']} in the config"
        )
    shape = _shape(known[name])
    dims = _dims(entry)
    if not shape:  # a scalar, or of unknown rank
        if is_input and (batched or dims != [1] or "reshape" in entry):
            raise _refuse(f"the scalar input '{name}' needs max_batch_size 0, dims [1] and no reshape")
        return
    if batched and shape[0] != -1:
        raise _refuse(f"max_batch_size needs a first dimension of -1, but {side} '{name}' has the shape {shape}")
    given = [-1, *dims] if batched else dims
    dims_fit = all(got == want or (is_input and want == -1) for want, got in zip(shape, given))
    if len(given) != len(shape) or not dims_fit:
        raise _refuse(f"{side} '{name}' has the shape {shape} in the model, but {given} in the config")


def _validate(config: Json, session: Any) -> None:
    batched = config["max_batch_size"] > 0
    required = {tensor.name: tensor for tensor in session.get_inputs()}
    overridable = {tensor.name: tensor for tensor in session.get_overridable_initializers()}
    missing = set(required) - {entry["name"] for entry in config["input"]}
    controls = {entry["name"] for entry in config.get("sequence_batching", {}).get("control_input", [])}
    if missing - controls:
        raise _refuse(f"the config lacks the model's inputs {sorted(missing - controls)}")
    for entry in config["input"]:
        if entry.get("optional") and (batched or entry["name"] not in overridable):
            raise _refuse(f"input '{entry['name']}' cannot be optional: only initializers can, at max_batch_size 0")
        _check(entry, {**required, **overridable}, batched, side="input")
    for entry in config["output"]:
        _check(entry, {tensor.name: tensor for tensor in session.get_outputs()}, batched, side="output")


def _check_rankless_outputs(config: Json, session: Any) -> None:
    rankless = {tensor.name for tensor in session.get_outputs() if not tensor.shape}
    for entry in config["output"]:
        if entry["name"] in rankless and any(dim != 1 for dim in _dims(entry)):
            raise _refuse(f"output '{entry['name']}' is a scalar or of unknown rank, so it needs dims [1]")


def _is_established(config: Json, folder: str) -> bool:
    """Whether the plugin wrote this config or has deployed it before. Version 1.0.0 took any dims for those."""
    parameters = config.get("parameters", {})
    record = os.path.join(folder, "mlflow-meta.json")
    if "mlflow_triton_kind" in parameters:
        return True
    if not os.path.isfile(record):
        return False
    if "mlflow_triton_release" not in parameters:  # the server is starting
        return True
    with open(record, encoding="utf-8") as file:
        releases = json.load(file).get("releases", [])
    return any(release["id"] == parameters["mlflow_triton_release"]["string_value"] for release in releases)


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model: Any) -> Any:
        config = model.as_dict()
        if config["input"] and config["output"]:
            return model
        session = _open(config)
        sides = {"input": session.get_inputs(), "output": session.get_outputs()}
        can_batch = all(_shape(tensor)[:1] == [-1] for tensors in sides.values() for tensor in tensors)
        # Tensors that the config already lists with their whole shape rule batching out.
        ranks = {tensor.name: len(tensor.shape) for tensors in sides.values() for tensor in tensors}
        whole = any(
            len(entry["dims"]) == ranks.get(entry["name"]) and "reshape" not in entry
            for side in sides
            for entry in config[side]
        )
        if can_batch and not whole and not config["max_batch_size"]:
            config["max_batch_size"] = DEFAULT_MAX_BATCH_SIZE
            if "sequence_batching" not in config:
                config.setdefault("dynamic_batching", {})
        for side, tensors in sides.items():
            if not config[side]:
                config[side].extend(_entry_for(tensor, config["max_batch_size"] > 0) for tensor in tensors)
        return model

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        if args["model_instance_kind"] == "GPU" and not has_cuda:
            print(f"{config['name']}: the embedded server runs ONNX models on the CPU.", flush=True)
        self.session = _open(config)
        _validate(config, self.session)
        if not _is_established(config, args["model_repository"]):
            _check_rankless_outputs(config, self.session)
        self.batched = config["max_batch_size"] > 0
        self.scalars = {tensor.name for tensor in self.session.get_inputs() if not tensor.shape}
        self.outputs = [entry["name"] for entry in config["output"]]

    def execute(self, requests: list[Any]) -> list[Any]:
        if len(requests) > 1 and self.batched:
            try:
                return self._together(requests)
            except Exception:
                pass  # apart, only the request at fault fails
        return [self._alone(request) for request in requests]

    def _feed(self, request: Any) -> dict[str, np.ndarray]:
        feed = {}
        for tensor in request.inputs():
            array = tensor.as_numpy()
            if array.dtype == object:
                array = np.array([cell.decode() for cell in array.flat], object).reshape(array.shape)
            feed[tensor.name()] = array.reshape(()) if tensor.name() in self.scalars else array
        return feed

    def _response(self, request: Any, arrays: list[np.ndarray]) -> Any:
        wanted = request.requested_output_names()
        tensors = []
        for name, array in zip(self.outputs, arrays):
            if name in wanted:
                if array.dtype == object:
                    array = np.array([cell.encode() for cell in array.flat], object).reshape(array.shape)
                tensors.append(pb_utils.Tensor(name, np.ascontiguousarray(array)))
        return pb_utils.InferenceResponse(tensors)

    def _alone(self, request: Any) -> Any:
        try:
            return self._response(request, self.session.run(self.outputs, self._feed(request)))
        except Exception as error:
            bad_input = isinstance(error, (UnicodeDecodeError, InvalidArgument))
            code = pb_utils.TritonError.INVALID_ARG if bad_input else pb_utils.TritonError.INTERNAL
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"onnxruntime: {error}", code))

    def _together(self, requests: list[Any]) -> list[Any]:
        feeds = [self._feed(request) for request in requests]
        edges = [0, *itertools.accumulate(len(next(iter(feed.values()))) for feed in feeds)]
        arrays = self.session.run(
            self.outputs, {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        )
        if any(len(array) != edges[-1] for array in arrays):
            raise ValueError("an output has other rows than the inputs")
        return [
            self._response(request, [array[start:stop] for array in arrays])
            for request, start, stop in zip(requests, edges, edges[1:])
        ]
