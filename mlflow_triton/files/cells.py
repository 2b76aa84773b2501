"""One cell of text as the type that the model takes. A cell that could mean two things is refused."""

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

_MISSING_WORDS = {"na", "n/a", "n.a.", "nan", "null", "none", "nil", "nat", "<na>", "#n/a"}
MISSING = _MISSING_WORDS | {"", "-", "--", "–", "—", "?", "\\n"}
TEXT_TYPES = {"text", "json", "binary"}
NEVER_MISSING = ("int", "uint", "bool")
"""The types that start with these have no missing value."""
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "on", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "off", "falsch", "faux"), False),
}
_NUMBER = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,4})?|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}(?P<mark>[,. '’\u00a0\u202f])[0-9]{3}(?:(?P=mark)[0-9]{3})*)([.,][0-9]+)?")
_TEXT_DTYPE = pd.Series(["text"]).dtype  # it depends on the version of pandas
_DTYPES = {"datetime": "datetime64[ns]", "binary": object, "json": object}


@dataclass(frozen=True)
class Style:
    """How a file writes its numbers and dates."""

    decimal_comma: bool = False
    has_thousands_marks: bool = False
    """Whether a number such as 1,234.5 has shown what the mark in 1,234 means."""
    date_format: str | None = None
    date_order: dates.Order | None = None


def is_missing(text: str) -> bool:
    return text.strip().lower() in MISSING


def is_true_or_false(text: str) -> bool:
    return text.strip().lower() in ("true", "false")


def number_text(text: str, style: Style) -> str:
    """Rewrite a number as Python writes it, or raise ValueError."""
    text = text.strip().replace("−", "-")
    if grouped := _GROUPED.fullmatch(text):
        whole, mark, fraction = grouped.groups("")
        is_lone = mark in ",." and whole.count(mark) == 1 and not fraction
        is_decimal = is_lone and mark == ("," if style.decimal_comma else ".")
        if is_lone and not is_decimal and not style.has_thousands_marks:
            raise ValueError("it could have a decimal mark or a thousands mark")
        if not is_decimal and not (fraction or " ").startswith(mark):  # "1 234" may be two numbers
            text = whole.replace(mark, "") + fraction
    text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text):
        raise ValueError("it is not a number")
    return text


def read(text: str, cell_type: str, style: Style, column: object) -> Any:
    """Return the cell's value, or raise ValueError with the reason."""
    if cell_type == "text":
        return text or None
    if cell_type == "binary":
        return base64.b64decode(text, validate=True)
    if is_missing(text):
        if cell_type.startswith(NEVER_MISSING):
            raise ValueError("the model takes no missing value there")
        return None
    if cell_type == "json":
        return json.loads(text)
    if cell_type == "datetime":
        return dates.read(text, column, style.date_format, style.date_order)
    if cell_type == "bool":
        if text.strip().lower() not in _BOOLEANS:
            raise ValueError("it is neither true nor false")
        return _BOOLEANS[text.strip().lower()]
    number = decimal.Decimal(number_text(text, style))
    if cell_type.startswith("float"):
        if number.is_finite() and abs(float(number)) > float(np.finfo(cell_type).max):
            raise ValueError(f"it is too large for {cell_type}")
        return float(number)
    if not np.iinfo(cell_type).min <= number <= np.iinfo(cell_type).max or number != int(number):
        raise ValueError(f"it is not a whole number that fits {cell_type}")
    return int(number)


def to_series(values: Sequence[Any], cell_type: str) -> pd.Series:
    """Make a column of values that `read` gave."""
    if cell_type == "text":
        return pd.Series(np.array([np.nan if value is None else value for value in values], object), dtype=_TEXT_DTYPE)
    return pd.Series(values, dtype=_DTYPES.get(cell_type, cell_type))


def guess_type(texts: Sequence[str], style: Style) -> str:
    """Choose the type of a column for a model without a signature."""
    given = [text for text in texts if not is_missing(text)]
    is_full = 0 < len(given) == len(texts)
    if is_full and all(map(is_true_or_false, given)):
        return "bool"
    try:
        numbers = [number_text(text, style) for text in given]
    except ValueError:
        return "text"
    if any(re.match(r"0[0-9]", number) for number in numbers):  # a code, such as 007
        return "text"
    return "int64" if is_full and all(number.lstrip("+-").isdigit() for number in numbers) else "float64"
