"""Whether a new replica may take traffic: telling a broken replica from a broken model."""

from __future__ import annotations

from collections.abc import Mapping

from mlflow.exceptions import MlflowException

from ..errors import LoadFailed, NoBackend, without_traceback
from ..runtime.environments import failures
from .loads import Gap


def obstacles(
    gaps: Mapping[str, Gap], deployments: int, served_by_peers: set[str], has_patience: bool
) -> dict[str, str]:
    """Why each deployment keeps the replica out of service."""
    found = {}
    for name, gap in gaps.items():
        is_in_doubt = len(gaps) == deployments or gap.error is None or not _is_the_models_fault(gap.error)
        if name in served_by_peers:
            found[name] = f"Other replicas serve it. {_state(gap)}"
        elif is_in_doubt and has_patience:  # not for ever: only a ready replica can be sent a repair
            found[name] = _state(gap)
    return found


def _state(gap: Gap) -> str:
    return " ".join(without_traceback(gap.error.message).split()) if gap.error else f"Release {gap.release} is loading."


def _is_the_models_fault(error: MlflowException) -> bool:
    """Its code, its files or its requirements, and not the server's backends, tools, disk or network."""
    if isinstance(error, NoBackend) or not isinstance(error, LoadFailed):
        return False
    return not failures.is_of_server(without_traceback(error.message))
