"""One cell of text as the type that the model takes. What could mean two things is refused."""

from __future__ import annotations

import base64
import decimal
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from . import dates

MISSING = (
    "",
    "na",
    "n/a",
    "n.a.",
    "nan",
    "null",
    "none",
    "nil",
    "nat",
    "<na>",
    "#n/a",
    "-",
    "--",
    "–",
    "—",
    "?",
    "\\n",
)
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "on", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "off", "falsch", "faux"), False),
}
_NUMBER = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,4})?|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}(?P<mark>[,. '’\u00a0\u202f])[0-9]{3}(?:(?P=mark)[0-9]{3})*)([.,][0-9]+)?")


@dataclass(frozen=True)
class Style:
    decimal_comma: bool = False
    date_format: str | None = None
    date_order: dates.Order | None = None


def is_missing(text: str) -> bool:
    return text.strip().lower() in MISSING


def number_text(text: str, decimal_comma: bool) -> str:
    """A number as Python writes it."""
    text, own = text.strip().replace("−", "-"), "," if decimal_comma else "."
    grouped = _GROUPED.fullmatch(text)
    if grouped and (grouped[3] or " ")[0] != grouped["mark"]:
        mark, alone = grouped["mark"], not grouped[3] and grouped[1].count(grouped["mark"]) == 1
        if alone and mark in ",." and mark != own:
            raise ValueError("it could have a decimal mark or a thousands mark")
        if not (alone and mark == own):
            text = grouped[1].replace(mark, "") + (grouped[3] or "")
    text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text):
        raise ValueError("it is not a number")
    return text


def read(text: str, kind: str, style: Style, column: object = None) -> Any:
    """Raises ValueError with the reason."""
    if kind == "text":
        return text or None
    if kind == "binary":
        return base64.b64decode(text, validate=True)
    if is_missing(text):
        if kind.startswith(("int", "uint", "bool")):
            raise ValueError("the model takes no missing value there")
        return None
    if kind == "json":
        return json.loads(text)
    if kind == "datetime":
        return dates.read(text, column, style.date_format, style.date_order)
    if kind == "bool":
        if text.strip().lower() not in _BOOLEANS:
            raise ValueError("it is neither true nor false")
        return _BOOLEANS[text.strip().lower()]
    number = decimal.Decimal(number_text(text, style.decimal_comma))
    if kind.startswith("float"):
        if number.is_finite() and abs(float(number)) > float(np.finfo(kind).max):
            raise ValueError(f"it is too large for {kind}")
        return float(number)
    if not np.iinfo(kind).min <= number <= np.iinfo(kind).max or number != int(number):
        raise ValueError(f"it is not a whole number that fits {kind}")
    return int(number)


def column(values: Sequence[Any], kind: str) -> pd.Series:
    """Values from `read` as a column."""
    if kind == "text":
        return pd.Series(np.array([np.nan if value is None else value for value in values], object), dtype=_TEXT)
    return pd.Series(values, dtype={"datetime": "datetime64[ns]", "binary": object, "json": object}.get(kind, kind))


_TEXT = pd.Series(["text"]).dtype


def guess(texts: Sequence[str], style: Style) -> str:
    """A type for a column of a model without a signature."""
    given = [text for text in texts if not is_missing(text)]
    if given and len(given) == len(texts) and {text.strip().lower() for text in given} <= {"true", "false"}:
        return "bool"
    try:
        numbers = [number_text(text, style.decimal_comma) for text in given]
    except ValueError:
        return "text"
    if any(re.match(r"0[0-9]", number) for number in numbers):
        return "text"
    return (
        "int64"
        if given and len(given) == len(texts) and all(each.lstrip("+-").isdigit() for each in numbers)
        else "float64"
    )
