"""Python values as JSON, optionally followed by raw buffers. docs/encoding.md gives the format."""

from __future__ import annotations

import base64
import json
import math
import re
from typing import Any

import numpy as np

from . import BadInput, objects

MAX_DEPTH = 100
ALIGNMENT = 16
_PLAIN = frozenset({str, int, float, bool, type(None)})
_END_OF_JSON = re.compile(b"\0")
_dump_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Encoder:
    """Turns a value into a JSON tree, setting the raw buffers aside if `binary`."""

    def __init__(self, binary: bool) -> None:
        self.binary = binary
        self.buffers: list[Any] = []
        self._size = 0
        self._depth = 0

    def __call__(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise BadInput(f"The value is nested more than {MAX_DEPTH} levels deep.")
        node = self._node(value)
        self._depth -= 1
        return node

    def _node(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, dict):
            if "$" not in value and all(type(key) is str for key in value):
                return {key: self(item) for key, item in value.items()}
            return {"$": "dict", "keys": self._items(list(value)), "values": self._items([*value.values()])}
        if isinstance(value, list):
            return self._items(value)
        if isinstance(value, np.generic):
            return {"$": "scalar", "array": self._array(np.asarray(value))}
        if isinstance(value, (bytes, bytearray)):
            return {"$": "bytes", **self._raw(value)}
        if type(value).__module__.startswith("pandas") or hasattr(value, "iloc"):
            from . import frames

            return frames.encode(value, self)
        return objects.encode(value, self)

    def _items(self, values: list[Any]) -> list[Any]:
        return values if _PLAIN.issuperset(map(type, values)) else [self(item) for item in values]

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        node = {"$": "ndarray", "dtype": array.dtype.str, "shape": array.shape}
        kind = array.dtype.kind
        if kind == "T":
            node["dtype"] = "T"
        if array.dtype.names:
            return {"$": "records", "fields": self({name: array[name] for name in array.dtype.names})}
        if kind == "V":
            node["dtype"] = array.dtype.name  # bfloat16 and its kin
        if kind in "OT" or (kind in "biufU" and not self.binary):
            return {**node, "values": self._items(array.ravel().tolist())}
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            # Keeping the order saves a transposition, and BLAS rounds differently in each order.
            node["order"], array = "F", array.T
        return {**node, **self._raw(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)}

    def _raw(self, buffer: Any) -> dict[str, Any]:
        if not self.binary:
            return {"base64": base64.b64encode(buffer).decode()}
        start, padding = self._size, -len(buffer) % ALIGNMENT
        self.buffers += [buffer, bytes(padding)]
        self._size += len(buffer) + padding
        return {"at": [start, len(buffer)]}


class Decoder:
    """Turns a JSON tree and the raw buffers that follow it back into a value."""

    def __init__(self, tail: memoryview) -> None:
        self._tail = tail
        self._depth = 0

    def __call__(self, node: Any) -> Any:
        if type(node) in _PLAIN:
            return node
        self._depth += 1
        if self._depth > 3 * MAX_DEPTH:  # a tagged value takes up to three levels of JSON
            raise BadInput(f"The value is nested more than {MAX_DEPTH} levels deep.")
        value = self._value(node)
        self._depth -= 1
        return value

    def _value(self, node: Any) -> Any:
        if isinstance(node, list):
            return node if _PLAIN.issuperset(map(type, node)) else [self(item) for item in node]
        tag = node.get("$")
        if tag is None:
            return {key: self(item) for key, item in node.items()}
        if tag == "ndarray":
            return self._array(node)
        if tag == "dict":
            return dict(zip(self(node["keys"]), self(node["values"])))
        if tag == "scalar":
            return self._array(node["array"])[()]
        if tag == "bytes":
            return bytes(self._raw(node))
        if tag == "records":
            fields = self(node["fields"])
            return np.asarray(
                np.rec.fromarrays([*fields.values()], [(name, each.dtype) for name, each in fields.items()])
            )
        if tag in objects.TAGS:
            return objects.decode(node, self)
        from . import frames

        return frames.decode(node, self)

    def _array(self, node: dict[str, Any]) -> np.ndarray:
        dtype, shape = np.dtype(node["dtype"]), node["shape"]
        if "values" in node:
            values = self(node["values"])
            if dtype.kind == "O":
                return np.fromiter(values, object, len(values)).reshape(shape)
            return np.array(values, dtype).reshape(shape)
        if not math.prod(shape):
            return np.empty(shape, dtype)
        array = np.frombuffer(self._raw(node), dtype)
        if not (array.flags.writeable and array.flags.aligned):
            array = array.copy()
        return array.reshape(shape, order=node.get("order", "C"))

    def _raw(self, node: dict[str, Any]) -> Any:
        if "base64" in node:
            return base64.b64decode(node["base64"], validate=True)
        start, size = node["at"]
        if not 0 <= start <= start + size <= len(self._tail):
            raise BadInput("A buffer lies outside the message.")
        return self._tail[start : start + size]


def encode(value: Any, binary: bool = True) -> list[Any]:
    """The message as a list of buffers, which share memory with the value's arrays."""
    encoder = Encoder(binary)
    text = _dump_json(encoder(value)).encode()
    if not binary:
        return [text]
    return [text + bytes(ALIGNMENT - len(text) % ALIGNMENT), *encoder.buffers]


def dumps(value: Any, binary: bool = True) -> bytes:
    return b"".join(encode(value, binary))


def is_binary(message: Any) -> bool:
    return _END_OF_JSON.search(message) is not None


def loads(message: Any) -> Any:
    """Decode a message. Arrays share its memory if it is writable."""
    view = memoryview(message)
    found = _END_OF_JSON.search(view)
    end = found.start() if found else len(view)
    try:
        tree = json.loads(str(view[:end], "utf-8"))
        return Decoder(view[end + ALIGNMENT - end % ALIGNMENT :])(tree)
    except BadInput:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
        raise BadInput(f"The message is not valid in the encoding: {error!r}") from error
