"""Loading a release's model, trying it on its example, and choosing the quickest way to call it."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import parts, phases, secrets
from . import engines, example, fast_paths
from .scoring import Scorer
from .tracing import Tracing

# These wait for a remote service. Only the loaded model tells: MLmodel does not name the class of a model from code.
_WAITING_WRAPPERS = (
    "mlflow.pyfunc.loaders.chat_model",
    "mlflow.pyfunc.loaders.chat_agent",
    "mlflow.pyfunc.loaders.responses_agent",
    "mlflow.langchain",
)
WAITING_CONCURRENCY = 16


@dataclass
class LoadedModel:
    release: Path
    manifest: dict[str, Any]
    score: Scorer
    tracing: Tracing
    concurrency: int
    rows_independent: bool = False
    cannot_batch: str | None = None
    seconds_a_row: float = math.inf
    timings: engines.Timings | None = None


def load(name: str, release: Path, report: phases.Report, timings: engines.Timings | None) -> LoadedModel:
    """`timings` are those of an earlier worker of this release."""
    manifest = json.loads((release / "manifest.json").read_bytes())  # the host has checked its format
    secrets.remember(os.environ[variable] for variable in manifest["secrets"])
    tracing = Tracing(manifest, name, release.name)
    score = Scorer(str(parts.folder(release, manifest, parts.MODEL)), manifest["inputs"], manifest["model_config"])
    return tracing.untraced(lambda: _checked(release, manifest, score, tracing, report, timings))


def _checked(
    release: Path,
    manifest: dict[str, Any],
    score: Scorer,
    tracing: Tracing,
    report: phases.Report,
    timings: engines.Timings | None,
) -> LoadedModel:
    path = str(parts.folder(release, manifest, parts.MODEL))
    findings = example.Findings()
    if manifest["check_example"] and score.model.metadata.saved_input_example_info:
        report("trying its input example")
        findings = example.check(score, path, batched=manifest["max_batch_size"] > 0)
    concurrency = manifest["concurrency"] or _default_concurrency(score)
    loaded = LoadedModel(release, manifest, score, tracing, concurrency, **vars(findings))
    if findings.cannot_batch:
        return loaded
    score.shortcut = fast_paths.checked(score, path)
    if score.shortcut:
        report("its fast path has passed the check")
    if "engines" in manifest:
        report("timing the engines")
        folder = parts.folder(release, manifest, parts.ENGINES)
        score.shortcut, loaded.timings = engines.choose(score, path, folder, manifest["engines"], timings)
    return loaded


def _default_concurrency(score: Scorer) -> int:
    return WAITING_CONCURRENCY if type(score.model._model_impl).__module__.startswith(_WAITING_WRAPPERS) else 1
