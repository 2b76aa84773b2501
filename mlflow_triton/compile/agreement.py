"""Whether a compiled model's answers are the original's. The converter and the client judge alike."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Reference(NamedTuple):
    """Some rows, and what the original model answers."""

    data: Any
    expected: np.ndarray
    slack: np.ndarray
    """How far each answer may be off. A label that is not the expected one is infinitely far off."""


def gaps(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """How far each value is from the expected one."""
    if expected.dtype.kind != "f":
        return np.where(got == expected, 0, np.inf)
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        apart = np.abs(got.astype(float) - expected)
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def wrong_rows(got: np.ndarray, reference: Reference) -> np.ndarray:
    if got.shape != reference.expected.shape:
        return np.arange(len(reference.expected))
    wrong = gaps(got, reference.expected) > reference.slack
    return np.flatnonzero(wrong.reshape(len(wrong), -1).any(axis=1))


def difference(answer: Any, reference: Reference) -> str | None:
    """How the answer differs from the reference, if it does."""
    got = np.asarray(answer)
    expected = reference.expected
    if got.shape != expected.shape:
        return f"The converted model gives the shape {got.shape}, and the original {expected.shape}."
    apart = gaps(got, expected)
    wrong = apart > reference.slack
    if not wrong.any():
        return None
    position = np.unravel_index(wrong.argmax(), wrong.shape)
    largest = f" The largest difference is {apart.max():.3g}." if np.isfinite(apart.max()) else ""
    return (
        f"The answers differ in {wrong.sum():,} of {wrong.size:,} values. Row {position[0]} gets {got[position]} "
        f"instead of {expected[position]}.{largest}"
    )
