"""The engines that spread a transform's files.

A new engine is a module with a function `score_files`, a row in ENGINES, and a file in tests/engines/ that
imports the suite in contract.py.
"""

from __future__ import annotations

from collections.abc import Callable

from ..errors import InvalidInput, InvalidState
from . import local
from .results import FileResult
from .run import TransformRun
from .storage import File

ScoreFiles = Callable[[TransformRun, list[File]], list[FileResult]]


def _spark() -> ScoreFiles:
    from . import spark

    return spark.score_files


def _flink() -> ScoreFiles:
    from . import flink

    return flink.score_files


ENGINES: dict[str, Callable[[], ScoreFiles]] = {"local": lambda: local.score_files, "spark": _spark, "flink": _flink}
"""Each row is a function, so that an engine's library is imported only when it is needed."""


def load_engine(name: str) -> ScoreFiles:
    if name not in ENGINES:
        raise InvalidInput(f"The engine must be one of {', '.join(ENGINES)}, not {name!r}.")
    try:
        return ENGINES[name]()
    except ImportError as error:
        raise InvalidState(f"This engine needs mlflow-triton[{name}]: {error}") from error
