"""The encoding of pydantic objects. A request carries all of one, and a result what `model_dump` shows."""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from .. import PLAIN_TYPES
from . import classes

if TYPE_CHECKING:
    from .messages import Decoder, Encoder


def is_model(value: Any) -> bool:
    return hasattr(type(value), "model_fields")


def encode(value: Any, encoder: Encoder) -> dict[str, Any]:
    kind = type(value)
    node: dict[str, Any] = {"$": "pydantic", **classes.name_of(kind)}
    held = {name: item for name, item in vars(value).items() if name in kind.model_fields}
    held.update(value.model_extra or {})
    private = value.__pydantic_private__ or {}
    has_private = bool(kind.__private_attributes__) and not _is_dump_of(private, _private_defaults(kind))
    if has_private:
        node["private"] = {} if encoder.result else encoder(private)
    if kind.__pydantic_root_model__:
        node["root"] = True
    if encoder.result:
        node.update(_encode_result(value, held, has_private, encoder))
    else:
        node["fields"] = encoder(held)
    if not value.model_fields_set >= held.keys():
        node["unset"] = [name for name in held if name not in value.model_fields_set and name in node["fields"]]
    return node


def _encode_result(value: Any, held: dict[str, Any], has_private: bool, encoder: Encoder) -> dict[str, Any]:
    """The keys of a result's node. It names no module if the class could not give the same dump from them."""
    node: dict[str, Any] = {}
    dump = value.model_dump()
    if value.__pydantic_root_model__ or not (isinstance(dump, dict) and all(type(key) is str for key in dump)):
        node["root"] = True
        dump = {"root": dump}
    # Nested objects stay objects, unless their parent shows them otherwise than they show themselves.
    unchanged = {name: item for name, item in held.items() if name in dump and _is_dump_of(dump[name], item)}
    only_excludes = len(unchanged) == len(dump)
    only_computes = len(unchanged) == len(held) and not has_private
    classless_before = encoder.classless
    changed = {name: _as_objects(dump[name], held.get(name)) for name in dump.keys() - unchanged.keys()}
    node["fields"] = encoder({**dump, **changed, **unchanged})
    if encoder.classless == classless_before:
        if only_excludes or only_computes:
            return node
        if not has_private and _can_be_read_back(value, held, type(encoder)(binary=True, result=True)):
            return {**node, "dump": node["fields"], "fields": encoder(held)}
    encoder.classless += 1
    return {**node, "module": ""}


def _as_objects(dumped: Any, held: Any) -> Any:
    """A parent's dump of a field, with a stand-in for each object in it, so that its fields stay attributes."""
    if is_model(held) and isinstance(dumped, dict) and dumped.keys() <= vars(held).keys():
        fields = {name: _as_objects(item, vars(held)[name]) for name, item in dumped.items()}
        return _build(_stand_in(type(held).__name__, False), fields, set(), None)
    if isinstance(held, list) and isinstance(dumped, list) and len(held) == len(dumped):
        return list(map(_as_objects, dumped, held))
    return dumped


def _can_be_read_back(value: Any, held: dict[str, Any], trial: Encoder) -> bool:
    """Whether its serializers only change the form, so that the fields tell no more than the dump, and can be sent."""
    try:
        names = ["root"] if value.__pydantic_root_model__ else value.model_dump(by_alias=False)
        if not (all(name in names for name in held) and type(value).model_validate(value.model_dump()) == value):
            return False
        trial(held)
    except Exception:  # its validators are the model's code, and may raise anything
        return False
    return not trial.classless


def _is_dump_of(dumped: Any, held: Any) -> bool:
    if dumped is held:
        return True
    if is_model(held):
        held = held.model_dump()
    elif dataclasses.is_dataclass(held):
        held = {field.name: getattr(held, field.name) for field in dataclasses.fields(held)}
    if isinstance(held, dict) and isinstance(dumped, dict):
        return held.keys() == dumped.keys() and all(_is_dump_of(dumped[key], held[key]) for key in held)
    if isinstance(held, (list, tuple)) and isinstance(dumped, (list, tuple)):
        if PLAIN_TYPES.issuperset(map(type, held)) and PLAIN_TYPES.issuperset(map(type, dumped)):
            return list(held) == list(dumped)
        return len(held) == len(dumped) and all(map(_is_dump_of, dumped, held))
    return type(held) is type(dumped) and not hasattr(held, "__array__") and (held == dumped) is True


def _private_defaults(kind: Any) -> dict[str, Any]:
    """The defaults of the private attributes, as far as they need none of the class's code."""
    from pydantic_core import PydanticUndefined

    defaults = {}
    for name, attribute in kind.__private_attributes__.items():
        if attribute.default_factory in (list, dict, set):
            defaults[name] = attribute.default_factory()
        elif attribute.default is not PydanticUndefined:
            defaults[name] = copy.copy(attribute.default)
    return defaults


def decode(node: dict[str, Any], decoder: Decoder) -> Any:
    import pydantic

    kind = decoder.classes.find(node, pydantic.BaseModel)
    if kind is None or kind is pydantic.BaseModel:
        kind = decoder.classes.stand_in(_stand_in, node["class"].rpartition(".")[2], bool(node.get("root")))
        fields = decoder.expect(node.get("dump", node["fields"]), dict)
        private = None
    else:
        fields = decoder.expect(node["fields"], dict)
        private = decoder.expect(node["private"], dict) if "private" in node else _private_defaults(kind)
    return _build(kind, fields, {str(name) for name in node.get("unset", ())}, private)


def _build(kind: Any, fields: dict[str, Any], unset: set[str], private: dict[str, Any] | None) -> Any:
    """As pickle does. `model_construct` would run `model_post_init` and the fields' default factories."""
    declared = kind.model_fields
    own = {name: fields[name] for name in declared if name in fields}
    for name, field in declared.items():
        if name not in own and not (field.exclude or field.is_required() or field.default_factory):
            own[name] = copy.copy(field.default)
            unset.add(name)
    extra = None
    if kind.model_config.get("extra") == "allow":
        computed = kind.__pydantic_decorators__.computed_fields
        extra = {name: item for name, item in fields.items() if name not in own and name not in computed}
    instance = object.__new__(kind)
    object.__setattr__(instance, "__dict__", own)
    object.__setattr__(instance, "__pydantic_fields_set__", {*own, *(extra or ())} - unset)
    if not kind.__pydantic_root_model__:
        object.__setattr__(instance, "__pydantic_extra__", extra)
    if kind.__private_attributes__ or not kind.__pydantic_root_model__:
        object.__setattr__(instance, "__pydantic_private__", private if kind.__private_attributes__ else None)
    return instance


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, root: bool) -> Any:
    import pydantic

    if root:
        return pydantic.create_model(name, __base__=pydantic.RootModel)
    return pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="allow"))
