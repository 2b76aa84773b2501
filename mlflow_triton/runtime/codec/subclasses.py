"""The encoding of a subclass's object: the value of its base, the name of its class, and its attributes.

It goes under the tag `enum`, for which readers of version 1.0 give the base value, as they always have.
"""

from __future__ import annotations

import collections
import functools
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import DataError
from . import classes

if TYPE_CHECKING:
    from .messages import Decoder, Encoder

_MAPPINGS = (collections.Counter, collections.defaultdict, collections.OrderedDict, dict)
_STANDARD = (*_MAPPINGS, list, tuple, set, frozenset, str, bytes, int, float)
_BUILT_IN = (*_STANDARD, np.ndarray)
_FACTORIES = {kind.__name__: kind for kind in (*_STANDARD, bool)}


def _bases() -> tuple[Any, ...]:
    pandas = sys.modules.get("pandas")
    return (*_BUILT_IN, pandas.DataFrame, pandas.Series) if pandas else _BUILT_IN


def base_of(value: Any) -> Any:
    """The type whose value a subclass's object holds, or None if we know none."""
    return next((base for base in _bases() if isinstance(value, base)), None)


def split(value: Any, base: Any) -> tuple[Any, dict[str, Any], list[str]]:
    """The plain value, the attributes, and the names of those attributes that only repeat an item."""
    plain = _plain(value, base)
    held = classes.attributes(value)
    if base not in _BUILT_IN:  # pandas keeps its own parts and caches there too
        internal = {*dir(base), *base._internal_names_set, *vars(plain)}
        held = {name: item for name, item in held.items() if name not in internal}
    mirrored = [name for name in held if base in _MAPPINGS and name in plain and held[name] is plain[name]]
    return plain, {name: item for name, item in held.items() if name not in mirrored}, mirrored


def _plain(value: Any, base: Any) -> Any:
    """By the base's own methods, since a subclass may override `__str__` or `__iter__`."""
    if base in _MAPPINGS:
        return dict(base.items(value))
    if base in (list, tuple, set, frozenset):
        return base(base.__iter__(value))
    if base in (str, bytes, int, float):
        return base.__getnewargs__(value)[0]
    if base is np.ndarray:
        return np.asarray(value)
    return base(value).__finalize__(value)


def build(kind: Any, base: Any, plain: Any, state: dict[str, Any], mirrored: list[str], factory: Any = None) -> Any:
    """An object of `kind`, made by its base's methods alone."""
    if base is np.ndarray:
        instance = plain.view(kind)
    elif base in (tuple, frozenset, str, bytes, int, float):
        instance = base.__new__(kind, plain)
    else:
        instance = base.__new__(kind)
        if base is collections.OrderedDict:
            for key, item in plain.items():
                base.__setitem__(instance, key, item)
        elif base is collections.defaultdict:
            base.__init__(instance, factory, plain)
        elif base is collections.Counter:  # its own constructor would call the subclass's `update`
            dict.__init__(instance, plain)
        else:
            base.__init__(instance, plain)
        if base not in _BUILT_IN:
            base.__finalize__(instance, plain)
    classes.set_attributes(instance, {**{name: plain[name] for name in mirrored}, **state})
    return instance


def with_content(value: Any, plain: Any) -> Any:
    """Another object of `value`'s class and with its attributes, which holds `plain`."""
    base = base_of(value)
    if isinstance(value, np.memmap):  # its attributes describe a file, which the new rows are not in
        return plain
    _, state, mirrored = split(value, base)
    return build(type(value), base, plain, state, mirrored, _factory(value))


def _factory(value: Any) -> Any:
    return value.default_factory if isinstance(value, collections.defaultdict) else None


def _field_names(value: Any) -> list[str]:
    """Of a namedtuple, or of its kin in C, such as what `torch.topk` returns."""
    kind = type(value)
    if not isinstance(value, tuple):
        return []
    if hasattr(kind, "n_sequence_fields"):
        return [name for name, member in vars(kind).items() if isinstance(member, types.MemberDescriptorType)]
    return list(getattr(kind, "_fields", ()))


def encode(value: Any, base: Any, encoder: Encoder) -> Any:
    kind = type(value)
    fields = _field_names(value)
    factory = _factory(value)
    plain, state, mirrored = split(value, base)
    if encoder.for_json and base is not np.ndarray and not fields and all(item is None for item in state.values()):
        return encoder(plain)
    if fields and len(fields) != len(plain):
        raise DataError(f"A {kind.__qualname__} cannot be sent: it has fields that are not among its items.")
    if factory is not None and factory not in _FACTORIES.values():
        raise DataError("A defaultdict cannot be sent unless its factory is a built-in type. Use dict(value).")
    node = {"$": "enum", **classes.name_of(kind), "base": base.__name__, "value": encoder(plain)}
    try:
        extras = {"state": encoder(state), "mirrored": mirrored, "fields": fields}
    except DataError as error:
        raise DataError(f"A {kind.__qualname__} cannot be sent with its attributes {list(state)}. {error}") from error
    extras["factory"] = factory and factory.__name__
    return {**node, **{key: extra for key, extra in extras.items() if extra}}


def decode(node: dict[str, Any], decoder: Decoder) -> Any:
    plain = decoder(node["value"])
    base = {base.__name__: base for base in _bases()}[node["base"]]
    if type(plain) is not (dict if base in _MAPPINGS else base):
        raise DataError(f"A subclass of {base.__name__} holds a {type(plain).__name__}.")
    fields = tuple(node.get("fields", ()))
    state = decoder.expect(node.get("state", {}), dict)
    if fields and (base is not tuple or len(fields) != len(plain)):
        raise DataError("A namedtuple does not have one item for each field.")
    factory = _FACTORIES[node["factory"]] if "factory" in node else None
    kind = decoder.classes.find(node, base)
    if kind is None or not _can_build(kind, base, fields):
        kind = decoder.classes.stand_in(_stand_in, node["class"], node["module"], base, fields)
    return build(kind, base, plain, state, node.get("mirrored", []), factory)


def _can_build(kind: Any, base: Any, fields: tuple[str, ...]) -> bool:
    """A class that is written in C must be made by its own constructor, and a namedtuple may have changed."""
    constructors = (vars(each).get("__new__") for each in kind.__mro__ if each not in base.__mro__)
    if any(isinstance(constructor, types.BuiltinFunctionType) for constructor in constructors):
        return False
    return base is not tuple or tuple(getattr(kind, "_fields", ())) == fields


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, module: str, base: Any, fields: tuple[str, ...]) -> Any:
    """A class of the same name with no methods of its own. Sent back, its objects name the real one."""

    def reduce(self: Any, protocol: int) -> Any:  # pickle would look the class up by its name
        return _restored, ((name, module, base, fields), *split(self, base), _factory(self))

    parent = collections.namedtuple("Fields", fields, rename=True) if fields else base
    members = {"__module__": module, "__qualname__": name, "__reduce_ex__": reduce}
    return type(name.rpartition(".")[2], (parent,), members)


def _restored(description: tuple[Any, ...], *parts: Any) -> Any:
    return build(_stand_in(*description), description[2], *parts)
