"""What the files of one transform share in one process."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

from ..errors import NotFound
from ..files import readers
from ..session import Session
from ..settings import Settings
from ..text import one_line
from .options import TransformOptions
from .releases import Replicas
from .scoring import ModelHealth
from .storage import STATE_FOLDER, File, open_storage

log = logging.getLogger(__name__)


class TransformRun:
    def __init__(self, options: TransformOptions, settings: Settings | None) -> None:
        self.options = options
        self._session = Session(options.target, settings, avoids_canaries=True)
        self.input = open_storage(options.input, self._session.settings, is_input=True)
        self.output = open_storage(options.output, self._session.settings, is_input=False)
        self.replicas = Replicas(self._session, options.name)
        self.health = ModelHealth()

    def close(self) -> None:
        self._session.close()
        self.input.close()
        self.output.close()

    def opener(self) -> Callable[[], TransformRun]:
        """A function that can be pickled, and opens this run in an engine's task."""
        portable = self.options.model_copy(update={"target": self._session.portable_target()})
        return functools.partial(TransformRun, portable, self._session.settings)

    def input_files(self) -> list[File]:
        """The files to score. Each one of an unknown format gets a warning."""
        found = self.input.files()
        files = []
        left_out = []
        for file in found:
            is_hidden = any(part.startswith((".", "~$", "_SUCCESS")) for part in file.path.split("/"))
            if self._is_written_by_us(file) or (is_hidden and len(found) > 1):
                continue
            if self.options.input_format(file.path):
                files.append(file)
            else:
                left_out.append(one_line(f"Leaving out {file.path}: {readers.why_unknown(file.path)}"))
        if not files:
            raise NotFound(" ".join([f"There is nothing to score at {self.options.input}.", *left_out[:3]]))
        for message in left_out:
            log.warning("%s", message)
        return files

    def _is_written_by_us(self, file: File) -> bool:
        if STATE_FOLDER in file.path.split("/"):
            return True
        is_in_output = self.input.address(file.path).startswith(f"{self.output.address()}/")
        output_is_nested = self.output.address().startswith(f"{self.input.address()}/")
        return is_in_output and (output_is_nested or file.path.endswith((".out", ".rejects")))
