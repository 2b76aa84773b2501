"""The option `secrets`: reading the values on the server, and keeping them out of what the server says."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, quote_plus

from .redaction import HIDDEN

MAX_BYTES = 64 << 10
SHORTEST_HIDDEN = 4
"""Hiding a shorter text would garble every message, and show the secret by the gaps."""

_LONG_PATH = re.compile(r"^https?://[^/]+(/.{11,})")
"""urllib3's errors give the path of a URL apart from its host. A short one, such as /mlflow, holds no key."""

_spellings: list[str] = []


class Unreadable(OSError):
    """Its text names the reference, and never the value."""


def read(references: Mapping[str, str]) -> dict[str, str]:
    """The value of each variable. From now on, `hidden` covers them."""
    values = {name: _read(name, reference) for name, reference in references.items()}
    remember(values.values())
    return values


def _read(name: str, reference: str) -> str:
    kind, _, place = reference.partition(":")
    if kind == "env":
        if place not in os.environ:
            raise Unreadable(f"The secret {name} cannot be read: the server has no variable {place}.")
        return os.environb[place.encode()].decode(errors="surrogateescape")
    try:
        with open(place.encode(), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Unreadable(f"The secret {name} cannot be read from {place} on the server: {error.strerror}.") from None
    if len(data) > MAX_BYTES or b"\0" in data:
        raise Unreadable(f"The secret {name} in {place} must be UTF-8 text of at most {MAX_BYTES >> 10} KB.")
    return data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def remember(values: Iterable[str]) -> None:
    """A log is written line by line, and errors quote a value as Python, JSON or a URL spells it."""
    found = set(_spellings)
    for value in values:
        for text in (value, *map(str.strip, value.splitlines()), *_LONG_PATH.findall(value)):
            data = text.encode(errors="surrogateescape")
            found.update([text, repr(text)[1:-1], repr(data)[2:-1], json.dumps(text)[1:-1]])
            found.update([quote(data), quote(data, ""), quote_plus(data)])
    _spellings[:] = sorted((text for text in found if len(text) >= SHORTEST_HIDDEN), key=len, reverse=True)


def hidden(text: str) -> str:
    for spelling in _spellings:
        text = text.replace(spelling, HIDDEN)
    return text
