"""config.pbtxt, read and written through Triton's own protobuf."""

from __future__ import annotations

import functools
import json
import os
import runpy
from typing import Any

from google.protobuf import json_format, text_format

from ..errors import InvalidInput
from ..options import Options
from ..runtime import constants, routing
from ..runtime.recipes import Recipe
from ..schema import TensorSpec

ModelConfig = Any
"""Triton's protobuf message of that name."""

# The parameters that we add to a config.
RELEASE = "mlflow_triton_release"
LOAD = constants.LOAD_MARK
KIND = "mlflow_triton_kind"
SIGNATURE = constants.SIGNATURE
RECIPE = "mlflow_triton_recipe"
TRAITS = "mlflow_triton_traits"
EXAMPLE = "mlflow_triton_example"

MAX_CONFIG_BYTES = 16 << 20
_NO_TIMEOUT_US = 2**31 * 10**6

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
_DEVICES = {
    "KIND_AUTO": "on each of the server's GPUs (or on its CPU, if it has none)",
    "KIND_GPU": "on each of the server's GPUs",
    "KIND_CPU": "on the CPU",
    "KIND_MODEL": "on the devices that the model picks",
}


@functools.cache
def _message_class() -> Any:
    """The module is run by its path, because its package imports gRPC and refuses the older one that Flink pins."""
    import tritonclient

    return runpy.run_path(os.path.join(tritonclient.__path__[0], "grpc", "model_config_pb2.py"))["ModelConfig"]


def new(**fields: Any) -> ModelConfig:
    return _message_class()(**fields)


def parse(text: bytes, where: str) -> ModelConfig:
    if len(text) > MAX_CONFIG_BYTES:
        raise InvalidInput(f"{where} is larger than {MAX_CONFIG_BYTES >> 20} MB.")
    if text.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise InvalidInput(f"{where} starts with a byte order mark, which Triton refuses. Save it as plain UTF-8.")
    try:
        return text_format.Parse(text.decode(errors="replace"), new())
    except (text_format.ParseError, RecursionError) as error:
        raise InvalidInput(f"{where} is not a valid Triton config: {error}") from error


def dumps(config: ModelConfig) -> bytes:
    return text_format.MessageToString(config, use_short_repeated_primitives=True, as_utf8=False).encode()


def to_json(config: ModelConfig) -> str:
    return json_format.MessageToJson(config, preserving_proto_field_name=True, indent=None)


def from_json(fields: dict[str, Any]) -> ModelConfig:
    return json_format.ParseDict(fields, new())


def is_complete(config: ModelConfig) -> bool:
    """Whether it lists its tensors, and does not leave them for Triton to find as it loads."""
    is_typed = all(each.data_type and each.dims for each in (*config.input, *config.output))
    return bool(config.input and config.output and is_typed)


def set_parameters(config: ModelConfig, values: dict[str, str]) -> None:
    for key, value in values.items():
        config.parameters[key].string_value = value


def set_recipe(config: ModelConfig, recipe: Recipe) -> None:
    set_parameters(config, {RECIPE: json.dumps(recipe)})


def parameter(config: dict[str, Any], key: str) -> str | None:
    """A parameter of a config as the server reports it."""
    return config.get("parameters", {}).get(key, {}).get("string_value")


def plan_of(config: dict[str, Any]) -> routing.Plan | None:
    """The plan in a config as the server reports it, if the model is a rollout's router."""
    return json.loads(parameter(config, routing.PLAN) or "null")


def backend(config: ModelConfig) -> str:
    return config.backend or _PLATFORM_BACKENDS.get(config.platform, config.platform)


def declare_tensors(config: ModelConfig, inputs: list[TensorSpec], outputs: list[TensorSpec], options: Options) -> None:
    """Complete a generated config with its inputs and outputs, and with what the options ask for."""
    if options.max_batch_size:
        config.max_batch_size = options.max_batch_size
        config.dynamic_batching.SetInParent()
    for entries, tensors in ((config.input, inputs), (config.output, outputs)):
        for tensor in tensors:
            shape = list(tensor.shape)
            if options.max_batch_size and shape[:1] != [-1]:
                raise InvalidInput(f"max_batch_size needs a free first dimension, and {tensor.name!r} is {shape}.")
            add_tensor(entries, tensor, batched=bool(options.max_batch_size))
    apply_options(config, options)


def add_tensor(entries: Any, tensor: TensorSpec, batched: bool) -> None:
    """Add a tensor to a config's `input` or `output`. Triton leaves the batch dimension out of those."""
    dims = tensor.shape[1:] if batched else tensor.shape
    data_type = "TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}"
    entry = entries.add(name=tensor.name, data_type=data_type, dims=dims or [1])
    if tensor.optional:
        entry.optional = True
    if batched and not dims:
        entry.reshape.SetInParent()


def apply_options(config: ModelConfig, options: Options) -> None:
    """Put the queue, instance and thread options where this config's backend reads them."""
    sets_queue = options.max_queue_delay_us is not None or options.max_queue_size is not None
    if sets_queue and config.HasField("sequence_batching"):
        raise InvalidInput("A model of sequences takes neither max_queue_delay_us nor max_queue_size.")
    if options.max_queue_delay_us is not None and not config.max_batch_size:
        raise InvalidInput(
            "max_queue_delay_us needs dynamic batching with a size of your own. "
            "Set max_batch_size if the model's rows are independent."
        )
    sets_instances = options.instances or options.gpus or options.device != "auto"
    if config.platform == "ensemble" and (sets_queue or sets_instances):
        raise InvalidInput("An ensemble has no queue and no instances of its own. Set those on its steps.")
    if options.max_queue_delay_us is not None:
        config.dynamic_batching.max_queue_delay_microseconds = options.max_queue_delay_us
    if options.max_queue_size is not None:
        _limit_queue(config, options.max_queue_size)
    if sets_instances:
        _set_instances(config, options)
    intra, inter = _THREAD_PARAMETERS.get(backend(config), (None, None))
    counts = {intra: options.threads, inter: options.inter_op_threads}
    set_parameters(config, {key: str(count) for key, count in counts.items() if key and count})
    if backend(config) == "onnxruntime" and options.inter_op_threads:
        set_parameters(config, {"execution_mode": "1"})


def _limit_queue(config: ModelConfig, size: int) -> None:
    """Triton's batcher keeps the queue, also of a model that it cannot batch."""
    policy = config.dynamic_batching.default_queue_policy
    policy.max_queue_size = size
    if size and not policy.default_timeout_microseconds:
        # A request's own timeout counts only if it is shorter than a default one.
        policy.default_timeout_microseconds = _NO_TIMEOUT_US
        policy.allow_timeout_override = True


def _set_instances(config: ModelConfig, options: Options) -> None:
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


def most_instances(config: ModelConfig, options: Options) -> int:
    """How many copies of the model a config will have under these options, if the server has at most one GPU."""
    groups = config.instance_group or new(instance_group=[{}]).instance_group
    return sum((options.instances or group.count or 1) * (len(options.gpus or group.gpus) or 1) for group in groups)


def describe_batching(config: ModelConfig) -> str:
    return f"on, up to {config.max_batch_size:,} rows" if config.max_batch_size else "off"


def describe_instances(config: ModelConfig) -> str:
    """How many copies of the model a config asks for, and where."""
    parts = []
    for group in config.instance_group or new(instance_group=[{}]).instance_group:
        count = group.count or 1
        if group.gpus:
            gpus = ",".join(map(str, group.gpus))
            parts.append(f"instances={count * len(group.gpus)} in all ({count} on each of gpus={gpus})")
        else:
            parts.append(f"instances={count} {_DEVICES[group.Kind.Name(group.kind)]}")
    return " and ".join(parts)
