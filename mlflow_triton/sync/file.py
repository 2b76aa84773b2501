"""The sync file. Every error names its line."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
import yaml

from .. import options
from ..errors import InvalidInput, unknown_name
from ..record import check_name
from ..runtime import DataError
from ..text import decode
from ..transports.addresses import parse_target

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
MAX_MERGE_DEPTH = 8
_TOP = ["version", "target", "interval_s", "prune", "owner", "deployments"]
_ENTRY = ["model", "flavor", "config"]
Pairs = dict[str, tuple[yaml.Node, yaml.Node]]
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Wanted:
    model: str
    flavor: str | None
    options: options.Options


@dataclass(frozen=True)
class SyncFile:
    deployments: dict[str, Wanted]
    owner: str
    target: str = "triton"
    interval_s: float = 30
    prune: bool = False
    path: str = ""


class _Problem(Exception):
    def __init__(self, node: yaml.Node, text: str) -> None:
        self.line, self.text = node.start_mark.line + 1, text


@contextlib.contextmanager
def _at(node: yaml.Node) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise _Problem(node, error.message) from error
    except pydantic.ValidationError as error:
        raise _Problem(node, f"{error.errors()[0]['msg']}, not {node.value!r}.") from error


def read(path: str | os.PathLike[str]) -> SyncFile:
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InvalidInput(f"{path} is larger than {MAX_BYTES >> 20} MB.")
    try:
        # Nodes keep each value as it was typed: YAML would read the name 007 as 7, and "no" as false.
        root = yaml.compose(decode(content, path), yaml.BaseLoader)
        if root is None:
            raise InvalidInput(f"{path}, line 1: The file is empty. It needs the key 'deployments'.")
        return _file(root, Path(os.path.abspath(path)))
    except DataError as error:
        raise InvalidInput(f"{path}: {error}") from error
    except _Problem as problem:
        raise InvalidInput(f"{path}, line {problem.line}: {problem.text}") from problem.__cause__
    except yaml.MarkedYAMLError as error:
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidInput(f"{path}, line {line}: This is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidInput(f"{path} is not YAML text, or is nested too deep: {error}") from error


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value in _NULLS and not node.style


def _mapping(node: yaml.Node, known: list[str] | None = None, depth: int = 0) -> Pairs:
    """Each key's own node and its value's."""
    if _is_null(node):
        return {}
    if not isinstance(node, yaml.MappingNode) or depth > MAX_MERGE_DEPTH:
        raise _Problem(node, "Expected lines of 'key: value' here.")
    merged: Pairs = {}
    found: Pairs = {}
    for key, value in node.value:
        text = _text(key)
        if text in found:
            raise _Problem(key, f"{text!r} is repeated from line {found[text][0].start_mark.line + 1}.")
        if text == "<<":
            merged = _mapping(value, known, depth + 1)
        elif known is not None and text not in known and not text.startswith("x-"):
            raise _Problem(key, unknown_name("key", text, known))
        found[text] = key, value
    return {text: nodes for text, nodes in {**merged, **found}.items() if text != "<<"}


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Problem(node, "Expected a single value here.")
    return "" if _is_null(node) else node.value.strip()


def _file(root: yaml.Node, path: Path) -> SyncFile:
    top = _mapping(root, _TOP)
    if "deployments" not in top or _is_null(top["deployments"][1]):  # as in a file that is half saved
        raise _Problem(top.get("deployments", [root])[0], "'deployments' is missing or blank. For none, write {}.")
    given: dict[str, Any] = {"owner": str(path), "path": str(path)}
    kinds = {
        "version": int,
        "target": str,
        "owner": str,
        "prune": bool,
        "interval_s": pydantic.confloat(ge=0.1, le=1e6),
    }
    for key, (_, node) in top.items():
        if key in kinds and _text(node):
            with _at(node):
                given[key] = pydantic.TypeAdapter(kinds[key]).validate_python(_text(node))
                if key == "target":
                    parse_target(given[key], "localhost")
    if given.pop("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise _Problem(top["version"][1], f"This mlflow-triton reads version {FORMAT_VERSION} of the file.")
    deployments = {name: _wanted(*nodes, path.parent) for name, nodes in _mapping(top["deployments"][1]).items()}
    return SyncFile(deployments, **given)


def _wanted(key: yaml.Node, node: yaml.Node, folder: Path) -> Wanted:
    with _at(key):
        check_name(_text(key))
    entry = {"model": (key, node)} if isinstance(node, yaml.ScalarNode) else _mapping(node, _ENTRY)
    model, flavor = (_text(entry[part][1]) if part in entry else "" for part in ("model", "flavor"))
    if not model:
        raise _Problem(key, f"{key.value!r} needs a model, such as 'model: models:/NAME@ALIAS'.")
    config = {}
    allowed = [name for name in options.Options.model_fields if name not in ("dry_run", "version")]
    for option, (_, value) in _mapping(entry["config"][1], allowed).items() if "config" in entry else ():
        listed = option == "gpus" and isinstance(value, yaml.SequenceNode)
        text = ",".join(map(_text, value.value)) if listed else _text(value)
        config[option] = str(folder / os.path.expanduser(text)) if text and option in options.PATHS else text
        with _at(value):
            options.parse({option: config[option]})
    return Wanted(
        model if ":" in model else str(folder / os.path.expanduser(model)), flavor or None, options.parse(config)
    )
