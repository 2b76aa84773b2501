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
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from .. import DataError
from . import classes, limits, pydantic_objects, sparse, subclasses, zones

if TYPE_CHECKING:
    from .messages import Decoder, Encoder

MAX_DECIMAL_DIGITS = 6200  # a 128-bit decimal reaches 6,176


def _decimal(text: str) -> decimal.Decimal:
    number = decimal.Decimal(text)
    if len(text) > MAX_DECIMAL_DIGITS or abs(number.adjusted()) > MAX_DECIMAL_DIGITS:
        raise DataError(f"A decimal may have {MAX_DECIMAL_DIGITS:,} digits, the zeros of its exponent included.")
    return number


_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_TEXTS: dict[str, Callable[[str], Any]] = {
    "date": dt.date.fromisoformat,
    "decimal": _decimal,
    "uuid": uuid.UUID,
    "complex": complex,
}
_TEXT_TAGS = {dt.date: "date", decimal.Decimal: "decimal", uuid.UUID: "uuid", complex: "complex"}
TAGS = {*_COLLECTIONS, *_TEXTS, "datetime", "time", "timedelta", "enum", "pydantic", "dataclass", "sparse", "torch"}


def encode(value: Any, encoder: Encoder) -> Any:
    """Types are matched exactly, since a subclass may hold more."""
    kind = type(value)
    if kind in _COLLECTIONS.values():
        return {"$": kind.__name__, "values": encoder([*value])}
    if kind in _TEXT_TAGS:
        return {"$": _TEXT_TAGS[kind], "value": str(value)}
    if kind in (dt.datetime, dt.time):
        return _encode_time(value)
    if kind is dt.timedelta:
        return {"$": "timedelta", "value": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, enum.Enum):
        return {"$": "enum", **classes.name_of(kind), "value": encoder(value.value)}
    if pydantic_objects.is_model(value):
        return pydantic_objects.encode(value, encoder)
    if kind.__module__.startswith("scipy.sparse") and hasattr(value, "tocsr"):
        return sparse.encode(value, encoder)
    if kind.__module__ == "torch" and hasattr(value, "detach"):
        return _encode_tensor(value, encoder)
    base = subclasses.base_of(value)
    if base is not None and not isinstance(value, (np.generic, np.ma.MaskedArray)):
        return subclasses.encode(value, base, encoder)
    if dataclasses.is_dataclass(kind):
        return _encode_dataclass(value, encoder)
    raise DataError(
        f"A {kind.__module__}.{kind.__qualname__} cannot be sent. Use NumPy, pandas, pydantic or plain Python values."
    )


def _encode_time(value: Any) -> dict[str, Any]:
    zone = None if value.tzinfo is None else zones.encode(value.tzinfo)
    name = zone.removeprefix(zones.DATEUTIL) if isinstance(zone, str) else None  # an offset is in the text
    node = {"$": type(value).__name__, "value": value.isoformat(), "zone": name}
    return {**node, "fold": 1} if value.fold else node


def _encode_tensor(tensor: Any, encoder: Encoder) -> dict[str, Any]:
    extras = [name for name in vars(tensor) if not name.startswith("_")]
    if extras or any(getattr(tensor, "names", ())):
        raise DataError("A torch tensor cannot be sent with attributes or with names for its dimensions.")
    try:
        array = tensor.detach().cpu().resolve_conj().resolve_neg().numpy()
    except (TypeError, RuntimeError) as error:
        raise DataError(f"A torch tensor cannot be sent unless NumPy can hold it: {error}") from error
    return {"$": "torch", "array": encoder(array)}


def _encode_dataclass(value: Any, encoder: Encoder) -> dict[str, Any]:
    node = {"$": "dataclass", **classes.name_of(type(value))}
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    state = {name: item for name, item in classes.attributes(value).items() if name not in fields}
    declared = getattr(type(value), "__pydantic_fields__", {})
    if encoder.result and any(field.exclude for field in declared.values()):
        encoder.classless += 1
        return {**node, "module": "", "fields": encoder(value.__pydantic_serializer__.to_python(value))}
    return {**node, "fields": encoder(fields), **({"state": encoder(state)} if state else {})}


def decode(node: dict[str, Any], decoder: Decoder) -> Any:
    tag = node["$"]
    if tag in _COLLECTIONS:
        values = decoder.expect(node["values"], list)
        if tag != "tuple":
            limits.check_keys(values)
        return _COLLECTIONS[tag](values)
    if tag in _TEXTS:
        return _TEXTS[tag](str(node["value"]))
    if tag in ("datetime", "time"):
        return _decode_time(node)
    if tag == "timedelta":
        return dt.timedelta(*node["value"])
    if tag == "sparse":
        return sparse.decode(node, decoder)
    if tag == "torch":
        array = decoder.expect(node["array"], np.ndarray)
        return sys.modules["torch"].from_numpy(array) if "torch" in sys.modules else array
    if tag == "enum":
        return _member(classes.imported(node), decoder(node["value"]))
    return pydantic_objects.decode(node, decoder) if tag == "pydantic" else _dataclass(node, decoder)


def _decode_time(node: dict[str, Any]) -> Any:
    kind: Any = dt.datetime if node["$"] == "datetime" else dt.time
    moment = kind.fromisoformat(node["value"]).replace(fold=node.get("fold", 0))
    if not node.get("zone"):
        return moment
    zone = zoneinfo.ZoneInfo(zones.checked(node["zone"]))
    wall_clock = moment.replace(tzinfo=zone)  # converting would move a time that the clocks skip
    if kind is dt.time or moment.tzinfo is None or wall_clock.utcoffset() == moment.utcoffset():
        return wall_clock
    return moment.astimezone(zone)


def _member(kind: Any, value: Any) -> Any:
    """Calling the class would run its `_missing_`."""
    if kind is None or enum.Enum not in kind.__mro__:
        return value
    if type(value) in (str, int) and value in kind._value2member_map_:
        return kind._value2member_map_[value]
    for member in kind._member_map_.values():
        if type(member._value_) is type(value) and member._value_ == value:
            return member
    if enum.Flag in kind.__mro__ and type(value) is int and value.bit_length() <= 1024:
        return vars(enum.Flag)["_missing_"].__func__(kind, value)  # the standard library's way to combine flags
    raise DataError(f"The enum {kind.__qualname__} has no member with the value {repr(value)[:80]}.")


def _dataclass(node: dict[str, Any], decoder: Decoder) -> Any:
    fields = decoder.expect(node["fields"], dict)
    state = decoder.expect(node.get("state", {}), dict)
    kind = classes.imported(node)
    if kind is None or not any("__dataclass_fields__" in vars(base) for base in kind.__mro__):
        return {**fields, **state}
    names = tuple(field.name for field in dataclasses.fields(kind))
    if not decoder.classes.allows(kind):
        kind = decoder.classes.stand_in(_stand_in, kind.__qualname__, kind.__module__, names)
    instance = object.__new__(kind)
    classes.set_attributes(instance, {**{name: fields[name] for name in names}, **state})
    return instance


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, module: str, fields: tuple[str, ...]) -> type:
    kind = dataclasses.make_dataclass(name.rpartition(".")[2], fields, unsafe_hash=True)
    kind.__module__ = module
    kind.__qualname__ = name
    return kind
