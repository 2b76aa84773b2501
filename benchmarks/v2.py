"""Lean callers of the V2 inference protocol. Each sends a frame as one tensor."""

from collections.abc import Callable

import grpc
import numpy as np
import orjson
import pandas as pd
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from . import rest

Finish = Callable[[np.ndarray], np.ndarray]


def _describe(name: str, array: np.ndarray) -> dict[str, object]:
    return {"name": name, "shape": array.shape, "datatype": "BYTES" if array.dtype == object else "FP64"}


def _raw(array: np.ndarray) -> bytes:
    return serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()


def over_json(port: int, model: str, finish: Finish) -> rest.Endpoint:
    """MLServer's REST interface takes no binary tensors."""

    def encode(frame: pd.DataFrame) -> bytes:
        array = frame.to_numpy()
        values = array.ravel().tolist() if array.dtype == object else array.ravel()
        message = {"inputs": [{**_describe("rows", array), "data": values}]}
        body = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
        return rest.post(f"/v2/models/{model}/infer", body, "application/json")

    def decode(body: bytes, headers: rest.Headers) -> np.ndarray:
        output = orjson.loads(body)["outputs"][0]
        return finish(np.array(output["data"], triton_to_np_dtype(output["datatype"])))

    return rest.Endpoint(port, encode, decode)


def over_grpc(channel: grpc.Channel, model: str, finish: Finish) -> Callable[[pd.DataFrame], np.ndarray]:
    infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer

    def predict(frame: pd.DataFrame) -> np.ndarray:
        array = frame.to_numpy()
        inputs = [_describe("rows", array)]
        reply = infer(service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[_raw(array)]))
        return finish(np.frombuffer(reply.raw_output_contents[0], triton_to_np_dtype(reply.outputs[0].datatype)))

    return predict


def over_binary(port: int, model: str, input_name: str) -> rest.Endpoint:
    """Binary tensor data both ways, which is what a plain Triton client uses."""

    def encode(frame: pd.DataFrame) -> bytes:
        array = frame.to_numpy()
        raw = _raw(array)
        tensor = {**_describe(input_name, array), "parameters": {"binary_data_size": len(raw)}}
        head = orjson.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        length = f"Inference-Header-Content-Length: {len(head)}"
        return rest.post(f"/v2/models/{model}/infer", head + raw, "application/octet-stream", length)

    def decode(body: bytes, headers: rest.Headers) -> np.ndarray:
        start = int(headers[b"inference-header-content-length"])
        output = orjson.loads(body[:start])["outputs"][0]
        end = start + output["parameters"]["binary_data_size"]
        return np.frombuffer(body[start:end], triton_to_np_dtype(output["datatype"]))

    return rest.Endpoint(port, encode, decode)
