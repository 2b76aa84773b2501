"""What the client and the converter tell each other, through the files of one folder."""

from __future__ import annotations

from typing import Any, TypedDict

from ..runtime.recipes import Recipe
from ..runtime.worker.tensors import Port

TASK = "task"
MODEL = "model.onnx"
REPORT = "report"
REFUSAL = "refusal.txt"
NO_ROWS = "It has no input example to compare the answers on. Name a file with compile_data=PATH."


class Task(TypedDict):
    model: str
    """The folder of the MLflow model."""
    flavor: str
    predict_fn: str
    inputs: list[Port]
    data: Any
    """The rows to compare on, or None for the input example."""
    tolerance: float


class Report(TypedDict):
    recipe: Recipe
    max_difference: float
    rows_compared: int
    rows_generated: int
    references: list[list[Any]]
    """The fields of each agreement.Reference that the server must meet."""


class Refused(Exception):
    """Why a model cannot be compiled, in words for its user."""
