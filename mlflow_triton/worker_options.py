"""Reading the options env_vars, secrets and model_config. No refusal here quotes a value, since it may be a secret."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from .runtime.redaction import redact

MAX_BYTES = 64 << 10
_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"env:{_NAME}|file:/[^\0\n]+")
_NEXT_PAIR = re.compile(rf",\s*(?={_NAME}\s*=)")


def variables(given: Any) -> dict[str, str] | None:
    pairs = _pairs(given, "A=1,B=2")
    for name, value in pairs.items():
        if redact(value) != value:
            raise ValueError(f"{name} holds a password or a token, and would be stored. Use the option secrets")
    return pairs or None


def secret_references(given: Any) -> dict[str, str] | None:
    pairs = _pairs(given, "NAME=file:/path,OTHER=env:VARIABLE")
    for name, reference in pairs.items():
        if not _REFERENCE.fullmatch(reference):
            raise ValueError(
                f"{name} must say where the server finds the value, as file:/absolute/path or env:VARIABLE. Never "
                "give the value itself"
            )
    return pairs or None


def config_overrides(given: Any) -> dict[str, Any] | None:
    overrides = _from_json(given) if isinstance(given, str) else given
    if not isinstance(overrides, Mapping):
        raise ValueError('it must be a dict, or a JSON object such as {"temperature": 0.2}')
    try:
        text = json.dumps(dict(overrides), allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise ValueError("it holds a value that JSON cannot") from None
    _check_size(text)
    if redact(text) != text:
        raise ValueError("it holds a password or a token, and would be stored. Use the option secrets")
    return json.loads(text) or None


def _pairs(given: Any, form: str) -> dict[str, str]:
    if isinstance(given, (list, tuple)):
        given = _from_items(given, form)
    elif isinstance(given, str):
        text = given.strip()
        given = _from_json(text) if text.startswith("{") else _from_items(_NEXT_PAIR.split(text), form)
    if not isinstance(given, Mapping):
        raise ValueError(f"write {form}, or give a dict")
    pairs = {}
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(_NAME, name):
            raise ValueError(f"write {form}. A name has only letters, digits and '_', and starts with no digit")
        if not isinstance(value, (str, int, float)) or "\0" in str(value):
            raise ValueError(f"{name} must be text or a number")
        pairs[name] = str(value).lower() if isinstance(value, bool) else str(value)
    _check_size(json.dumps(pairs))
    return pairs


def _from_items(items: Any, form: str) -> dict[str, str]:
    pairs = {}
    for item in items:
        name, equals, value = str(item).partition("=")
        if not equals:
            raise ValueError(f"write {form}")
        if name.strip() in pairs:
            raise ValueError("it has a name twice")
        pairs[name.strip()] = value.strip()
    return pairs


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def _check_size(text: str) -> None:
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 10} KB")
