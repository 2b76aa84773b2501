"""YAML as plain data that remembers its lines."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import yaml

from ..errors import unknown_name
from ..runtime import DataError

_NULLS = ("~", "null", "Null", "NULL")
MAX_TYPED_VALUES = 10_000


class BadLine(Exception):
    def __init__(self, line: int, text: str) -> None:
        self.line = line
        self.text = text


class Section(dict[str, Any]):
    """A mapping, with the line of each key."""

    def __init__(self, node: Any = None) -> None:
        self.lines: dict[str, int] = {}
        self._node = node

    def typed(self) -> Any:
        """Its values as YAML reads them, with numbers and booleans."""
        _check_expansion(self._node)
        try:
            return yaml.constructor.SafeConstructor().construct_document(self._node)
        except yaml.YAMLError as error:
            raise BadLine(self._node.start_mark.line + 1, f"This is not plain YAML: {error}") from None

    def filled_in(self, known: list[str]) -> dict[str, Any]:
        """The keys that have a value. An unknown key is refused, unless it starts with "x-" to hold an anchor."""
        for key, line in self.lines.items():
            if key not in known and not key.startswith("x-"):
                raise BadLine(line, unknown_name("key", key, known))
        return {key: value for key, value in self.items() if key in known and value != ""}


def _check_expansion(root: Any) -> None:
    """Aliases of aliases make a few lines into billions of values."""
    waiting = [root]
    for _ in range(MAX_TYPED_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.MappingNode):
            waiting += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
    raise BadLine(root.start_mark.line + 1, f"This has more than {MAX_TYPED_VALUES:,} values.")


class _Loader(yaml.BaseLoader, yaml.resolver.Resolver):
    """It keeps each value as text: YAML would read the name 007 as 7, and "no" as false."""

    def construct_scalar(self, node: Any) -> str:
        return "" if node.value in _NULLS and not node.style else node.value.strip()

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        section = Section(node)
        for key_node, value_node in node.value:
            key = self.construct_object(key_node)
            line = key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise BadLine(line, "Expected a name before the colon.")
            if key in section:
                raise BadLine(line, f"{key!r} is repeated from line {section.lines[key]}.")
            section[key] = self.construct_object(value_node)
            section.lines[key] = line
        merged = section.pop("<<", "") or Section()
        line = section.lines.pop("<<", 0)
        if not isinstance(merged, Section):
            raise BadLine(line, "Expected one anchor of a mapping after '<<'.")
        section.update(merged | section)
        section.lines = merged.lines | section.lines
        return section


def load(text: str) -> Any:
    """Sections, lists and texts. A null is an empty text. Raises BadLine or DataError."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadLine(line, f"This is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"It is not YAML text, or is nested too deep: {error}") from error


def line_of(document: Any, keys: Iterable[Any]) -> int:
    """The line of a value, or else that of the nearest section around it."""
    line = 1
    for key in keys:
        if isinstance(document, Section) and key in document:
            line = document.lines[key]
            document = document[key]
    return line
