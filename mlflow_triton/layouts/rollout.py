"""The model folders of a rollout: a side for each of its two releases, and the router under the deployment's name."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from ..options import Options
from ..record import CONFIG, ROUTER, Files, Release, content
from ..runtime import router, routing
from ..schema import ModelKind
from . import model_config, pyfunc

_CODE = Path(router.__file__).parent
STAND_IN = _CODE / "stand_in.py"
_STAND_IN_ENTRY = "mlflow_stand_in.py"
MAX_ROUTER_INSTANCES = 16
_ON_CPU = "KIND_CPU"
_FOR_CLIENTS = (
    *(model_config.RELEASE, model_config.KIND, model_config.SIGNATURE),
    *(model_config.RECIPE, model_config.TRAITS, model_config.EXAMPLE),
)
_OF_A_TENSOR = {"name", "data_type", "dims", "format", "optional", "label_filename"}
_LANES_FOR_AN_INSTANCE = 2
"""Of a model with no worker: one call runs while the next waits."""


def router_files(version: int) -> Files:
    (runtime,) = pyfunc.runtime_files().values()
    return {f"{version}/{ROUTER}.zip": runtime, f"{version}/{ROUTER}.py": _CODE / "model.py"}


def router_config(served: dict[str, Any], version: int, live: Release) -> model_config.ModelConfig:
    """It shows clients the live release's tensors, from its config as the server reports it. It has no plan yet."""
    config = model_config.from_json(
        {
            "name": served["name"],
            "backend": "python",
            "default_model_filename": f"{ROUTER}.py",
            "version_policy": {"specific": {"versions": [version]}},
            "max_batch_size": served.get("max_batch_size", 0),
            "instance_group": [{"kind": _ON_CPU, "count": _router_instances(served, live)}],
            "input": [_on_the_wire(each) for each in served["input"]],
            "output": [_on_the_wire(each) for each in served["output"]],
            "parameters": {key: each for key, each in served.get("parameters", {}).items() if key in _FOR_CLIENTS},
        }
    )
    if config.max_batch_size:  # only so that Triton hands over all waiting requests at once
        config.dynamic_batching.SetInParent()
    model_config.set_parameters(config, {model_config.RELEASE: live.id})
    return config


def _on_the_wire(tensor: dict[str, Any]) -> dict[str, Any]:
    """A reshape is left to the sides."""
    return {key: value for key, value in tensor.items() if key in _OF_A_TENSOR}


def _router_instances(served: dict[str, Any], live: Release) -> int:
    """Enough to keep the live release as busy as it was without the router."""
    lanes = _LANES_FOR_AN_INSTANCE
    if model_config.parameter(served, model_config.KIND) == ModelKind.PYFUNC.value:
        lanes = Options(**live.options).concurrency or routing.LIVE_LANES  # only the worker knows its default
    return min(math.ceil(model_config.instances(served) * lanes / routing.LIVE_LANES), MAX_ROUTER_INSTANCES) or 1


def version_of(files: Files) -> int:
    """The version that Triton will serve from a model's folder."""
    specific = model_config.parse(content(files, CONFIG) or b"", CONFIG).version_policy.specific.versions
    folders = [path.partition("/")[0] for path in files if "/" in path]
    return max(specific or [int(folder) for folder in folders if folder.isdigit()], default=1)


def stand_in_files(version: int) -> Files:
    """The first of them is a whole model by itself. The config names a copy, since a release may replace model.py."""
    config = model_config.new(
        backend="python", default_model_filename=_STAND_IN_ENTRY, instance_group=[{"kind": _ON_CPU}]
    )
    code = {f"{version}/{entry}": STAND_IN for entry in ("model.py", _STAND_IN_ENTRY)}
    return {**code, CONFIG: model_config.dumps(config)}


def side_files(name: str, files: Files) -> Files:
    """A release's files, as the router needs them."""
    config = model_config.parse(content(files, CONFIG) or b"", CONFIG)
    entry = f"{version_of(files)}/{config.default_model_filename or 'model.py'}"
    code = content(files, entry) if entry.endswith(".py") and config.backend in ("python", "") else None
    if code is None:
        return files
    wrapping = f"\n\nTritonPythonModel = _mlflow_triton_side(TritonPythonModel, {name!a})\n"
    return {**files, entry: b"\n\n".join([code, (_CODE / "side.py").read_bytes() + wrapping.encode()])}


def never_idle(release: Release, files: Files) -> Files:
    """A candidate gets few requests, and the start of its worker would pass for a hang."""
    if "python" not in release.details:
        return files
    return pyfunc.with_manifest(files, release.id, idle_timeout_s=None)
