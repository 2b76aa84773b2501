"""What a pass reports about one deployment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..runtime.routing import SHADOW, Stage, describe


@dataclass
class Result:
    """What a pass of sync found and did for one deployment. `str()` gives it as a sentence.

    Attributes:
        name: The deployment.
        action: What was done, or in a dry run would be done: `none`, `create`, `update`, `reload` or `delete`. It is
            `hold` if the deployment was rolled back by hand, and is left so. It is `rollout` while a rollout is
            running, and `abort` while the file still names the candidate of an aborted one.
        in_step: Whether the deployment now matches the file.
        model: The model's URI, with any alias resolved.
        error: Why the deployment is not in step, if something failed.
        stage: The stage that a running rollout is at.
    """

    name: str
    action: Literal["none", "create", "update", "reload", "delete", "hold", "rollout", "abort"]
    in_step: bool
    model: str | None = None
    error: str | None = None
    stage: Stage | None = None

    @property
    def changed(self) -> bool:
        """Whether the pass changed the deployment."""
        return self.in_step and self.action != "none"

    def __str__(self) -> str:
        if self.error and self.action == "none":
            return f"{self.name}: not in step: {self.error}"
        if self.action == "abort":
            return f"{self.name}: the rollout of {self.model} was aborted, and is not tried again: {self.error}"
        if self.error:
            return f"{self.name}: {self.action} failed: {self.error}"
        if self.action == "hold":
            return f"{self.name}: rolled back by hand, and held there until its model is no longer {self.model}"
        if self.action == "rollout":
            return f"{self.name}: rolling out {self.model}, at {describe(self.stage or SHADOW)}"
        if self.action == "none":
            return f"{self.name}: in step at {self.model}"
        return f"{self.name}: {self.action} {self.model}"
