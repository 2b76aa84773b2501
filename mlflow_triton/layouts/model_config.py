"""config.pbtxt, read and written through Triton's own protobuf."""

from __future__ import annotations

import functools
import os
import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidInput
from ..options import Options

Config = Any
"""A tritonclient ModelConfig."""

RELEASE = "mlflow_triton_release"
LOAD = "mlflow_triton_load"
KIND = "mlflow_triton_kind"
SIGNATURE = "mlflow_signature"
RECIPE = "mlflow_triton_recipe"
MAX_CONFIG_BYTES = 16 << 20

_PLATFORM_BACKENDS = {
    "onnxruntime_onnx": "onnxruntime",
    "pytorch_libtorch": "pytorch",
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
    "tensorrt_plan": "tensorrt",
}
_THREAD_PARAMETERS = {
    "onnxruntime": ("intra_op_thread_count", "inter_op_thread_count"),
    "pytorch": ("INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT"),
    "tensorflow": ("TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS"),
    "fil": ("cpu_nthread", None),
}
_PLACES = {
    "KIND_AUTO": "on each of the server's GPUs (or on its CPU, if it has none)",
    "KIND_GPU": "on each of the server's GPUs",
    "KIND_CPU": "on the CPU",
    "KIND_MODEL": "on the devices that the model picks",
}


@dataclass(frozen=True)
class Port:
    name: str
    datatype: str
    shape: list[int]


@functools.cache
def _messages() -> dict[str, Any]:
    """Read past its package, which imports gRPC and refuses the older one that Flink pins."""
    import tritonclient

    return runpy.run_path(os.path.join(tritonclient.__path__[0], "grpc", "model_config_pb2.py"))


def new(**fields: Any) -> Config:
    return _messages()["ModelConfig"](**fields)


def generated(name: str, release: str, kind: str, **fields: Any) -> Config:
    """The start of a config that selects one release under version 1."""
    config = new(name=name, version_policy={"specific": {"versions": [1]}}, **fields)
    set_parameters(config, {RELEASE: release, KIND: kind})
    return config


def for_tensors(
    name: str,
    release: str,
    kind: str,
    backend: str,
    filename: str,
    inputs: list[Port],
    outputs: list[Port],
    options: Options,
) -> Config:
    """The config of one file on a native backend."""
    batched = bool(options.max_batch_size)
    config = generated(name, release, kind, backend=backend, default_model_filename=f"{release}/{filename}")
    if backend == "tensorflow":
        config.platform = "tensorflow_savedmodel"
    for tensors, ports in ((config.input, inputs), (config.output, outputs)):
        for port in ports:
            if batched and port.shape[:1] != [-1]:
                raise InvalidInput(f"max_batch_size needs a free first dimension, and {port.name!r} is {port.shape}.")
            add_tensor(tensors, port.name, port.datatype, port.shape, batched)
    if batched:
        config.max_batch_size = options.max_batch_size
        config.dynamic_batching.SetInParent()
    apply_options(config, options)
    return config


def parse(text: bytes, where: str) -> Config:
    from google.protobuf import text_format

    if len(text) > MAX_CONFIG_BYTES:
        raise InvalidInput(f"{where} is larger than {MAX_CONFIG_BYTES >> 20} MB.")
    if text.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise InvalidInput(f"{where} starts with a byte order mark, which Triton refuses. Save it as plain UTF-8.")
    try:
        return text_format.Parse(text.decode(errors="replace"), new())
    except (text_format.ParseError, RecursionError) as error:
        raise InvalidInput(f"{where} is not a valid Triton config: {error}") from error


def dumps(config: Config) -> bytes:
    from google.protobuf import text_format

    return text_format.MessageToString(config, use_short_repeated_primitives=True, as_utf8=False).encode()


def to_json(config: Config) -> str:
    from google.protobuf import json_format

    return json_format.MessageToJson(config, preserving_proto_field_name=True, indent=None)


def set_parameters(config: Config, values: dict[str, str]) -> None:
    for key, value in values.items():
        config.parameters[key].string_value = value


def parameter(config: dict[str, Any], key: str) -> str | None:
    """A parameter of a config as the server reports it."""
    return config.get("parameters", {}).get(key, {}).get("string_value")


def backend(config: Config) -> str:
    return config.backend or _PLATFORM_BACKENDS.get(config.platform, config.platform)


def add_tensor(tensors: Any, name: str, datatype: str, shape: Sequence[int], batched: bool, **fields: Any) -> Any:
    """Add an input or output. `shape` is the whole shape, batch dimension included."""
    dims = list(shape[1:] if batched else shape)
    data_type = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
    tensor = tensors.add(name=name, data_type=data_type, dims=dims or [1], **fields)
    if batched and not dims:
        tensor.reshape.SetInParent()
    return tensor


def apply_options(config: Config, options: Options) -> None:
    """Put the queue, instance and thread options where this config's backend reads them."""
    queueing = options.max_queue_delay_us is not None or options.max_queue_size is not None
    if queueing and (not config.max_batch_size or config.HasField("sequence_batching")):
        raise InvalidInput(
            "max_queue_delay_us and max_queue_size need dynamic batching, which is off for this model. "
            "Set max_batch_size if its rows are independent."
        )
    placing = options.instances or options.gpus or options.device != "auto"
    if config.platform == "ensemble" and (queueing or placing):
        raise InvalidInput("An ensemble has no queue and no instances of its own. Set those on its steps.")
    if options.max_queue_delay_us is not None:
        config.dynamic_batching.max_queue_delay_microseconds = options.max_queue_delay_us
    if options.max_queue_size is not None:
        config.dynamic_batching.default_queue_policy.max_queue_size = options.max_queue_size
    if placing:
        _place(config, options)
    intra, inter = _THREAD_PARAMETERS.get(backend(config), (None, None))
    counts = {intra: options.threads, inter: options.inter_op_threads}
    set_parameters(config, {key: str(count) for key, count in counts.items() if key and count})
    if backend(config) == "onnxruntime" and options.inter_op_threads:
        set_parameters(config, {"execution_mode": "1"})


def _place(config: Config, options: Options) -> None:
    # Under KIND_AUTO, Triton would quietly take the CPU for a GPU that it lacks.
    device = "gpu" if options.gpus else options.device
    if options.gpus:
        del config.instance_group[1:]  # each group would put its own count on each GPU
    for group in config.instance_group or [config.instance_group.add(count=1)]:
        group.count = options.instances or group.count
        if device != "auto":
            group.kind = group.Kind.Value(f"KIND_{device.upper()}")
        if device == "cpu" or options.gpus:
            group.gpus[:] = options.gpus or []


def instances(config: dict[str, Any]) -> int:
    """How many copies of the model run, by a config as the server reports it. An ensemble has none."""
    return sum(group["count"] * max(len(group.get("gpus", [])), 1) for group in config.get("instance_group", []))


def describe_instances(config: Config) -> str:
    """How many copies of the model a config asks for, and where."""
    parts = []
    for group in config.instance_group or new(instance_group=[{}]).instance_group:
        count, kind = group.count or 1, group.Kind.Name(group.kind)
        if group.gpus:
            gpus = ",".join(map(str, group.gpus))
            parts.append(f"instances={count * len(group.gpus)} in all ({count} on each of gpus={gpus})")
        else:
            parts.append(f"instances={count} {_PLACES[kind]}")
    return " and ".join(parts)
