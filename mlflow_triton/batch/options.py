"""The checked arguments of a transform. `transform` describes them."""

from __future__ import annotations

import os
from typing import Any, Literal

import pydantic

from ..errors import InvalidInput
from ..files import readers
from ..text import check_encoding
from .releases import digest
from .writers import WRITERS

WHOLE_FILE_BYTES = 1 << 30
_LATER_OPTIONS = ("encoding", "escape_formulas")
"""Left out of the stored digest while at their defaults, so that state from before them still counts."""


class TransformOptions(pydantic.BaseModel, frozen=True, extra="forbid"):
    name: str
    input: str
    output: str
    target: str = "triton"
    split: Literal["line", "recordio", "none"] | None = None
    strategy: Literal["multi", "single"] | None = None
    max_payload_mb: float = pydantic.Field(default=6, ge=0, le=1024)  # stored digests tell this 6 from a given 6.0
    content_type: str | None = None
    accept: str | None = None
    assemble_with: Literal["line", "none"] | None = None
    concurrency: int = pydantic.Field(default=3, ge=1, le=256)
    keep: tuple[str, ...] = ()
    on_error: Literal["stop", "skip"] = "stop"
    params: dict[str, Any] | None = None
    header: bool | None = None
    date_format: str | None = None
    scaling: str = "none"
    top_k: int | None = None
    encoding: str | None = None
    escape_formulas: bool = True

    @classmethod
    def of(cls, **arguments: Any) -> TransformOptions:
        """Check the arguments. None stands for the default."""
        try:
            options = cls(**{key: value for key, value in arguments.items() if value is not None})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise InvalidInput(f"Bad option {first['loc'][0]}: {first['msg']}.") from error
        if options.accept and readers.format_named(options.accept) not in WRITERS:
            raise InvalidInput(f"The output format must be one of {', '.join(WRITERS)}, not {options.accept!r}.")
        if options.encoding:
            check_encoding(options.encoding)
        return options

    @pydantic.field_validator("input", "output", mode="before")
    @classmethod
    def _full_address(cls, given: Any) -> str:
        return str(given) if "://" in str(given) else os.path.abspath(os.path.expanduser(given))

    @pydantic.field_validator("keep", mode="before")
    @classmethod
    def _split_at_commas(cls, given: Any) -> Any:
        return [column.strip() for column in given.split(",")] if isinstance(given, str) else given

    def digest(self) -> str:
        """Of the options that shape the output."""
        unused = {key for key in _LATER_OPTIONS if getattr(self, key) == TransformOptions.model_fields[key].default}
        return digest(self.model_dump(exclude={"input", "output", "target", "concurrency", *unused}))

    @property
    def max_bytes(self) -> int:
        return int(self.max_payload_mb * 2**20) or WHOLE_FILE_BYTES  # as in SageMaker, 0 lifts the limit

    def input_format(self, path: str) -> str | None:
        """The reader for a file, or None if there is none."""
        found = readers.format_named(self.content_type) if self.content_type else readers.format_of(path)
        if self.split == "recordio":
            return "recordio"
        if self.split == "line" and found == "json":
            return "jsonl"
        return found if found in readers.READERS else None

    def output_format(self, input_format: str) -> str:
        if self.accept:
            return readers.format_named(self.accept)
        return input_format if input_format in WRITERS else "jsonl"
