"""Reading an encoded message without pandas or the model's classes, which Triton's Python lacks."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..codec import arrays, limits, messages

_CONTENT = {
    **dict.fromkeys(("series", "index", "item", "thin", "torch"), "array"),
    "zoned": "utc",
    "period": "ordinals",
    "enum": "value",
}
"""The key that holds the values of each of these tags."""
_IN_VALUES = ("tuple", "set", "frozenset", "strings")


def read(message: bytes) -> Any:
    """Its value as arrays, lists, dicts and plain values. A frame is a dict of its columns, without its index."""
    return messages.loads(message, decoder=_Reader)


class _Reader(messages.Decoder):
    def _value(self, node: Any) -> Any:
        tag = node.get("$") if isinstance(node, dict) else None
        if tag in (None, "bytes"):
            return super()._value(node)
        if tag in arrays.TAGS:
            value = arrays.decode({key: item for key, item in node.items() if key != "pandas"}, self)
            return np.array(value.tolist(), object) if isinstance(value, np.ma.MaskedArray) else value
        if tag == "frame":
            columns = self(node["block"]).T if "block" in node else self(node["arrays"])
            return dict(zip(map(str, self(node["columns"])), columns))
        if tag == "dict":
            return dict(zip(map(str, self(node["keys"])), self(node["values"])))
        if tag == "range":
            self.budget.spend(limits.POINTER_BYTES * len(range(*node["range"])), "a range")
            return np.arange(*node["range"])
        if tag in ("multi", "interval"):
            return [list(row) for row in zip(*self(node["levels" if tag == "multi" else "sides"]))]
        if tag == "category":
            return np.array([*self(node["categories"]), None], object)[self(node["codes"])]
        if tag == "masked":
            return np.where(self(node["missing"]), None, self(node["array"]))
        if tag == "strings" and "utf8" in node:
            return self._strings(node)
        return self._content(tag, node)

    def _strings(self, node: dict[str, Any]) -> list[str | None]:
        text = self(node["utf8"]).tobytes()
        starts, ends = itertools.tee(self(node["offsets"]).tolist())
        next(ends)
        cells = zip(starts, ends, self(node["missing"]))
        return [None if is_missing else text[start:end].decode() for start, end, is_missing in cells]

    def _content(self, tag: str, node: dict[str, Any]) -> Any:
        """The name of a class is no part of an answer: each release may have its class in a module of its own."""
        if tag in _CONTENT:
            return self(node[_CONTENT[tag]])
        if tag in _IN_VALUES:
            values = self(node["values"])
            return sorted(values, key=repr) if tag.endswith("set") else values
        if tag in ("pydantic", "dataclass"):
            return self(node.get("dump", node["fields"]))
        if tag == "decimal":
            return float(node["value"])
        return {key: self(item) for key, item in node.items()}
