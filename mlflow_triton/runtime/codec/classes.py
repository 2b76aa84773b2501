"""Finding the class that a message names, and making its objects without running its code."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Container
from typing import Any, Callable

from .. import DataError
from .limits import Budget

STAND_IN_BYTES = 256 << 10  # more than a class takes, since making one also takes a millisecond
_LIBRARIES = ("builtins", "collections", "typing", "abc", "dataclasses", "numpy", "pandas", "pydantic")
# Only making or defining a class or an object calls these, and we do neither.
_NEVER_RUN = {"__new__", "__init__", "__post_init__", "__init_subclass__", "__class_getitem__", "__annotate_func__"}
_NEVER_RUN |= {"model_post_init"}
_PROBED = {"shape", "dtype", "keys", "tolist", "model_dump"}  # pandas and our own code try these on any value


def name_of(kind: type) -> dict[str, str]:
    return {"module": kind.__module__, "class": kind.__qualname__}


def imported(node: dict[str, Any]) -> Any:
    """The named class if this process has already imported it. A message never causes an import."""
    found: Any = sys.modules.get(node["module"])
    for part in node["class"].split("."):
        # Not vars(): on a lazy module or a proxy, any lookup runs code.
        if issubclass(type(found), type):
            found = type.__getattribute__(found, "__dict__").get(part)
        elif issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(part)
        else:
            return None
    return found if issubclass(type(found), type) else None


class ClassFinder:
    """The classes of one message.

    Python and pandas call an object's special methods and overrides unasked, and MLflow calls its serializers.
    So a request gets a class with such hooks only if it is `hinted` by the model. For a reply, `hinted` is None.
    """

    def __init__(self, budget: Budget, hinted: Container[type] | None) -> None:
        self._budget = budget
        self._hinted = hinted
        self._stand_ins: dict[Any, Any] = {}

    def allows(self, kind: type) -> bool:
        return self._hinted is None or kind in self._hinted or not _has_hooks(kind)

    def find(self, node: dict[str, Any], base: type) -> Any:
        """The named subclass of `base`, or None if its objects must be stand-ins."""
        kind = imported(node)
        return kind if kind is not None and base in kind.__mro__ and self.allows(kind) else None

    def stand_in(self, make: Callable[..., Any], name: str, *details: Any) -> Any:
        """A class with no code of its own, in place of one that is missing or not allowed. `make` creates it."""
        key = (make, name, *details)
        if key not in self._stand_ins:
            if len(repr(key)) > 100_000:
                raise DataError("The name and the fields of a class have more than 100,000 characters.")
            self._budget.spend(STAND_IN_BYTES + 256 * len(repr(key)), "so many classes")
            self._stand_ins[key] = make(name, *details)
        return self._stand_ins[key]


@functools.lru_cache(maxsize=256)
def _has_hooks(kind: type) -> bool:
    decorators = vars(kind).get("__pydantic_decorators__")
    if decorators and (decorators.computed_fields or decorators.field_serializers or decorators.model_serializers):
        return True
    libraries = [base for base in kind.__mro__ if _is_library(base.__module__)]
    called = _PROBED.union(*map(vars, libraries))
    members = [item for base in kind.__mro__ if base not in libraries for item in vars(base).items()]
    return any(
        (name.startswith("__") or name in called) and name not in _NEVER_RUN and _is_own_code(member)
        for name, member in members
    )


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_own_code(member: Any) -> bool:
    if not isinstance(member, types.FunctionType):
        return isinstance(member, (property, staticmethod, classmethod, types.WrapperDescriptorType))
    function = inspect.unwrap(member)
    # dataclasses writes a class's methods as text, with the field names alone.
    return not _is_library(function.__module__) and function.__code__.co_filename != "<string>"


def in_hint(hint: Any) -> frozenset[type]:
    """The classes that a type hint asks for, with those of their fields."""
    seen: list[Any] = []
    waiting = [hint]
    while waiting:
        each = waiting.pop()
        if not any(each is other for other in seen):
            seen.append(each)
            waiting += typing.get_args(each)
            if isinstance(each, type) and hasattr(each, "model_fields"):
                waiting += [field.annotation for field in each.model_fields.values()]
            elif dataclasses.is_dataclass(each):
                waiting += [field.type for field in dataclasses.fields(each)]
    return frozenset(each for each in seen if isinstance(each, type))


def _slots(kind: type) -> dict[str, Any]:
    declaring = [base for base in reversed(kind.__mro__) if "__slots__" in vars(base)]
    members = {name: member for base in declaring for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if isinstance(member, types.MemberDescriptorType)}


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    held = dict(getattr(value, "__dict__", {}))
    held.pop("__orig_class__", None)  # typing's note that it was made as Box[int]
    held.update({name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)})
    return held


def set_attributes(instance: Any, held: dict[str, Any]) -> None:
    """Neither `__setattr__` nor a property runs."""
    slots = _slots(type(instance)) if held else {}
    for name, item in held.items():
        if name in slots:
            slots[name].__set__(instance, item)
        else:
            object.__getattribute__(instance, "__dict__")[name] = item
