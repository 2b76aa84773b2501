"""Matrices on which another way of calling a model is compared with the model itself."""

from __future__ import annotations

import numpy as np

from . import example
from .scoring import Scorer

MAX_CELLS = 200_000


def matrices(score: Scorer, path: str, count: int) -> list[np.ndarray]:
    """The first is like the model's example. The others have few rows, other sizes of number, and gaps."""
    assert score.numbers is not None
    random = np.random.default_rng(0)
    width = len(score.numbers.dtypes)
    shape = (max(min(count, MAX_CELLS // width), 2), width)
    given = _example(score, path)
    if given is None:
        given = random.standard_normal(shape)
    drawn = np.take_along_axis(given, random.integers(len(given), size=shape), axis=0)
    spread = given.std(axis=0)
    nearby = drawn + np.where(spread > 0, spread, np.abs(given[0]) / 2 + 1) * random.standard_normal(shape)
    # Real numbers have few digits, so they land exactly on the splits that they made in training.
    nearby = np.choose(random.integers(3, size=shape), [drawn, nearby, nearby.round(1)])
    scaled = nearby * random.choice([1, 1, 0, -1, 1e-3, 1e3], shape)
    is_special = random.random(shape) < 0.2
    special = [np.where(is_special, value, nearby) for value in (np.nan, np.inf)]
    return [score.numbers.nearest(each) for each in (nearby, nearby[:1], nearby[-2:], scaled, *special)]


def _example(score: Scorer, path: str) -> np.ndarray | None:
    try:
        matrix = score.prepare(example.load(score.model, path)[0])
    except Exception:  # the check of the example has said so
        return None
    return None if matrix is None or not len(matrix) else np.nan_to_num(matrix.astype(float), posinf=0, neginf=0)
