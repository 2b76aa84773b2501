"""Deploy any MLflow model to NVIDIA's Triton Inference Server, and call it.

The names are imported on first use, so that `mlflow-triton --help` does not wait for MLflow.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "1.1.0"

if TYPE_CHECKING:
    from .batch import Summary as Summary
    from .batch import transform as transform
    from .deployments import TritonPlugin as TritonPlugin
    from .errors import TritonError as TritonError
    from .inference.call import PredictOptions as PredictOptions
    from .inference.results import Outputs as Outputs
    from .inference.results import Predictions as Predictions
    from .inference.sequences import Sequence as Sequence
    from .inference.spec import ModelSpec as ModelSpec
    from .inference.streams import Stream as Stream
    from .lifecycle.results import Change as Change
    from .lifecycle.results import DeploymentResult as DeploymentResult
    from .lifecycle.results import DeploymentStatus as DeploymentStatus
    from .lifecycle.results import FailedAttempt as FailedAttempt
    from .lifecycle.results import HistoryEntry as HistoryEntry
    from .lifecycle.results import Plan as Plan
    from .lifecycle.results import ReplicaStatus as ReplicaStatus
    from .lifecycle.results import RunningRollout as RunningRollout
    from .llm.endpoints import Endpoint as Endpoint
    from .rollouts import Figures as Figures
    from .rollouts import RolloutStatus as RolloutStatus
    from .schema import ModelKind as ModelKind
    from .schema import TensorSpec as TensorSpec
    from .settings import Settings as Settings

_MODULES = {
    "TritonPlugin": "deployments",
    "Settings": "settings",
    "TritonError": "errors",
    "transform": "batch",
    "Summary": "batch",
    "PredictOptions": "inference.call",
    "Outputs": "inference.results",
    "Predictions": "inference.results",
    "Sequence": "inference.sequences",
    "Stream": "inference.streams",
    "Endpoint": "llm.endpoints",
    "ModelSpec": "inference.spec",
    "ModelKind": "schema",
    "TensorSpec": "schema",
    "Change": "lifecycle.results",
    "DeploymentResult": "lifecycle.results",
    "DeploymentStatus": "lifecycle.results",
    "FailedAttempt": "lifecycle.results",
    "HistoryEntry": "lifecycle.results",
    "Plan": "lifecycle.results",
    "ReplicaStatus": "lifecycle.results",
    "RunningRollout": "lifecycle.results",
    "RolloutStatus": "rollouts",
    "Figures": "rollouts",
}
__all__ = ["__version__", *_MODULES]

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
