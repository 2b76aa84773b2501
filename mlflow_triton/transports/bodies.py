"""The bodies of Triton's HTTP inference calls: JSON, then the tensors' bytes."""

from __future__ import annotations

import functools
import json
from typing import Any

import numpy as np

from ..errors import InvalidInput
from ..schema import DTYPES
from . import tensors
from .protocol import Json, Output, Request

_dumps = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode
# A program sends the same JSON again and again around other bytes, and gets the same back.
_KEPT_TEXTS = 256
_KEPT_BYTES = 4096
_written: dict[Any, bytes] = {}


def write(request: Request) -> list[Any]:
    """The JSON part, then the buffers. The bytes are tritonclient's, without its copies."""
    if request.id or request.outputs or not request.binary:
        return _write(request)
    key: list[Any] = [repr(request.parameters)]  # which tells 1 from True
    buffers = []
    for tensor in request.inputs:
        if tensor.region:
            return _write(request)
        key += (tensor.name, tensor.datatype, tuple(tensor.shape), tensor.size)
        buffers += tensor.parts
    text = _written.get(tuple(key))
    if text is None:
        text = _write(request)[0]
        if len(_written) >= _KEPT_TEXTS:
            _written.clear()
        if len(text) <= _KEPT_BYTES:
            _written[tuple(key)] = text
    return [text, *buffers]


def _write(request: Request) -> list[Any]:
    body: Json = {"id": request.id} if request.id else {}
    body["inputs"] = []
    buffers = []
    for tensor in request.inputs:
        entry: Json = {"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype}
        if tensor.region:
            entry["parameters"] = tensor.region
        elif request.binary:
            entry["parameters"] = {"binary_data_size": tensor.size}
            buffers += tensor.parts
        else:
            entry["data"] = _as_json(tensor)
        body["inputs"].append(entry)
    parameters = request.parameters
    if request.outputs:
        body["outputs"] = []
        for name, extra in request.outputs.items():
            binary = request.binary and "shared_memory_region" not in extra
            body["outputs"].append({"name": name, "parameters": {**extra, "binary_data": binary}})
    elif request.binary:
        parameters = {**parameters, "binary_data_output": True}
    if parameters:
        body["parameters"] = parameters
    return [_dumps(body).encode(), *buffers]


def cloud_content_type(cloud: str, body: list[Any]) -> str:
    """The clouds drop Triton's header for the size of the JSON part, so that size goes in the content type."""
    if len(body) == 1:
        return "application/json"
    return f"application/vnd.{cloud}-triton.binary+json;json-header-size={len(body[0])}"


def _as_json(tensor: tensors.Tensor) -> list[Any]:
    values = tensors.to_array(tensor.datatype, [-1], b"".join(tensor.parts))
    try:
        if tensor.datatype in ("FP16", "BF16"):
            raise ValueError(f"Triton takes no {tensor.datatype} there")
        return [value.decode() for value in values] if tensor.datatype == "BYTES" else values.tolist()
    except ValueError as error:
        raise InvalidInput(f"Input {tensor.name!r} cannot travel as JSON ({error}). Use binary=True.") from error


def _parse(text: bytes) -> list[Json]:
    return json.loads(text.decode())["outputs"]


_parse_again = functools.lru_cache(_KEPT_TEXTS)(_parse)


def read(body: memoryview, json_size: int | None) -> dict[str, Output]:
    """Raises ValueError, LookupError or TypeError if the body is not Triton's."""
    position = len(body) if json_size is None else json_size
    outputs = {}
    parse = _parse_again if json_size and json_size <= _KEPT_BYTES else _parse
    for entry in parse(bytes(body[:position])):
        datatype, shape = entry["datatype"], entry["shape"]
        array = None
        size = entry.get("parameters", {}).get("binary_data_size")
        if size is not None:
            array = tensors.to_array(datatype, shape, body[position : position + size])
            position += size
        elif "data" in entry:
            values = [value.encode() for value in entry["data"]] if datatype == "BYTES" else entry["data"]
            array = np.array(values, DTYPES[datatype]).reshape(shape)
        outputs[entry["name"]] = Output(datatype, shape, array)
    return outputs
