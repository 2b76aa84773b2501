"""Time zones, which travel as a name in the tz database or as a fixed offset."""

from __future__ import annotations

import re
from typing import Any

from .. import DataError

DATEUTIL = "dateutil/"
# A name becomes a path under the tz database. It can neither start at the root nor climb.
_NAME = re.compile(r"[\w+-][\w+:-]{0,40}(/[\w+-]{1,40}){0,3}", re.ASCII)


def checked(name: Any) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DataError(f"The time zone {str(name)[:80]!r} is not a name in the tz database.")
    return name


def encode(zone: Any) -> str | float:
    """The zone's name, or its offset in seconds if that is all there is to it."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name and not hasattr(zone, "_filename"):  # the zones of dateutil 4 have a key too
        return checked(str(name))
    name = DATEUTIL + getattr(zone, "_filename", "").rpartition("zoneinfo/")[2]
    if _NAME.fullmatch(name):
        return name
    offset = zone.utcoffset(None)
    if offset is None:
        raise DataError(f"The time zone {zone!r} cannot be sent: it has no name and no fixed offset. Use zoneinfo.")
    return float(offset.total_seconds())
