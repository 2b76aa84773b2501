"""Dates as people write them. Whether the day or the month is first is read from the whole column."""

from __future__ import annotations

import calendar
import contextlib
import datetime as dt
import re
import threading
from collections.abc import Callable

import pandas as pd

from ..runtime import DataError

_DAY_OR_MONTH_FIRST = re.compile(r"([0-9]{1,2})([/.-])([0-9]{1,2})\2([0-9]{2,4})\b(.*)")
_YEAR_FIRST = re.compile(r"[0-9]{4}([/.-])[0-9]{1,2}\1[0-9]{1,2}\b.*|[0-9]{8}(T.*)?")
_MONTH_BY_NAME = re.compile(r"(?=.*[A-Za-z]{3})(?=.*\b[0-9]{4}\b)(?=.*\b[0-9]{1,2}(?:st|nd|rd|th)?\b).*")
_TIME_MARK = re.compile(r"(?<=^.{10})T")  # as in 2024-01-31T12:00
_NAMED_OFFSET = re.compile(r" ?(?:GMT|UTC) ?([+-])([0-9]{1,2}):?([0-9]{2})?( \([^()]*\))?$", re.IGNORECASE)

Order = Callable[[object, re.Match[str]], bool | None]
"""Whether the day is first in a column, asked with one of its dates. None if the column does not show it."""


class MixedOrder(DataError):
    """The fault of a whole column, so no record can be skipped for it."""


class FileOrder:
    """An `Order` that goes through the file once, when it is first asked."""

    def __init__(self, read_file: Callable[[Order], None]) -> None:
        self._read_file = read_file
        self._lock = threading.Lock()
        self._has_read = False
        self._proofs: dict[object, dict[bool, str]] = {}

    def __call__(self, column: object, date: re.Match[str]) -> bool | None:
        with self._lock:
            if not self._has_read:
                with contextlib.suppress(DataError):  # the main pass over the file will report it
                    self._read_file(self._note)
                self._has_read = True
        proofs = self._proofs.get(column, {})
        if len(proofs) > 1:
            raise MixedOrder(
                f"The column {column!r} has the day first in {proofs[True]!r} and the month first in "
                f"{proofs[False]!r}. Write its dates as YYYY-MM-DD, or give --date-format."
            )
        return next(iter(proofs), None)

    def _note(self, column: object, date: re.Match[str]) -> None:
        first, second = int(date[1]), int(date[3])
        month, day = sorted([first, second])
        if 1 <= month <= 12 < day <= calendar.monthrange(2000, month)[1]:
            self._proofs.setdefault(column, {}).setdefault(first > 12, date[0][:80])


def _plain_offset(found: re.Match[str]) -> str:
    """pandas would read GMT+2 as POSIX does, two hours west. JavaScript and people mean east."""
    return f" {found[1]}{int(found[2]):02}:{found[3] or '00'}"


def read(text: str, column: object, date_format: str | None, order: Order | None) -> pd.Timestamp:
    """Return the moment in UTC without a zone, or raise ValueError with the reason."""
    text = text.strip() if date_format else _NAMED_OFFSET.sub(_plain_offset, text.strip())
    if date_format:
        if "%M" in date_format and not re.search("%[HI]", date_format):
            raise ValueError("in --date-format, %M is the minute; the month is %m")
        moment = pd.Timestamp(dt.datetime.strptime(text, date_format))
    elif found := _DAY_OR_MONTH_FIRST.fullmatch(text):
        first, second = int(found[1]), int(found[3])
        day_first = order(column, found) if order and len(found[4]) == 4 else None
        if len(found[4]) < 4 or (day_first is None and first != second and max(first, second) <= 12):
            raise ValueError("the date is ambiguous; write it as YYYY-MM-DD, or give --date-format")
        day, month = (first, second) if day_first or first > 12 else (second, first)
        if month > 12:
            raise ValueError("its month is above 12")
        moment = pd.Timestamp(f"{found[4]}-{month}-{day}{found[5]}")
    elif found := _YEAR_FIRST.fullmatch(_TIME_MARK.sub(" ", text)):
        if found[1] and int(text.split(found[1])[1]) > 12:
            raise ValueError("its month is above 12")
        moment = pd.Timestamp(text)
    elif _MONTH_BY_NAME.fullmatch(text):
        moment = pd.Timestamp(text)
    else:
        raise ValueError("it is not a date; write it as YYYY-MM-DD, or give --date-format")
    return (moment.tz_convert(None) if moment.tzinfo else moment).as_unit("ns")
