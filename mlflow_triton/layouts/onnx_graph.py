"""Reading an ONNX file's interface without loading its weights."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from ..errors import InvalidInput
from ..schema import TensorSpec, datatype_of

_WEIGHTS = (7, 5, 9)  # the field numbers of model.graph.initializer.raw_data
_LARGE_BYTES = 1 << 16
_VARINT = 0
_WITH_LENGTH = 2
_FIXED_SIZES = {_VARINT: 0, 1: 8, 5: 4}  # by protobuf's wire type
BUILTIN_LOCALE = "C.UTF-8"
_OWN_CASE_RULES = ("C", "POSIX", "tr_", "az_", "crh_", "ku_")  # ASCII only, or with a dotless i


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("the file is cut short or damaged")


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _as_varint(value >> 7)


def _without_weights(file: BinaryIO, end: int, path: tuple[int, ...]) -> bytes:
    """The protobuf message that ends at `end`, without the large values at this path of field numbers."""
    kept = io.BytesIO()
    while file.tell() < end:
        start = file.tell()
        number, wire_type = divmod(_varint(file), 8)
        value = _varint(file) if wire_type in (_VARINT, _WITH_LENGTH) else 0
        size = value if wire_type == _WITH_LENGTH else _FIXED_SIZES.get(wire_type, end)
        stop = file.tell() + size
        if stop > end:
            raise DecodeError("the file is cut short or damaged")
        if number != path[0] or size <= _LARGE_BYTES:
            file.seek(start)
            kept.write(file.read(stop - start))
        elif len(path) > 1:
            inner = _without_weights(file, stop, path[1:])
            kept.write(_as_varint(number * 8 + _WITH_LENGTH) + _as_varint(len(inner)) + inner)
        file.seek(stop)
    return kept.getvalue()


def read(path: Path) -> Any:
    """The model with its large weights left out."""
    try:
        with path.open("rb") as file:
            model = onnx.load_from_string(_without_weights(file, path.stat().st_size, _WEIGHTS))
    except DecodeError as error:
        raise InvalidInput(f"{path.name} is not an ONNX model: {error}.") from error
    if not model.graph.output:
        raise InvalidInput(f"{path.name} is not an ONNX model with outputs.")
    return model


def _graphs(model: Any) -> Iterator[Any]:
    """The main graph, the functions, and the bodies of their loops and branches."""
    waiting = [model.graph, *model.functions]
    while waiting:
        graph = waiting.pop()
        yield graph
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            waiting += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _tensors(model: Any) -> Iterator[Any]:
    for graph in _graphs(model):
        yield from getattr(graph, "initializer", ())  # a function has none
        sparse = list(getattr(graph, "sparse_initializer", ()))
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from (attribute.t, *attribute.tensors)
            sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def external_files(model: Any) -> set[str]:
    return {entry.value for tensor in _tensors(model) for entry in tensor.external_data if entry.key == "location"}


def portable(path: Path) -> bytes:
    """The whole file, without what NVIDIA's image cannot load."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    remove_zipmaps(model)
    use_builtin_locale(model)
    return model.SerializeToString()


def use_builtin_locale(model: Any) -> bool:
    """StringNormalizer needs its locale installed, en_US.UTF-8 unless it names one. Returns whether any changed."""
    changed = False
    for node in (node for graph in _graphs(model) for node in graph.node if node.op_type == "StringNormalizer"):
        named = [attribute for attribute in node.attribute if attribute.name == "locale"]
        if named and named[0].s.decode(errors="replace").startswith(_OWN_CASE_RULES):
            continue
        locale = named[0] if named else node.attribute.add()
        locale.CopyFrom(helper.make_attribute("locale", BUILTIN_LOCALE))
        changed = True
    return changed


def remove_zipmaps(model: Any) -> dict[str, list[str]]:
    """Make each ZipMap output the plain tensor behind it. Returns the class labels of each."""
    labels = {}
    outputs = {output.name: output for output in model.graph.output}
    for node in model.graph.node:
        if node.op_type != "ZipMap":
            continue
        classes = [text.decode(errors="replace") for text in node.attribute[0].strings] or node.attribute[0].ints
        node.op_type = "Identity"
        node.domain = ""
        del node.attribute[:]
        names = set(node.output)
        for later in model.graph.node:  # onnxmltools passes the map through Identity nodes
            if later.op_type == "Identity" and later.input[0] in names:
                names.update(later.output)
        for name in names & set(outputs):
            outputs[name].CopyFrom(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, len(classes)]))
            labels[name] = [str(label) for label in classes]
        for stale in [info for info in model.graph.value_info if info.name in names]:
            model.graph.value_info.remove(stale)
    if labels and not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.add(domain="", version=13)
    return labels


def interface(model: Any, folder: Path, batched: bool = False) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The inputs and outputs, as Triton's backend wants them declared."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in weights]
    for info in inputs:
        if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"):
            raise _unservable(f"input {info.name!r} has no known rank")
    shapes = _output_shapes(_with_weights_as_inputs(model, folder))
    return (
        [_tensor_spec(info, _declared_shape(info)) for info in inputs],
        [
            _tensor_spec(info, shapes[info.name] or _shape_for_unknown_rank(info, batched))
            for info in model.graph.output
        ],
    )


def _shape_for_unknown_rank(info: Any, batched: bool) -> list[int]:
    """The backend takes an output of unknown rank for a scalar, and wants dims [1]. Its real shape comes through."""
    is_scalar = info.type.tensor_type.HasField("shape") and not _declared_shape(info)
    return [-1, 1] if batched and not is_scalar else [1]


def _unservable(reason: str) -> InvalidInput:
    return InvalidInput(f"Triton's ONNX backend cannot serve this model: its {reason}. Use --flavor python_function.")


def _declared_shape(info: Any) -> list[int]:
    return [dim.dim_value if dim.dim_value > 0 else -1 for dim in info.type.tensor_type.shape.dim]


def _tensor_spec(info: Any, shape: list[int]) -> TensorSpec:
    if not info.type.HasField("tensor_type"):
        raise _unservable(f"{info.name!r} is a sequence or a map")
    datatype = datatype_of(helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type))
    if datatype is None:
        raise _unservable(f"{info.name!r} has a type that Triton lacks")
    return TensorSpec(info.name, datatype, tuple(shape))


def _with_weights_as_inputs(model: Any, folder: Path) -> Any:
    """A copy in which the weights that were left out are inputs of the same shape."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.initializer[:]
    declared = {info.name for info in copy.graph.input}
    for tensor in model.graph.initializer:
        count = math.prod(tensor.dims)
        if tensor.external_data and count <= 1024:  # small ones can be shapes
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        if not tensor.external_data and tensor.ByteSize() >= count:
            copy.graph.initializer.append(tensor)
        elif tensor.name not in declared:
            copy.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return copy


def _output_shapes(model: Any) -> dict[str, list[int]]:
    """Triton wants the output shapes that the runtime infers, which can be tighter than the file's."""
    try:
        import onnxruntime

        quiet = onnxruntime.SessionOptions()
        quiet.log_severity_level = 4
        quiet.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.SerializeToString(), quiet, ["CPUExecutionProvider"])
        return {
            output.name: [dim if isinstance(dim, int) and dim > 0 else -1 for dim in output.shape]
            for output in session.get_outputs()
        }
    except Exception:  # not installed, or older than the model; the server has the last word
        inferred = onnx.shape_inference.infer_shapes(model)
        return {info.name: _declared_shape(info) for info in inferred.graph.output}
