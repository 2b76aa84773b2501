"""The sync file. Every error names its line."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from ..errors import InvalidInput, translated
from ..options import FIELDS, Options, is_path
from ..options import parse as parse_options
from ..record import check_name
from ..runtime import DataError
from ..text import decode
from ..transports.addresses import parse_target
from .yaml_lines import BadLine, Section, line_of, load

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
_OPTIONS = [name for name in FIELDS if name not in ("dry_run", "version")]
_NOT_A_SECTION = "Expected lines of 'key: value' here."
_NOT_A_VALUE = "Expected a single value here."


def _checked_by(check: Callable[[str], object]) -> AfterValidator:
    def validate(text: str) -> str:
        try:
            check(text)
        except InvalidInput as error:
            raise ValueError(error.message) from error  # pydantic notes the place only of a ValueError
        return text

    return AfterValidator(validate)


def _beside_file(path: str, info: ValidationInfo) -> str:
    return str(Path(str(info.context)).parent / os.path.expanduser(path))


class Wanted(BaseModel):
    """One deployment of the file."""

    model_config = ConfigDict(frozen=True)

    model: str
    flavor: str | None = None
    options: Options = Field(default=Options(), alias="config")

    @model_validator(mode="before")
    @classmethod
    def _from_yaml(cls, given: Any) -> Any:
        if isinstance(given, Section):
            return given.filled_in(["model", "flavor", "config"])
        if isinstance(given, str):  # the short form, "name: URI"
            return {"model": given} if given else {}
        return given

    @field_validator("model")
    @classmethod
    def _uri_or_path(cls, model: str, info: ValidationInfo) -> str:
        return model if ":" in model else _beside_file(model, info)

    @field_validator("options", mode="plain")
    @classmethod
    def _parse_options(cls, given: Any, info: ValidationInfo) -> Options:
        if not isinstance(given, Section):
            raise ValueError(_NOT_A_SECTION)
        config = {}
        for key, value in given.filled_in(_OPTIONS).items():
            if key in ("gpus", "rollout") and isinstance(value, list) and all(isinstance(each, str) for each in value):
                value = ",".join(value)
            if key == "model_config" and isinstance(value, Section):
                value = value.typed()
            elif not isinstance(value, str) and key not in ("env_vars", "secrets"):
                raise BadLine(given.lines[key], _NOT_A_VALUE)
            config[key] = _beside_file(value, info) if is_path(key, value) else value
            try:
                parse_options(config)  # after each key, to know the line at fault
            except InvalidInput as error:
                raise BadLine(given.lines[key], error.message) from error
        return parse_options(config)


class SyncFile(BaseModel):
    """The whole file. It is validated with its absolute path as the context."""

    model_config = ConfigDict(frozen=True)

    version: int = FORMAT_VERSION
    target: Annotated[str, _checked_by(lambda target: parse_target(target, "localhost"))] = "triton"
    interval_s: float = Field(default=30, ge=0.1, le=1e6)
    prune: bool = False
    owner: str
    deployments: dict[Annotated[str, _checked_by(check_name)], Wanted]
    path: str
    """Where the file lies, which is its owner unless it names one."""

    @model_validator(mode="before")
    @classmethod
    def _from_yaml(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, Section):
            return given
        keys = [name for name in cls.model_fields if name != "path"]
        return {"owner": info.context, "path": info.context, **given.filled_in(keys)}

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"This mlflow-triton reads version {FORMAT_VERSION} of the file.")
        return version

    def owns(self, managed_by: str | None) -> bool:
        """A file that has just been given an `owner` still owns what it made under its path."""
        return managed_by in (self.owner, self.path)


@translated
def read(path: str | os.PathLike[str]) -> SyncFile:
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InvalidInput(f"{path} is larger than {MAX_BYTES >> 20} MB.")
    try:
        document = load(decode(content, path))
        if not document and not isinstance(document, Section):
            raise BadLine(1, "The file is empty. It needs the key 'deployments'.")
        return SyncFile.model_validate(document, context=os.path.abspath(path))
    except DataError as error:
        raise InvalidInput(f"{path}: {error}") from error
    except BadLine as error:
        raise InvalidInput(f"{path}, line {error.line}: {error.text}") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InvalidInput(f"{path}, line {line_of(document, first['loc'])}: {_explained(first)}") from None


def _explained(error: ErrorDetails) -> str:
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "missing" and error["loc"] == ("deployments",):  # as in a file that is half saved
        return "'deployments' is missing or blank. For none, write {}."
    if error["type"] == "missing":
        return f"{error['loc'][1]!r} needs a model, such as 'model: models:/NAME@ALIAS'."
    if error["type"] in ("dict_type", "model_type"):
        return _NOT_A_SECTION
    if not isinstance(error["input"], str):
        return _NOT_A_VALUE
    return f"{error['msg']}, not {error['input']!r}."
