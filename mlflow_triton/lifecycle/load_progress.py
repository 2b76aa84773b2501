"""Telling the user how far a load has come. The load is one blocking call, so only the server's log can say."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from .. import progress
from ..layouts import model_config
from ..runtime import phases, routing
from ..schema import ModelKind

FIRST_LOAD = "a first load builds the environment, which can take minutes"


def reporting(what: str, log_file: Path | None, config: model_config.ModelConfig) -> AbstractContextManager[None]:
    """Report the load of a config while it runs. `log_file` is the server's log, if we can read it."""
    marks = {key: parameter.string_value for key, parameter in config.parameters.items()}
    # A router bears the kind of its live release, but has no worker.
    has_worker = marks.get(model_config.KIND) == ModelKind.PYFUNC.value and routing.PLAN not in marks
    if not has_worker:  # nothing else has an environment, or writes phases
        return progress.step(what)
    if log_file is None:
        return progress.step(what, lambda: FIRST_LOAD)
    return progress.step(what, LogFollower(log_file, marks[model_config.RELEASE]).phase)


class LogFollower:
    """Reads what the server adds to its log from now on."""

    def __init__(self, log_file: Path, release: str) -> None:
        self._log_file = log_file
        self._release = release
        self._position = log_file.stat().st_size if log_file.exists() else 0
        self._phase = ""

    def phase(self) -> str:
        """The last phase that the release has reached, or "" before its first."""
        with suppress(OSError), self._log_file.open("rb") as file:
            file.seek(self._position)
            added = file.read()
            whole_lines = added[: added.rfind(b"\n") + 1]
            self._position += len(whole_lines)
            for phase in phases.found_in(whole_lines.decode(errors="replace"), self._release):
                self._phase = phase
        return self._phase
