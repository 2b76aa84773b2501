"""The encoding of values that are neither JSON, NumPy nor pandas."""

from __future__ import annotations

import dataclasses
import datetime as dt
import decimal
import enum
import functools
import sys
import uuid
import zoneinfo
from typing import Any, Callable

from . import BadInput

Codec = Callable[[Any], Any]

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_TEXTS: dict[str, tuple[type, Codec]] = {
    "date": (dt.date, dt.date.fromisoformat),
    "time": (dt.time, dt.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
    "complex": (complex, complex),
}
TAGS = {*_COLLECTIONS, *_TEXTS, "datetime", "timedelta", "enum", "pydantic", "dataclass", "sparse", "torch"}


def encode(value: Any, inner: Codec) -> Any:
    kind = type(value)
    named = {"module": kind.__module__, "class": kind.__qualname__}
    if isinstance(value, enum.Enum):
        return {"$": "enum", **named, "value": inner(value.value)}
    if isinstance(value, dt.datetime):
        return {"$": "datetime", "value": value.isoformat(), "zone": getattr(value.tzinfo, "key", None)}
    if isinstance(value, dt.timedelta):
        return {"$": "timedelta", "value": [value.days, value.seconds, value.microseconds]}
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {"$": tag, "values": inner([*value])}  # type: ignore[misc]
    for tag, (text_type, _) in _TEXTS.items():
        if isinstance(value, text_type):
            return {"$": tag, "value": str(value)}
    for plain in (str, int, float):
        if isinstance(value, plain):
            return plain(value)
    if hasattr(kind, "model_fields"):
        return {"$": "pydantic", **named, "fields": inner(dict(value))}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"$": "dataclass", **named, "fields": inner(fields)}
    if kind.__module__.startswith("scipy.sparse"):
        rows = value.tocsr()
        parts = inner([rows.data, rows.indices, rows.indptr])
        return {"$": "sparse", "class": kind.__name__, "csr": parts, "shape": rows.shape}
    if kind.__module__ == "torch" and hasattr(value, "detach"):
        return {"$": "torch", "array": inner(value.detach().cpu().numpy())}
    raise BadInput(
        f"A {kind.__module__}.{kind.__qualname__} cannot be sent. Use NumPy, pandas, pydantic or plain Python values."
    )


def decode(node: dict[str, Any], inner: Codec) -> Any:
    tag = node["$"]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](inner(node["values"]))
    if tag in _TEXTS:
        return _TEXTS[tag][1](node["value"])
    if tag == "datetime":
        moment = dt.datetime.fromisoformat(node["value"])
        return moment.astimezone(zoneinfo.ZoneInfo(node["zone"])) if node.get("zone") else moment
    if tag == "timedelta":
        return dt.timedelta(*node["value"])
    if tag == "sparse":
        return _sparse(node, inner)
    if tag == "torch":
        array = inner(node["array"])
        return sys.modules["torch"].from_numpy(array) if "torch" in sys.modules else array
    known = _imported_class(node)
    if tag == "enum":
        value = inner(node["value"])
        return known(value) if known and issubclass(known, enum.Enum) else value
    fields = inner(node["fields"])
    if tag == "pydantic":
        if not hasattr(known, "model_construct"):
            known = _stand_in(node["class"].rpartition(".")[2])
        return known.model_construct(**fields)
    if not dataclasses.is_dataclass(known):
        return fields
    # No constructor runs: a message must not be able to call code.
    instance = object.__new__(known)  # type: ignore[arg-type]
    for field in dataclasses.fields(instance):
        object.__setattr__(instance, field.name, fields[field.name])
    return instance


def _imported_class(node: dict[str, Any]) -> Any:
    """The named class if this process has already imported it. A message never causes an import."""
    found: Any = sys.modules.get(node["module"])
    for part in node["class"].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


@functools.lru_cache(maxsize=256)
def _stand_in(name: str) -> Any:
    import pydantic

    return pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="allow"))


def _sparse(node: dict[str, Any], inner: Codec) -> Any:
    import scipy.sparse

    if node["class"].partition("_")[2] not in ("matrix", "array"):
        raise BadInput(f"{node['class']!r} is not a sparse matrix class.")
    rows = scipy.sparse.csr_matrix(tuple(inner(node["csr"])), shape=tuple(node["shape"]))
    rows.check_format()
    return getattr(scipy.sparse, node["class"])(rows)
