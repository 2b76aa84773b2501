"""Inputs on which another way of calling a model is compared with the model itself."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ..codec.frames import TEXT_DTYPE
from . import example
from .numbers import Numbers
from .scoring import Scorer

MAX_CELLS = 200_000


def matrices(score: Scorer, path: str, count: int) -> list[np.ndarray]:
    """The first is like the model's example. The others have few rows, other sizes of number, and gaps."""
    assert score.numbers is not None
    return _varied(score.numbers, _example(score, path), count)


def frames(score: Scorer, path: str, count: int, categories: dict[Any, list[Any]]) -> list[pd.DataFrame]:
    """The same for a signature of numbers and text. Text is the example's, a known category, unseen or missing."""
    random = np.random.default_rng(0)
    given = _example(score, path)
    given = None if given is None else score.data_of(given)
    ports = [port for port in score.ports if port["kind"] != "string"]
    labels = [port["name"] for port in ports]
    numbers = Numbers([np.dtype(port["dtype"]) for port in ports], labels)
    varied = _varied(numbers, None if given is None else given[labels].to_numpy(float), count)

    def frame(matrix: np.ndarray, odd: list[Any]) -> pd.DataFrame:
        columns = dict(numbers.data(matrix).items())
        for port in score.ports:
            label = port["name"]
            known = categories.get(label, [])
            if port["kind"] == "string":
                texts = known or (["some words"] if given is None else given[label].tolist())
                picked = random.choice(np.array(texts, object), len(matrix))
                picked[: len(odd)] = odd
                columns[label] = pd.Series(picked, dtype=TEXT_DTYPE)
            elif known:
                columns[label] = random.choice(known, len(matrix)).astype(port["dtype"])
        return pd.DataFrame({port["name"]: columns[port["name"]] for port in score.ports})

    odd_texts: list[list[Any]] = [["unseen text"], [""], [None], [np.nan]]
    return [frame(matrix, []) for matrix in varied] + [frame(varied[0], odd) for odd in odd_texts]


def _varied(numbers: Numbers, given: np.ndarray | None, count: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    width = len(numbers.dtypes)
    shape = (max(min(count, MAX_CELLS // max(width, 1)), 2), width)
    given = random.standard_normal(shape) if given is None else np.nan_to_num(given.astype(float), posinf=0, neginf=0)
    drawn = np.take_along_axis(given, random.integers(len(given), size=shape), axis=0)
    spread = given.std(axis=0)
    nearby = drawn + np.where(spread > 0, spread, np.abs(given[0]) / 2 + 1) * random.standard_normal(shape)
    # Real numbers have few digits, so they land exactly on the splits that they made in training.
    nearby = np.choose(random.integers(3, size=shape), [drawn, nearby, nearby.round(1)])
    scaled = nearby * random.choice([1, 1, 0, -1, 1e-3, 1e3], shape)
    is_special = random.random(shape) < 0.2
    special = [np.where(is_special, value, nearby) for value in (np.nan, np.inf)]
    return [numbers.nearest(each) for each in (nearby, nearby[:1], nearby[-2:], scaled, *special)]


def _example(score: Scorer, path: str) -> Any:
    """The input example as `score.prepare` gives it, or None."""
    try:
        prepared = score.prepare(example.load(score.model, path)[0])
    except Exception:  # the check of the example has said so
        return None
    return None if prepared is None or not len(prepared) else prepared
