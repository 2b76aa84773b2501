"""Writing a rollout's verdict to the model version's tag, and to an MLflow run."""

from __future__ import annotations

import logging
import threading
import time

import mlflow
from mlflow.entities import Metric, Param

from ..errors import Unavailable
from ..lifecycle.switch import locked
from ..lifecycle.target import Target
from ..options import Options
from ..record import RECORD, Record, Rollout
from ..runtime.redaction import redact
from ..runtime.routing import Stage
from ..sources.failures import class_of
from ..sources.registry import Registry, is_configured
from ..sources.tags import Tagger
from .driver import status_of
from .evidence import Evidence

log = logging.getLogger(__name__)

EXPERIMENT = "mlflow-triton rollouts"
CHART = "differences.png"
_KEY_TAG = "mlflow_triton.rollout"
MAX_TAG_CHARS = 1000
TIMEOUT_S = 30.0


def report(target: Target, name: str, registry: Registry | None = None) -> str | None:
    """Report a rollout that has ended, unless that has been done, and return the id of its run.

    A registry that is down costs only a warning, and the next call tries again.
    """
    rollout = target.existing(name).rollout
    if rollout is None or not _is_due(rollout):
        return rollout.run_id if rollout else None
    with locked(target, name, Options().timeout):
        record = target.existing(name)
        if record.rollout and _is_due(record.rollout):
            _report(target, record, record.rollout, registry or Registry(threading.Event()))
        return record.rollout.run_id if record.rollout else None


def _is_due(rollout: Rollout) -> bool:
    return rollout.state != "running" and not rollout.is_reported and is_configured()


def _report(target: Target, record: Record, rollout: Rollout, registry: Registry) -> None:
    stores = Registry(threading.Event(), TIMEOUT_S)  # an artifact store that hangs is no outage of the registry
    try:
        if rollout.state == "promoted" or rollout.candidate.uri != record.live.uri:  # else only options have failed
            Tagger(target.label, registry).verdict(record.name, rollout)
        stores.outage = registry.outage
        rollout.run_id = stores.ask(lambda: _log_run(target, record, rollout))
        stores.ask(lambda: _log_artifacts(record, rollout))
    except Exception as error:  # each kind of store has classes of its own, and none may undo or block a change
        reason = redact(str(error).partition("\n")[0])
        log.warning("%s: could not write all of the rollout's report to MLflow: %s", record.name, reason)
        if isinstance(error, Unavailable) or class_of(error, None) is Unavailable:
            return
    rollout.is_reported = True
    target.repository.put(record.name, {RECORD: record.dumps()})


def _by_stage(rollout: Rollout) -> list[tuple[Stage, Evidence]]:
    return [(run.stage, Evidence(run.tallies.values())) for run in rollout.runs]


def _log_run(target: Target, record: Record, rollout: Rollout) -> str:
    client = mlflow.MlflowClient()
    status = status_of(record)
    run_id = _run(client, _experiment(client, target.settings.experiment), record.name, rollout)
    params = {
        "deployment": record.name,
        "server": target.label,
        "stages": ",".join(map(str, status["stages"])),
        **{key: value for key, value in status.items() if key.startswith(("candidate", "baseline"))},
        **status["gates"],
    }
    now_ms = int(time.time() * 1e3)
    metrics = [
        Metric(key, value, now_ms, step)
        for step, (_, evidence) in enumerate(_by_stage(rollout))
        for key, value in evidence.figures().items()
        if isinstance(value, (int, float))
    ]
    client.log_batch(run_id, metrics, [Param(key, str(value)) for key, value in params.items()])
    for key, value in {"verdict": rollout.state, "stage": rollout.stage, "mlflow.note.content": rollout.reason}.items():
        client.set_tag(run_id, key, str(value)[:MAX_TAG_CHARS])
    client.set_terminated(run_id)
    return run_id


def _log_artifacts(record: Record, rollout: Rollout) -> None:
    from . import chart  # Matplotlib is slow to import

    client, status, by_stage = mlflow.MlflowClient(), status_of(record), _by_stage(rollout)
    stages = [{"stage": stage, **evidence.figures()} for stage, evidence in by_stage]
    client.log_dict(rollout.run_id, {**status, "by_stage": stages}, "rollout.json")
    client.log_figure(rollout.run_id, chart.draw(status, by_stage), CHART)


def _run(client: mlflow.MlflowClient, experiment: str, name: str, rollout: Rollout) -> str:
    """A new one, or that of a report which was cut short."""
    key = f"{rollout.candidate.id} {rollout.runs[0].started_at}"
    for run in client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{key}'"):
        if run.data.tags.get("deployment") == name:
            return run.info.run_id
    title = f"{name} {rollout.candidate.id} {rollout.state}"
    return client.create_run(experiment, tags={_KEY_TAG: key, "deployment": name}, run_name=title).info.run_id


def _experiment(client: mlflow.MlflowClient, name: str | None) -> str:
    # On Databricks, an experiment's name is a path in the workspace.
    default = f"/Shared/{EXPERIMENT}" if mlflow.get_tracking_uri().startswith("databricks") else EXPERIMENT
    name = name or default
    found = client.get_experiment_by_name(name)
    return found.experiment_id if found else client.create_experiment(name)
