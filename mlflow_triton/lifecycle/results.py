"""What the verbs return to users. Each is a plain dict, as MLflow's interface asks."""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from ..record import Rollout


class Plan(TypedDict):
    """What a dry run found that the real run would do.

    Attributes:
        action: `create`, `update` or `delete`, or `none` if there is nothing to change.
        name: The deployment.
        location: Its folder in the model repository.
        model_uri: The model that would be deployed, with any alias resolved.
        flavor: The flavor that it would be deployed as.
        files: The size in bytes of each file that would be written, by its path in the folder.
        config: The text of its config.pbtxt, or None if Triton would complete it.
        notes: What would be chosen for you.
    """

    action: Literal["create", "update", "delete", "none"]
    name: str
    location: str
    model_uri: str | None
    flavor: str | None
    files: dict[str, int]
    config: str | None
    notes: list[str]


class RunningRollout(TypedDict):
    """A rollout that is running. `rollout_status` has its figures.

    Attributes:
        candidate: The id of the candidate release.
        resolved_uri: Its model, with any alias resolved.
        stage: `shadow`, or the percentage of the requests that the candidate answers.
    """

    candidate: str
    resolved_uri: str | None
    stage: Literal["shadow"] | int


def running_rollout(rollout: Rollout) -> RunningRollout:
    candidate = rollout.candidate
    return RunningRollout(candidate=candidate.id, resolved_uri=candidate.resolved_uri, stage=rollout.stage)


class DeploymentResult(TypedDict):
    """The result of a create, an update or a rollback.

    Attributes:
        name: The deployment.
        flavor: The flavor that it is deployed as.
        release: The id of the live release, or in a dry run that of the planned one.
        resolved_uri: Its model, with any alias resolved.
        changed: Whether the live release has changed.
        interface_changes: A sentence for each input, output or param that has changed, or in a dry run would.
        plan: What would be done. Only a dry run has it.
        rollout: The rollout, if one is running. The other keys are then still those of the live release.
    """

    name: str
    flavor: str
    release: str
    resolved_uri: str | None
    changed: bool
    interface_changes: list[str]
    plan: NotRequired[Plan]
    rollout: NotRequired[RunningRollout]


class ReplicaStatus(TypedDict):
    """What one replica serves.

    Attributes:
        address: The replica.
        version: Triton's version number of the model there.
        state: `READY`, `RESTARTING` while requests wait for a new worker, `DEGRADED` if only some instances answer,
            `UNAVAILABLE`, `UNREACHABLE`, or Triton's `LOADING` or `UNLOADING`.
        release: The release that it serves.
        reason: What is wrong, or an empty string.
    """

    address: str
    version: str
    state: str
    release: str | None
    reason: str


class DeploymentStatus(TypedDict):
    """A deployment's record beside what is really live. A damaged record gives only the keys up to `reason`.

    Attributes:
        name: The deployment.
        version: Triton's version number of the model.
        state: `READY`, `DEGRADED` if only some replicas or instances serve it, `UNKNOWN` if its record is damaged, or
            the state of a replica that does not serve it.
        triton_model_path: Its folder in the model repository.
        mlflow_model_uri: The model URI as it was given.
        flavor: The flavor that it is deployed as.
        reason: What is wrong, or an empty string.
        release: The id of the live release.
        resolved_uri: The model URI with any alias resolved.
        model_version: The version in the model registry.
        model_id: MLflow's id of the logged model.
        digest: The SHA-256 of the model's files.
        options: The options that were set.
        deployed_at: When the release was made live, in ISO 8601.
        deployed_by: Who made it live.
        details: What was chosen for the release, such as its backend.
        format_version: The format of the record.
        rolled_back_from: The model that a rollback has replaced. Sync does not deploy that model again.
        managed_by: The owner of the sync file that manages it.
        replicas: What each replica serves.
        rollout: The rollout, if one is running.
    """

    name: str
    version: str
    state: str
    triton_model_path: str
    mlflow_model_uri: str
    flavor: str
    reason: str
    release: NotRequired[str]
    resolved_uri: NotRequired[str | None]
    model_version: NotRequired[str | None]
    model_id: NotRequired[str | None]
    digest: NotRequired[str | None]
    options: NotRequired[dict[str, Any]]
    deployed_at: NotRequired[str | None]
    deployed_by: NotRequired[str | None]
    details: NotRequired[dict[str, Any]]
    format_version: NotRequired[int]
    rolled_back_from: NotRequired[str | None]
    managed_by: NotRequired[str | None]
    replicas: NotRequired[list[ReplicaStatus]]
    rollout: NotRequired[RunningRollout]


class Change(TypedDict):
    """A time at which a release was made live.

    Attributes:
        action: `create`, `update` or `rollback`, or `found` for files that someone else wrote.
        deployed_at: When, in ISO 8601.
        deployed_by: By whom. Changes made with version 1.0 name nobody.
    """

    action: str
    deployed_at: str | None
    deployed_by: str | None


class FailedAttempt(TypedDict):
    """An update, a rollback or a rollout that did not go live.

    Attributes:
        action: `update`, `rollback`, or `rollout` for one that was aborted.
        model_uri: The model that was tried.
        error: Why it failed, without any traceback.
        attempted_at: When it was last tried, in ISO 8601.
        attempted_by: Who last tried it.
        times: How often in a row it failed in this way.
    """

    action: str
    model_uri: str
    error: str
    attempted_at: str
    attempted_by: str
    times: int


class HistoryEntry(Change):
    """A kept release. It also has the keys of `Change`, for the last time that it was made live.

    Attributes:
        release: Its id, which `rollback_deployment` takes.
        live: Whether it is the live release.
        mlflow_model_uri: The model URI as it was given.
        flavor: The flavor that it was deployed as.
        resolved_uri: The model URI with any alias resolved.
        model_version: The version in the model registry.
        model_id: MLflow's id of the logged model.
        digest: The SHA-256 of the model's files.
        options: The options that were set.
        details: What was chosen for the release, such as its backend.
        earlier_changes: The times before that at which it was made live, the latest first.
        failed_attempts: The attempts to replace it that failed, the latest first.
    """

    release: str
    live: bool
    mlflow_model_uri: str
    flavor: str
    resolved_uri: str | None
    model_version: str | None
    model_id: str | None
    digest: str | None
    options: dict[str, Any]
    details: dict[str, Any]
    earlier_changes: list[Change]
    failed_attempts: list[FailedAttempt]
