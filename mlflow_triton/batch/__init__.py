"""Scoring data sets, as SageMaker's batch transform does."""

from .api import transform
from .engines import ENGINES
from .results import FileResult, Summary

__all__ = ["ENGINES", "FileResult", "Summary", "transform"]
