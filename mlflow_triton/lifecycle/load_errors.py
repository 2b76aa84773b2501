"""Why a load failed. A model's own words are part of Triton's reason, so only the start of the reason counts."""

from __future__ import annotations

import re

from ..errors import CannotBatch, InvalidState, LoadFailed, NoBackend, TritonError
from ..layouts import model_config
from ..record import shown_name
from ..runtime import CANNOT_BATCH
from ..transports.protocol import ControlTransport
from .target import Target

# The index gives a version's state alone; a load call wraps it.
_STATE = re.compile(r"(load failed for model '[^']*': version \d+ is at \w+ state: )?[A-Za-z ]+: ")
_NOT_POLLED = re.compile(r"failed to load '[^']*', failed to poll from model repository")
_NO_SUCH_GPU = re.compile(
    r"instance group \S+ of model \S+ (has kind KIND_GPU but no|specifies invalid or unsupported gpu)"
)


def was_not_polled(reason: str) -> bool:
    """Triton says this of a bad config and of a missing folder alike."""
    return _NOT_POLLED.match(reason) is not None


def unseen(target: Target, replica: ControlTransport) -> InvalidState:
    return InvalidState(
        f"Triton at {replica.address} does not see the repository {target.repository.location()}. "
        "TRITON_MODEL_REPO must be the folder or bucket behind the server's --model-repository."
    )


def failure(
    target: Target, replica: ControlTransport, config: model_config.ModelConfig, reason: str, logged: int
) -> TritonError:
    """`logged` is the size of the server's log before the load."""
    state = _STATE.match(reason)
    cause = reason[state.end() :] if state else ""
    if cause.startswith(("unable to find backend library", "unable to find 'libtriton")):
        return NoBackend(
            f"Triton at {replica.address} has no {model_config.backend(config)!r} backend, which "
            f"{shown_name(config.name)} needs. Use a server that has it. Triton said: {reason}"
        )
    cause = cause.removeprefix("TritonModelException: ")
    if was_not_polled(reason):
        logged_cause = _logged_cause(target, config.name, logged)
        reason += f": {logged_cause}" if logged_cause else ". Triton refused its config; the server's log says why."
    elif _NO_SUCH_GPU.match(cause):
        reason = cause.rstrip(";. \n") + ".\nSet device=cpu, or give gpus that the server has."
    elif state and state[1]:  # Triton's wrapping tells users nothing
        reason = cause
    kind = CannotBatch if cause.startswith(CANNOT_BATCH) else LoadFailed
    return kind(f"Triton at {replica.address} could not load {shown_name(config.name)}: {reason}")


def _logged_cause(target: Target, name: str, start: int) -> str | None:
    if target.log_file is None:
        return None
    with target.log_file.open("rb") as file:
        file.seek(start)
        text = file.read().decode(errors="replace")
    causes = re.findall(rf"Poll failed for model directory '{re.escape(name)}': (.*)", text)
    return causes[-1] if causes else None
