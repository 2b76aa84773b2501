"""What users are told about a rollout."""

from typing import Literal

from typing_extensions import TypedDict


class Figures(TypedDict):
    """What all replicas have seen during one stage of a rollout. A figure that has no data is None.

    Attributes:
        requests: The requests on which the candidate is judged. Those that both releases refused are left out.
        errors: Those of them that failed or hung on the candidate, and not on the live release.
        error_rate: Their share.
        last_error: The latest error among them, or else the latest hang, or an empty string.
        median_seconds: The time that the candidate took for an answer.
        p95_seconds: Its 95th percentile.
        live_requests: The requests that the live release has run.
        live_errors: Those of them that it refused or failed on.
        live_median_seconds: The time that the live release took for an answer.
        live_p95_seconds: Its 95th percentile.
        slowdown: The candidate's 95th percentile over the live release's.
        rows_compared: The rows that both releases have answered.
        rows_differing: Those of them whose answers differ beyond `tolerance`.
        disagreement: Their share.
        refused_by_both: The requests that both releases refused or failed on.
        dropped: The copies that were not scored, because too many were waiting.
        untranslatable: The requests that a candidate of another kind has no tensors for.
    """

    requests: int
    errors: int
    error_rate: float | None
    last_error: str
    median_seconds: float | None
    p95_seconds: float | None
    live_requests: int
    live_errors: int
    live_median_seconds: float | None
    live_p95_seconds: float | None
    slowdown: float | None
    rows_compared: int
    rows_differing: int
    disagreement: float | None
    refused_by_both: int
    dropped: int
    untranslatable: int


class RolloutStatus(TypedDict):
    """A deployment's running rollout, or else its latest one.

    Attributes:
        name: The deployment.
        state: `running`, `promoted` or `aborted`, or `none` if it has had no rollout.
        stage: `shadow` or a percentage. After the end, it is the last stage that was reached.
        stages: All the stages.
        live: The id of the release that is live now. After a promotion, that is the candidate.
        candidate: The id of the candidate release.
        candidate_uri: Its model, with any alias resolved.
        baseline: The id of the release that the candidate is compared with.
        baseline_uri: Its model, if that release is still kept.
        reason: What the stage waits for or has shown, or why the rollout has ended.
        figures: The evidence of that stage.
        gates: The limits that apply, by the names of their options.
        ended_at: When it was promoted or aborted, in ISO 8601.
        run_id: The MLflow run that holds the verdict, once there is one.
    """

    name: str
    state: Literal["none", "running", "promoted", "aborted"]
    stage: Literal["shadow"] | int | None
    stages: list[Literal["shadow"] | int]
    live: str
    candidate: str | None
    candidate_uri: str | None
    baseline: str | None
    baseline_uri: str | None
    reason: str
    figures: Figures
    gates: dict[str, float | None]
    ended_at: str | None
    run_id: str | None
