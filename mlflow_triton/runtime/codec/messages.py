"""Python values as JSON, optionally followed by raw buffers. docs/encoding.md gives the format."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Container
from typing import Any

import numpy as np

from .. import PLAIN_TYPES, DataError
from . import arrays, classes, limits, objects, subclasses

MAX_DEPTH = 100
ALIGNMENT = 16
_END_OF_JSON = re.compile(b"\0")
_dump_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Encoder:
    """Turns a value into a JSON tree, setting the raw buffers aside if `binary`.

    A `result` shows no more of a pydantic object than its `model_dump` does. `for_json` is for readers without
    Python's classes: a subclass that holds no more than its base is written as the base.
    """

    def __init__(self, binary: bool, result: bool = False, for_json: bool = False) -> None:
        self.binary = binary
        self.result = result
        self.for_json = for_json
        self.buffers: list[Any] = []
        self.classless = 0  # objects so far that must not be rebuilt as their own class
        self._size = 0
        self._depth = 0

    def __call__(self, value: Any) -> Any:
        if type(value) in PLAIN_TYPES:
            return value
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise DataError(f"The value is nested more than {MAX_DEPTH} levels deep.")
        node = self._node(value)
        self._depth -= 1
        return node

    def _node(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return arrays.encode(value, self)
        if kind is dict:
            if "$" not in value and all(type(key) is str for key in value):
                return {key: self(item) for key, item in value.items()}
            return {"$": "dict", "keys": self.items(list(value)), "values": self.items([*value.values()])}
        if kind is list:
            return self.items(value)
        if kind is bytes:
            return {"$": "bytes", **self.raw(value)}
        if kind is bytearray:
            return {"$": "bytes", **self.raw(value), "mutable": True}
        if kind.__module__.partition(".")[0] == "pandas" and not isinstance(value, list):
            from . import frames

            return frames.encode(value, self)
        if arrays.is_numpy_value(value):
            return arrays.encode_special(value, self)
        return objects.encode(value, self)

    def items(self, values: list[Any]) -> list[Any]:
        return values if PLAIN_TYPES.issuperset(map(type, values)) else [self(item) for item in values]

    def raw(self, buffer: Any) -> dict[str, Any]:
        if not self.binary:
            return {"base64": base64.b64encode(buffer).decode()}
        start = self._size
        padding = -len(buffer) % ALIGNMENT
        self.buffers += [buffer, bytes(padding)]
        self._size += len(buffer) + padding
        return {"at": [start, len(buffer)]}


class Decoder:
    """Turns a JSON tree and the raw buffers that follow it back into a value."""

    def __init__(self, tail: memoryview, budget: limits.Budget, hinted: Container[type] | None) -> None:
        self.budget = budget
        self.classes = classes.ClassFinder(budget, hinted)
        self._tail = tail
        self._unread = len(tail)
        self._depth = 0

    def __call__(self, node: Any) -> Any:
        if type(node) in PLAIN_TYPES:
            return node
        self._depth += 1
        if self._depth > 3 * MAX_DEPTH:  # a tagged value takes up to three levels of JSON
            raise DataError(f"The value is nested more than {MAX_DEPTH} levels deep.")
        value = self._value(node)
        self._depth -= 1
        return value

    def expect(self, node: Any, kind: Any) -> Any:
        """Decode a part that must be of exactly this type: libraries accept many others, and expand some."""
        value = self(node)
        if type(value) is not kind:
            raise DataError(f"The message has a {type(value).__name__} where the encoding has a {kind.__name__}.")
        return value

    def _value(self, node: Any) -> Any:
        if isinstance(node, list):
            return node if PLAIN_TYPES.issuperset(map(type, node)) else [self(item) for item in node]
        tag = node.get("$")
        if tag is None:
            return {key: self(item) for key, item in node.items()}
        if tag in arrays.TAGS:
            return arrays.decode(node, self)
        if tag == "dict":
            return self._dict(node)
        if tag == "bytes":
            return bytearray(self.raw(node)) if node.get("mutable") else bytes(self.raw(node))
        if tag == "enum" and "base" in node:
            return subclasses.decode(node, self)
        if tag in objects.TAGS:
            return objects.decode(node, self)
        from . import frames

        return frames.decode(node, self)

    def _dict(self, node: dict[str, Any]) -> dict[Any, Any]:
        keys = self.expect(node["keys"], list)
        values = self.expect(node["values"], list)
        if len(keys) != len(values):
            raise DataError(f"A dict has {len(keys)} keys and {len(values)} values.")
        limits.check_keys(keys)
        return dict(zip(keys, values))

    def raw(self, node: dict[str, Any]) -> Any:
        if "base64" in node:
            return base64.b64decode(node["base64"], validate=True)
        start, size = node["at"]
        if not 0 <= start <= start + size <= len(self._tail):
            raise DataError("A buffer lies outside the message.")
        self._unread -= size
        if self._unread < 0:
            raise DataError("The message names more raw bytes than it holds.")
        return self._tail[start : start + size]


def encode(value: Any, binary: bool = True, *, result: bool = False, for_json: bool = False) -> list[Any]:
    """The message as a list of buffers, which share memory with the value's arrays."""
    encoder = Encoder(binary, result, for_json)
    text = _dump_json(encoder(value)).encode()
    if not binary:
        return [text]
    return [text + bytes(ALIGNMENT - len(text) % ALIGNMENT), *encoder.buffers]


def dumps(value: Any, binary: bool = True, *, result: bool = False, for_json: bool = False) -> bytes:
    return b"".join(encode(value, binary, result=result, for_json=for_json))


def is_binary(message: Any) -> bool:
    return _END_OF_JSON.search(message) is not None


def loads(
    message: Any,
    *,
    hinted: Container[type] | None = None,
    budget: limits.Budget | None = None,
    decoder: type[Decoder] = Decoder,
) -> Any:
    """Decode a message. Arrays share its memory if it is writable.

    For a request, `hinted` holds the classes that the model's type hints ask for; see `classes.ClassFinder`.
    Messages that arrive together share one `budget`.
    """
    view = memoryview(message)
    found = _END_OF_JSON.search(view)
    end = found.start() if found else len(view)
    try:
        tree = json.loads(str(view[:end], "utf-8"))
        tail = view[end + ALIGNMENT - end % ALIGNMENT :]
        return decoder(tail, budget or limits.Budget(len(view)), hinted)(tree)
    except DataError:
        raise
    except Exception as error:  # NumPy, pandas, Arrow and pydantic each have classes of their own
        reason = f"{type(error).__name__}: {str(error)[:500]}"
        raise DataError(f"The message is not valid in the encoding: {reason}") from error
